#include "ferry/memory/codec/coded_size.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/codec/format.h"
#include "ferry/memory/codec/kind.h"
#include "ferry/memory/dtype.h"

namespace ferry {
namespace internal::codec {
namespace {

constexpr std::array<std::pair<DType, Kind>, 5> kKinds = {{
    {DType::kBFloat16, Kind::kBFloat16},
    {DType::kFloat16, Kind::kFloat16},
    {DType::kFloat32, Kind::kFloat32},
    {DType::kBool, Kind::kBool},
    {DType::kUInt8, Kind::kUInt8},
}};

}  // namespace

std::optional<Kind> KindOf(DType dtype) {
  for (const auto& pair : kKinds) {
    if (pair.first == dtype) return pair.second;
  }
  return std::nullopt;
}

std::optional<DType> DTypeOf(Kind kind) {
  for (const auto& pair : kKinds) {
    if (pair.second == kind) return pair.first;
  }
  return std::nullopt;
}

absl::StatusOr<Kind> CheckCodable(DType dtype, size_t size) {
  const std::optional<Kind> kind = KindOf(dtype);
  if (!kind) {
    return absl::InvalidArgumentError(
        absl::StrCat("the codec does not take ", DTypeName(dtype),
                     "; it takes bfloat16, float16, float32, bool and uint8"));
  }
  if (size > kMaxCodableSize) {
    return absl::InvalidArgumentError(
        absl::StrCat("the codec takes at most ", FormatBytes(kMaxCodableSize),
                     " at once, not ", size, " bytes; code the data in parts"));
  }
  return *kind;
}

}  // namespace internal::codec

namespace {

namespace codec = internal::codec;

uint64_t Records(DType dtype, size_t size) {
  return codec::RecordCount(codec::KindOf(dtype).value_or(codec::Kind::kUInt8),
                            size);
}

// The mean size of a record of bell-shaped values, with a little to spare.
size_t TypicalRecordBytes(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return 2880;
    case DType::kFloat16:
      return 3648;
    case DType::kFloat32:
      return (2880 + codec::kRawBytes) / 2;
    case DType::kBool:
      return codec::kBitsBytes;
    default:
      return codec::kRawBytes;
  }
}

}  // namespace

bool IsCodable(DType dtype) { return codec::KindOf(dtype).has_value(); }

size_t MinCapacity(DType dtype, size_t size) {
  return codec::RecordsStart(Records(dtype, size));
}

size_t MaxCodedSize(DType dtype, size_t size) {
  return MinCapacity(dtype, size) + Records(dtype, size) * codec::kRawBytes;
}

size_t GuessCodedSize(DType dtype, size_t size) {
  return MinCapacity(dtype, size) +
         Records(dtype, size) * TypicalRecordBytes(dtype);
}

size_t SpillSize(DType dtype, size_t size, size_t capacity) {
  const size_t most = MaxCodedSize(dtype, size);
  return codec::kSpillHeaderBytes + most -
         RoundDown(std::min(capacity, most), codec::kUnit);
}

}  // namespace ferry
