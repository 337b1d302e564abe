#include "ferry/loader/token_source.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/loader/formats/shard_files.h"
#include "ferry/loader/formats/shard_reader.h"
#include "ferry/loader/formats/stable_hash.h"
#include "ferry/loader/token_format.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry {

absl::StatusOr<std::shared_ptr<const TokenSource>> TokenSource::Open(
    absl::Span<const std::string> patterns, const Options& options) {
  if (patterns.empty()) {
    return absl::InvalidArgumentError("no token files were named");
  }
  if (options.format > TokenFormat::kText) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there is no token format number ", static_cast<int>(options.format)));
  }
  std::shared_ptr<TokenSource> source(new TokenSource());
  source->vocab_size_ = options.vocab_size;
  source->name_ = patterns[0];
  if (patterns.size() > 1) {
    absl::StrAppend(&source->name_, " and ", patterns.size() - 1, " more");
  }
  FERRY_ASSIGN_OR_RETURN(
      source->shards_,
      internal::FindShards(patterns, options.format, kMaxShards));
  for (const TokenShard& shard : source->shards_) {
    if (!CheckedAdd(source->tokens_, shard.tokens)) {
      return absl::InvalidArgumentError(absl::StrCat(
          shard.path, ": with it there are more than ", kMaxBytes, " tokens"));
    }
    source->tokens_ += shard.tokens;
    source->fingerprint_ =
        internal::Mix(source->fingerprint_, shard.fingerprint);
  }
  internal::WarnIfMislabelled(source->shards_, options.vocab_size);
  return source;
}

absl::StatusOr<std::shared_ptr<const TokenSource>> TokenSource::Open(
    absl::string_view pattern, const Options& options) {
  const std::string only(pattern);
  return Open(absl::MakeConstSpan(&only, 1), options);
}

absl::StatusOr<std::shared_ptr<const TokenSource>> TokenSource::Open(
    absl::string_view pattern) {
  return Open(pattern, Options());
}

absl::Status TokenSource::Read(uint64_t start, absl::Span<int32_t> out) const {
  if (start > tokens_ || out.size() > tokens_ - start) {
    return absl::OutOfRangeError(
        absl::StrCat(name_, ": ", out.size(), " tokens from ", start,
                     " were asked for, but there are ", tokens_));
  }
  for (const TokenShard& shard : shards_) {
    if (out.empty()) break;
    if (start >= shard.tokens) {
      start -= shard.tokens;
      continue;
    }
    FERRY_ASSIGN_OR_RETURN(internal::ShardReader reader,
                           internal::ShardReader::Open(shard, vocab_size_));
    const size_t count = std::min<uint64_t>(out.size(), shard.tokens - start);
    FERRY_RETURN_IF_ERROR(reader.Read(start, out.first(count)));
    out.remove_prefix(count);
    start = 0;
  }
  return absl::OkStatus();
}

}  // namespace ferry
