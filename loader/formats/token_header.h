#ifndef FERRY_LOADER_FORMATS_TOKEN_HEADER_H_
#define FERRY_LOADER_FORMATS_TOKEN_HEADER_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/loader/token_format.h"
#include "ferry/memory/base/byte_source.h"

namespace ferry::internal {

inline bool IsRaw(TokenFormat format) {
  return format == TokenFormat::kRaw16 || format == TokenFormat::kRaw32;
}

// Describes a file in `format`, or in the one that its content shows, and
// checks the count against the file's size. For a Megatron index it describes
// the .bin file, whose size is left to the caller. Sets no path and no
// fingerprint, and takes a bounded amount of memory whatever the file claims.
absl::StatusOr<TokenShard> ParseTokenHeader(const ByteSource& file,
                                            TokenFormat format);

// Why a file that ParseTokenHeader took as `format` may be something else, with
// the remedy, or "" if there is no such sign. `vocab_size` is 0 if it is
// unknown.
std::string DoubtAboutFormat(const ByteSource& file, TokenFormat format,
                             uint32_t vocab_size);

// Whether a file of `size` bytes holds exactly the shard's tokens, and any.
absl::Status CheckShardSize(const TokenShard& shard, uint64_t size);

// The error for a file whose format cannot be detected.
absl::Status UndetectableFormat();

}  // namespace ferry::internal

#endif  // FERRY_LOADER_FORMATS_TOKEN_HEADER_H_
