#include "ferry/loader/formats/megatron_index.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "ferry/loader/token_format.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/byte_source.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/dtype.h"

namespace ferry::internal {
namespace {

constexpr size_t kHeaderSize = 34;
constexpr uint64_t kChunkSequences = 16384;
constexpr uint64_t kMaxCheckedChunks = 256;

absl::StatusOr<DType> DTypeOfCode(int code) {
  switch (code) {
    case 1:
      return DType::kUInt8;
    case 2:
      return DType::kInt8;
    case 3:
      return DType::kInt16;
    case 4:
      return DType::kInt32;
    case 5:
      return DType::kInt64;
    case 8:
      return DType::kUInt16;
    case 9:  // This and the next come from forks of Megatron-LM.
      return DType::kUInt32;
    case 10:
      return DType::kUInt64;
    case 6:
    case 7:
      return absl::InvalidArgumentError(absl::StrCat(
          "its dtype code is ", code, ", a float, but tokens are integers"));
    default:
      return absl::DataLossError(
          absl::StrCat("its dtype code is ", code, "; 1 to 10 are known"));
  }
}

absl::Status CheckFileSize(uint64_t size, uint64_t sequences,
                           uint64_t entries) {
  // Bounding the counts first keeps the sums from overflowing.
  const bool plausible = sequences <= size / 12 && entries <= size / 8;
  const uint64_t needed = kHeaderSize + 12 * sequences + 8 * entries;
  if (plausible && (size == needed || size == needed + sequences)) {
    return absl::OkStatus();
  }
  return absl::DataLossError(absl::StrCat(
      !plausible || size < needed ? "it is truncated: " : "it is damaged: ",
      "its header counts ", sequences, " sequences and ", entries,
      " document starts, which does not fit its ", size, " bytes"));
}

// Checks that the sequences of a chunk follow one another, from `end` if
// `adjoins` and otherwise from no earlier. Moves `end` past them.
absl::Status CheckChunk(const ByteSource& index, uint64_t sequences,
                        uint64_t first, size_t token_size, bool adjoins,
                        uint64_t& end) {
  const size_t count = std::min(kChunkSequences, sequences - first);
  std::vector<int32_t> lengths(count);
  std::vector<uint64_t> offsets(count);
  FERRY_RETURN_IF_ERROR(
      index.Read(kHeaderSize + 4 * first, 4 * count, lengths.data()));
  FERRY_RETURN_IF_ERROR(index.Read(kHeaderSize + 4 * sequences + 8 * first,
                                   8 * count, offsets.data()));
  if (!adjoins) end = std::max(end, offsets[0] / token_size * token_size);
  for (size_t i = 0; i < count; ++i) {
    if (lengths[i] < 0 || offsets[i] != end || end > kMaxBytes) {
      return absl::DataLossError(
          absl::StrCat("it is damaged: sequence ", first + i, " has ",
                       lengths[i], " tokens at byte ", offsets[i],
                       ", and the sequences before it end at byte ", end));
    }
    end += lengths[i] * token_size;
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> CountTokens(const ByteSource& index,
                                     uint64_t sequences, size_t token_size) {
  const uint64_t chunks = CeilDiv(sequences, kChunkSequences);
  const uint64_t checked = std::min(chunks, kMaxCheckedChunks);
  uint64_t end = 0;
  for (uint64_t i = 0; i < checked; ++i) {
    const uint64_t chunk = i == 0 ? 0 : i * (chunks - 1) / (checked - 1);
    FERRY_RETURN_IF_ERROR(CheckChunk(index, sequences, chunk * kChunkSequences,
                                     token_size, chunk == i, end));
  }
  return end / token_size;
}

absl::Status CheckDocuments(const ByteSource& index, uint64_t sequences,
                            uint64_t entries) {
  if (entries == 0) return absl::OkStatus();
  const uint64_t start = kHeaderSize + 12 * sequences;
  uint64_t first = 0;
  uint64_t last = 0;
  FERRY_RETURN_IF_ERROR(index.Read(start, 8, &first));
  FERRY_RETURN_IF_ERROR(index.Read(start + 8 * (entries - 1), 8, &last));
  if (first == 0 && last <= sequences) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("it is damaged: its documents run from sequence ", first,
                   " to ", last, ", of ", sequences));
}

}  // namespace

absl::StatusOr<TokenShard> ParseMegatronIndex(const ByteSource& index) {
  FERRY_ASSIGN_OR_RETURN(const std::string header, index.Head(kHeaderSize));
  if (header.empty()) return absl::InvalidArgumentError("it is empty");
  if (!absl::StartsWith(header, kMegatronMagic.substr(0, header.size()))) {
    return absl::InvalidArgumentError(
        "it is not a Megatron index, which starts with MMIDIDX");
  }
  if (header.size() < kHeaderSize) {
    return absl::DataLossError("it is truncated inside its Megatron header");
  }
  if (const auto version = LoadAt<uint64_t>(header, 9); version != 1) {
    return absl::InvalidArgumentError(absl::StrCat(
        "its Megatron index version is ", version, "; only 1 is known"));
  }
  TokenShard shard = {.format = TokenFormat::kMegatron};
  FERRY_ASSIGN_OR_RETURN(shard.dtype, DTypeOfCode(LoadAt<uint8_t>(header, 17)));
  const auto sequences = LoadAt<uint64_t>(header, 18);
  const auto entries = LoadAt<uint64_t>(header, 26);
  FERRY_RETURN_IF_ERROR(CheckFileSize(index.size(), sequences, entries));
  FERRY_RETURN_IF_ERROR(CheckDocuments(index, sequences, entries));
  FERRY_ASSIGN_OR_RETURN(shard.tokens,
                         CountTokens(index, sequences, SizeOf(shard.dtype)));
  shard.documents = entries == 0 ? 0 : entries - 1;
  return shard;
}

}  // namespace ferry::internal
