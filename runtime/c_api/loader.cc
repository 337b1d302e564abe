#include "ferry/runtime/c_api/loader.h"

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/loader/token_loader.h"
#include "ferry/loader/token_source.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/c_api/staging_handles.h"
#include "ferry/runtime/cursor.h"
#include "ferry/runtime/runtime.h"

struct FerryTokenSource {
  std::shared_ptr<const ferry::TokenSource> source;
};

struct FerryLoader {
  std::unique_ptr<ferry::TokenLoader> loader;
};

namespace ferry::c_api {
namespace {

BatchSize ToBatchSize(const FerryBatchSize& size) {
  return {size.tokens, size.sequence_length, size.cum_seqlens_rows};
}

absl::StatusOr<BatchPlan> ToPlan(const FerryLoaderOptions& options) {
  if (options.rule != FERRY_CONTIGUOUS &&
      options.rule != FERRY_DOCUMENT_ALIGNED) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there is no batch rule number ", static_cast<int>(options.rule)));
  }
  BatchPlan plan = {.rule = static_cast<BatchRule>(options.rule),
                    .merge_excess_documents = options.merge_excess_documents,
                    .rank = options.rank,
                    .world_size = options.world_size,
                    .shuffle_block = options.shuffle_block};
  if (options.has_bos_token) plan.bos_token = options.bos_token;
  if (options.shuffle) plan.shuffle_seed = options.shuffle_seed;
  return plan;
}

// Takes ownership of `owner`, even if the function is null.
TokenLoader::DeriveFields ToDerive(const FerryLoaderOptions& options) {
  auto owner = std::make_shared<ForeignOwner>(options.derive_owner);
  if (options.derive == nullptr) return nullptr;
  return [derive = options.derive, owner = std::move(owner)](
             PinnedStaging::Slot& slot, uint64_t index) {
    FerrySlot handle = {std::move(slot)};
    FerryError* error = derive(owner->get().context, &handle, index);
    slot = std::move(handle.slot);
    return ToStatus(error);
  };
}

}  // namespace
}  // namespace ferry::c_api

using ferry::c_api::ToBatch;
using ferry::c_api::ToBatchSize;
using ferry::c_api::ToError;

FerryError* FerryTokenSourceOpen(const char* const* patterns, size_t count,
                                 const char* format, uint32_t vocab_size,
                                 FerryTokenSource** out) {
  ferry::TokenSource::Options options = {.vocab_size = vocab_size};
  FERRY_C_ASSIGN_OR_RETURN(options.format, ferry::ParseTokenFormat(format));
  return ferry::c_api::ToHandle(
      ferry::TokenSource::Open(
          std::vector<std::string>(patterns, patterns + count), options),
      out);
}

void FerryTokenSourceDestroy(FerryTokenSource* source) { delete source; }

uint64_t FerryTokenSourceTokens(const FerryTokenSource* source) {
  return source->source->tokens();
}

size_t FerryTokenSourceShardCount(const FerryTokenSource* source) {
  return source->source->shards().size();
}

FerryTokenShard FerryTokenSourceShard(const FerryTokenSource* source,
                                      size_t index) {
  const ferry::TokenShard& shard = source->source->shards()[index];
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): a literal.
  const char* format = ferry::TokenFormatName(shard.format).data();
  return {shard.path.c_str(), format, static_cast<FerryDType>(shard.dtype),
          shard.tokens};
}

FerryError* FerryTokenSourceRead(const FerryTokenSource* source, uint64_t start,
                                 size_t count, int32_t* out) {
  return ToError(source->source->Read(start, absl::MakeSpan(out, count)));
}

FerryLoaderOptions FerryLoaderDefaults(const FerryRuntime* runtime) {
  return {.world_size = 1,
          .prefetch = runtime->runtime->options().token_loader.prefetch};
}

FerryError* FerryLoaderCreate(FerryStaging* staging,
                              const FerryTokenSource* source,
                              const FerryLoaderOptions* options,
                              FerryLoader** out) {
  ferry::TokenLoader::Options converted = {
      .batch_size = ToBatchSize(options->batch_size),
      .epochs = options->epochs,
      .prefetch = options->prefetch,
      .derive = ferry::c_api::ToDerive(*options)};
  FERRY_C_ASSIGN_OR_RETURN(converted.plan, ferry::c_api::ToPlan(*options));
  if (options->cursor != nullptr) {
    FERRY_C_ASSIGN_OR_RETURN(
        converted.resume,
        ferry::ParseCursor({options->cursor, options->cursor_size}));
  }
  return ferry::c_api::ToHandle(
      ferry::TokenLoader::Create(*staging->staging, source->source,
                                 std::move(converted)),
      out);
}

void FerryLoaderDestroy(FerryLoader* loader) { delete loader; }

FerryError* FerryLoaderNext(FerryLoader* loader, FerryStream* consumer,
                            const FerryDestination* into, size_t into_count,
                            FerryTokenBatch* out) {
  FERRY_C_ASSIGN_OR_RETURN(
      ferry::TokenBatch batch,
      loader->loader->Next(*consumer->stream,
                           ferry::c_api::ToDestinations(into, into_count)));
  ToBatch(std::move(batch.device), &out->device);
  ToBatch(std::move(batch.host), &out->host);
  out->index = batch.index;
  out->epoch = batch.epoch;
  return nullptr;
}

bool FerryLoaderWaitReady(FerryLoader* loader, int64_t timeout) {
  using std::chrono::nanoseconds;
  return loader->loader->WaitReady(timeout < 0 ? nanoseconds::max()
                                               : nanoseconds(timeout));
}

FerryBatchSize FerryLoaderBatchSize(const FerryLoader* loader) {
  const ferry::BatchSize size = loader->loader->cursor().batch_size;
  return {size.tokens, size.sequence_length, size.cum_seqlens_rows};
}

FerryError* FerryLoaderSetBatchSize(FerryLoader* loader,
                                    const FerryBatchSize* size) {
  return ToError(loader->loader->SetBatchSize(ToBatchSize(*size)));
}

FerryString* FerryLoaderCursor(const FerryLoader* loader) {
  return new FerryString{ferry::SerializeCursor(loader->loader->cursor())};
}

FerryError* FerryLoaderSeek(FerryLoader* loader, const char* cursor,
                            size_t size) {
  FERRY_C_ASSIGN_OR_RETURN(const ferry::LoaderCursor parsed,
                           ferry::ParseCursor({cursor, size}));
  return ToError(loader->loader->Seek(parsed));
}

FerryLoaderStats FerryLoaderGetStats(const FerryLoader* loader) {
  const ferry::TokenLoader::Stats stats = loader->loader->stats();
  return {stats.batches, stats.tokens, stats.starvations, stats.starved_ns};
}
