#ifndef FERRY_LOADER_FORMATS_SHARD_FILES_H_
#define FERRY_LOADER_FORMATS_SHARD_FILES_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/loader/token_format.h"

namespace ferry::internal {

// Describes the shards that paths, Megatron prefixes or globs name, at most
// `limit`, with each glob's in byte order of their paths. The two files of a
// Megatron pair count once, wherever they are named. Errors name the file.
absl::StatusOr<std::vector<TokenShard>> FindShards(
    absl::Span<const std::string> patterns, TokenFormat format, size_t limit);

// Names on standard error the first raw shard that looks like something else.
// `vocab_size` is 0 if it is unknown.
void WarnIfMislabelled(absl::Span<const TokenShard> shards,
                       uint32_t vocab_size);

}  // namespace ferry::internal

#endif  // FERRY_LOADER_FORMATS_SHARD_FILES_H_
