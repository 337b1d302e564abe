#ifndef FERRY_LOADER_TOKEN_HEADER_H_
#define FERRY_LOADER_TOKEN_HEADER_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/loader/token_format.h"
#include "ferry/memory/base/byte_source.h"

namespace ferry::internal {

// Describes a file in `format`, or in the one that its content shows, and
// checks the count against the file's size. For a Megatron index it describes
// the .bin file, whose size is left to the caller. Sets no path and no
// fingerprint, and takes a bounded amount of memory whatever the file claims.
absl::StatusOr<TokenShard> ParseTokenHeader(const ByteSource& file,
                                            TokenFormat format);

// Whether a file of `size` bytes holds exactly the shard's tokens, and any.
absl::Status CheckShardSize(const TokenShard& shard, uint64_t size);

// The error for a file whose format cannot be detected.
absl::Status UndetectableFormat();

}  // namespace ferry::internal

#endif  // FERRY_LOADER_TOKEN_HEADER_H_
