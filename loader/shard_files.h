#ifndef FERRY_LOADER_SHARD_FILES_H_
#define FERRY_LOADER_SHARD_FILES_H_

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ferry/loader/token_format.h"

namespace ferry::internal {

// Describes the shards that a path, a Megatron prefix or a glob names, at least
// one and at most `limit`, in byte order of their paths. A Megatron pair counts
// once. Errors name the file.
absl::StatusOr<std::vector<TokenShard>> FindShards(const std::string& pattern,
                                                   TokenFormat format,
                                                   size_t limit);

}  // namespace ferry::internal

#endif  // FERRY_LOADER_SHARD_FILES_H_
