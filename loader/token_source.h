#ifndef FERRY_LOADER_TOKEN_SOURCE_H_
#define FERRY_LOADER_TOKEN_SOURCE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/loader/token_format.h"  // IWYU pragma: export

namespace ferry {

// Shards of tokens on disk. It holds no tokens and no open file, so the shards
// may be larger than memory. Immutable and thread-safe; calls block on the
// disk. Every error names the file.
class TokenSource {
 public:
  static constexpr size_t kMaxShards = 1 << 20;

  struct Options {
    TokenFormat format = TokenFormat::kAuto;
    // Reading a token at or above this is an error. With 0, any token that fits
    // an int32 is accepted.
    uint32_t vocab_size = 0;
  };

  // Checks the header of every shard. A pattern is a path, a Megatron prefix,
  // or a glob, whose matches are taken in byte order. A raw file is read as it
  // is named; if it looks like something else, a line on standard error says
  // so.
  static absl::StatusOr<std::shared_ptr<const TokenSource>> Open(
      absl::Span<const std::string> patterns, const Options& options);
  static absl::StatusOr<std::shared_ptr<const TokenSource>> Open(
      absl::string_view pattern, const Options& options);
  static absl::StatusOr<std::shared_ptr<const TokenSource>> Open(
      absl::string_view pattern);

  // Reads `out.size()` tokens from `start`, counting across the shards.
  absl::Status Read(uint64_t start, absl::Span<int32_t> out) const;

  // The patterns, for messages.
  const std::string& name() const { return name_; }
  absl::Span<const TokenShard> shards() const { return shards_; }
  uint64_t tokens() const { return tokens_; }
  uint32_t vocab_size() const { return vocab_size_; }

  // Depends on the shards' tokens and order, not on their paths or format.
  uint64_t fingerprint() const { return fingerprint_; }

 private:
  TokenSource() = default;

  std::string name_;
  std::vector<TokenShard> shards_;
  uint64_t tokens_ = 0;
  uint64_t fingerprint_ = 0;
  uint32_t vocab_size_ = 0;
};

}  // namespace ferry

#endif  // FERRY_LOADER_TOKEN_SOURCE_H_
