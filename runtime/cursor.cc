#include "ferry/runtime/cursor.h"

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/loader/batch_plan.h"
#include "ferry/loader/formats/stable_hash.h"
#include "ferry/runtime/proto/cursor.pb.h"

namespace ferry {
namespace {

constexpr uint32_t kVersion = 1;
constexpr size_t kMaxNameSize = 4096;
constexpr size_t kMaxCursorSize = 65536;

uint32_t Checksum(const LoaderCursor& cursor) {
  const BatchPosition& at = cursor.position;
  const BatchSize& size = cursor.batch_size;
  const BatchPlan& plan = cursor.plan;
  uint64_t hash = 0;
  const auto mix = [&hash](auto... values) {
    ((hash = internal::Mix(hash, static_cast<uint64_t>(values))), ...);
  };
  mix(at.batches, at.epoch, at.shard, at.offset);
  mix(size.tokens, size.sequence_length, size.cum_seqlens_rows);
  mix(plan.rule, plan.bos_token.value_or(-1), plan.merge_excess_documents,
      plan.world_size, plan.shuffle_seed.has_value(),
      plan.shuffle_seed.value_or(0), plan.shuffle_block);
  mix(cursor.data_shards, cursor.data_tokens, cursor.data_fingerprint);
  // Never 0, which is what a missing field reads as.
  return static_cast<uint32_t>(hash) | 1;
}

LoaderCursor FromProto(const StoredCursor& stored) {
  const StoredCursor::Position& at = stored.position();
  const StoredCursor::Size& size = stored.batch_size();
  const StoredCursor::Plan& plan = stored.plan();
  LoaderCursor cursor = {
      .position = {at.batches(), at.epoch(), at.shard(), at.offset()},
      .batch_size = {size.tokens(), size.sequence_length(),
                     size.cum_seqlens_rows()},
      .plan = {.rule = plan.document_aligned() ? BatchRule::kDocumentAligned
                                               : BatchRule::kContiguous,
               .merge_excess_documents = plan.merge_excess_documents(),
               .world_size = plan.world_size(),
               .shuffle_block = plan.shuffle_block()},
      .data_name = std::string(stored.data().name()),
      .data_shards = stored.data().shards(),
      .data_tokens = stored.data().tokens(),
      .data_fingerprint = stored.data().fingerprint()};
  if (plan.has_bos_token()) cursor.plan.bos_token = plan.bos_token();
  if (plan.has_shuffle_seed()) cursor.plan.shuffle_seed = plan.shuffle_seed();
  return cursor;
}

}  // namespace

std::string SerializeCursor(const LoaderCursor& cursor) {
  StoredCursor stored;
  stored.set_version(kVersion);

  StoredCursor::Position& at = *stored.mutable_position();
  at.set_batches(cursor.position.batches);
  at.set_epoch(cursor.position.epoch);
  at.set_shard(cursor.position.shard);
  at.set_offset(cursor.position.offset);

  StoredCursor::Size& size = *stored.mutable_batch_size();
  size.set_tokens(cursor.batch_size.tokens);
  size.set_sequence_length(cursor.batch_size.sequence_length);
  size.set_cum_seqlens_rows(cursor.batch_size.cum_seqlens_rows);

  StoredCursor::Plan& plan = *stored.mutable_plan();
  plan.set_document_aligned(cursor.plan.rule == BatchRule::kDocumentAligned);
  if (cursor.plan.bos_token) plan.set_bos_token(*cursor.plan.bos_token);
  plan.set_merge_excess_documents(cursor.plan.merge_excess_documents);
  plan.set_world_size(cursor.plan.world_size);
  if (cursor.plan.shuffle_seed) {
    plan.set_shuffle_seed(*cursor.plan.shuffle_seed);
  }
  plan.set_shuffle_block(cursor.plan.shuffle_block);

  StoredCursor::Data& data = *stored.mutable_data();
  data.set_name(cursor.data_name.substr(0, kMaxNameSize));
  data.set_shards(cursor.data_shards);
  data.set_tokens(cursor.data_tokens);
  data.set_fingerprint(cursor.data_fingerprint);

  stored.set_checksum(Checksum(cursor));
  return stored.SerializeAsString();
}

absl::StatusOr<LoaderCursor> ParseCursor(absl::string_view bytes) {
  StoredCursor stored;
  if (bytes.size() > kMaxCursorSize ||
      !stored.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) ||
      stored.version() == 0) {
    return absl::DataLossError(
        absl::StrCat("these ", bytes.size(),
                     " bytes are not a whole loader cursor; store it as "
                     "binary, unchanged"));
  }
  if (stored.version() != kVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat("the cursor is of version ", stored.version(),
                     ", but this Ferry reads version ", kVersion,
                     "; resume with the Ferry that wrote it"));
  }
  LoaderCursor cursor = FromProto(stored);
  if (stored.checksum() != Checksum(cursor)) {
    return absl::DataLossError(
        "the cursor is cut short or damaged: its checksum does not match");
  }
  return cursor;
}

}  // namespace ferry
