#include "ferry/loader/formats/shard_reader.h"

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/loader/formats/stable_hash.h"
#include "ferry/loader/token_format.h"
#include "ferry/memory/base/byte_source.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/dtype.h"

namespace ferry::internal {
namespace {

// Large enough to need few system calls, and small enough to stay in the cache.
constexpr size_t kPieceTokens = 32768;

// Stored cursors depend on these.
constexpr uint64_t kFingerprintRuns = 8;
constexpr uint64_t kFingerprintRunTokens = 512;

// Calls `visit` with a value of the C++ type of an integer dtype.
template <typename Visit>
auto WithType(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::kInt8:
      return visit(int8_t{});
    case DType::kUInt16:
      return visit(uint16_t{});
    case DType::kInt16:
      return visit(int16_t{});
    case DType::kUInt32:
      return visit(uint32_t{});
    case DType::kInt32:
      return visit(int32_t{});
    case DType::kUInt64:
      return visit(uint64_t{});
    case DType::kInt64:
      return visit(int64_t{});
    default:
      return visit(uint8_t{});
  }
}

// Fills `raw` with little-endian tokens.
absl::Status ReadRaw(const ByteSource& file, const TokenShard& shard,
                     uint64_t start, size_t count, std::string& raw) {
  const size_t width = SizeOf(shard.dtype);
  if (raw.size() < count * width) raw.resize(count * width);
  FERRY_RETURN_IF_ERROR(
      file.Read(shard.data_offset + start * width, count * width, raw.data()));
  if (shard.big_endian) {
    for (size_t i = 0; i < count; ++i) {
      std::reverse(raw.data() + i * width, raw.data() + (i + 1) * width);
    }
  }
  return absl::OkStatus();
}

// Converts tokens, and returns the position of the first that is not in
// [0, largest], or the count. The first loop has no branch, so it vectorises.
template <typename T>
size_t Widen(absl::string_view raw, uint32_t largest, absl::Span<int32_t> out) {
  using Unsigned = std::make_unsigned_t<T>;
  const auto limit = static_cast<Unsigned>(
      std::min<uint64_t>(largest, std::numeric_limits<T>::max()));
  Unsigned outside = 0;
  for (size_t i = 0; i < out.size(); ++i) {
    const auto token = LoadAt<Unsigned>(raw, i * sizeof(T));
    outside |= token > limit;
    out.data()[i] = static_cast<int32_t>(token);
  }
  if (outside == 0) return out.size();
  size_t first = 0;
  while (LoadAt<Unsigned>(raw, first * sizeof(T)) <= limit) ++first;
  return first;
}

absl::StatusOr<std::unique_ptr<ByteSource>> Reopen(const TokenShard& shard) {
  FERRY_ASSIGN_OR_RETURN(std::unique_ptr<ByteSource> file,
                         ByteSource::OpenFile(shard.path));
  const uint64_t size = shard.data_offset + shard.tokens * SizeOf(shard.dtype);
  if (file->size() != size) {
    return absl::DataLossError(
        absl::StrCat("it has changed since it was opened: it had ", size,
                     " bytes and has ", file->size()));
  }
  FERRY_ASSIGN_OR_RETURN(const uint64_t fingerprint,
                         FingerprintShard(*file, shard));
  if (fingerprint != shard.fingerprint) {
    return absl::DataLossError(
        "it has changed since it was opened: it holds other tokens");
  }
  return file;
}

}  // namespace

absl::StatusOr<uint64_t> FingerprintShard(const ByteSource& file,
                                          const TokenShard& shard) {
  const uint64_t count = std::min(kFingerprintRunTokens, shard.tokens);
  uint64_t hash = shard.tokens;
  std::string raw;
  for (uint64_t run = 0; run < kFingerprintRuns; ++run) {
    const uint64_t start =
        run * (shard.tokens - count) / (kFingerprintRuns - 1);
    FERRY_RETURN_IF_ERROR(ReadRaw(file, shard, start, count, raw));
    WithType(shard.dtype, [&]<typename T>(T) {
      for (size_t i = 0; i < count; ++i) {
        hash = Mix(hash, LoadAt<std::make_unsigned_t<T>>(raw, i * sizeof(T)));
      }
    });
  }
  return hash;
}

ShardReader::ShardReader(const TokenShard& shard, uint32_t vocab_size,
                         std::unique_ptr<ByteSource> file)
    : shard_(&shard), vocab_size_(vocab_size), file_(std::move(file)) {}

absl::StatusOr<ShardReader> ShardReader::Open(const TokenShard& shard,
                                              uint32_t vocab_size) {
  absl::StatusOr<std::unique_ptr<ByteSource>> file = Reopen(shard);
  FERRY_RETURN_IF_ERROR(Annotate(file.status(), shard.path));
  return ShardReader(shard, vocab_size, *std::move(file));
}

absl::Status ShardReader::Read(uint64_t start, absl::Span<int32_t> out) {
  assert(start <= shard_->tokens && out.size() <= shard_->tokens - start);
  for (size_t done = 0; done < out.size(); done += kPieceTokens) {
    FERRY_RETURN_IF_ERROR(
        Annotate(ReadPiece(start + done, out.subspan(done, kPieceTokens)),
                 shard_->path));
  }
  return absl::OkStatus();
}

absl::Status ShardReader::ReadPiece(uint64_t start, absl::Span<int32_t> out) {
  FERRY_RETURN_IF_ERROR(ReadRaw(*file_, *shard_, start, out.size(), raw_));
  constexpr uint32_t kLargest = std::numeric_limits<int32_t>::max();
  // A vocabulary of 0 wraps round to no limit.
  const uint32_t largest = std::min(vocab_size_ - 1, kLargest);
  return WithType(shard_->dtype, [&]<typename T>(T) {
    const size_t bad = Widen<T>(raw_, largest, out);
    if (bad == out.size()) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(
        "token ", start + bad, " is ", +LoadAt<T>(raw_, bad * sizeof(T)),
        vocab_size_ == 0
            ? absl::StrCat(", outside 0 to ", kLargest)
            : absl::StrCat(", outside the vocabulary of ", vocab_size_),
        "; check the vocabulary size, and that the format is ",
        TokenFormatName(shard_->format)));
  });
}

}  // namespace ferry::internal
