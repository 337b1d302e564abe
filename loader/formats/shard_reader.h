#ifndef FERRY_LOADER_FORMATS_SHARD_READER_H_
#define FERRY_LOADER_FORMATS_SHARD_READER_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/loader/token_format.h"
#include "ferry/memory/base/byte_source.h"

namespace ferry::internal {

// A hash of a shard's count and of tokens from all over it.
absl::StatusOr<uint64_t> FingerprintShard(const ByteSource& file,
                                          const TokenShard& shard);

// Reads one shard's tokens, in constant memory. Thread-compatible. Errors name
// the file.
class ShardReader {
 public:
  // `shard` must outlive the reader. Fails if the file is no longer the one
  // that `shard` describes.
  static absl::StatusOr<ShardReader> Open(const TokenShard& shard,
                                          uint32_t vocab_size);

  ShardReader(const TokenShard& shard, uint32_t vocab_size,
              std::unique_ptr<ByteSource> file);

  // The range must lie within the shard. Fails on a token outside the
  // vocabulary.
  absl::Status Read(uint64_t start, absl::Span<int32_t> out);

  const TokenShard& shard() const { return *shard_; }

 private:
  absl::Status ReadPiece(uint64_t start, absl::Span<int32_t> out);

  const TokenShard* shard_;
  uint32_t vocab_size_;
  std::unique_ptr<ByteSource> file_;
  std::string raw_;
};

}  // namespace ferry::internal

#endif  // FERRY_LOADER_FORMATS_SHARD_READER_H_
