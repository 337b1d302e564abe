#include "ferry/memory/device/strided_copy.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/operations.h"

namespace ferry::internal {
namespace {

constexpr size_t kWidestElement = 16;

// The addresses and the strides of the first `rank` dimensions, or-ed together.
size_t AlignmentBits(const StridedCopy& copy, int rank) {
  size_t bits = reinterpret_cast<uintptr_t>(copy.dst) |
                reinterpret_cast<uintptr_t>(copy.src);
  for (int d = 0; d < rank; ++d) {
    if (copy.shape[d] > 1) bits |= copy.dst_strides[d] | copy.src_strides[d];
  }
  return bits;
}

absl::Status CheckSizes(const StridedCopy& copy) {
  std::optional<size_t> bytes = copy.element_size;
  for (int d = 0; d < copy.rank; ++d) {
    bytes = CheckedMul(*bytes, copy.shape[d]);
    if (!bytes || !CheckedMul(copy.shape[d] - 1, copy.dst_strides[d]) ||
        !CheckedMul(copy.shape[d] - 1, copy.src_strides[d])) {
      return absl::InvalidArgumentError(absl::StrCat(
          "a strided copy cannot span more than ", FormatBytes(kMaxBytes)));
    }
    if (copy.shape[d] > 1 && copy.dst_strides[d] == 0) {
      return absl::InvalidArgumentError(
          "a strided copy cannot write one element twice; the destination has "
          "a stride of 0");
    }
  }
  if (AlignmentBits(copy, copy.rank) % copy.element_size != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the addresses and strides of a strided copy must be "
                     "multiples of its element size, ",
                     copy.element_size));
  }
  return absl::OkStatus();
}

bool LastIsDense(const StridedCopy& copy) {
  return copy.dst_strides[copy.rank - 1] == copy.element_size &&
         copy.src_strides[copy.rank - 1] == copy.element_size;
}

void Widen(StridedCopy& copy) {
  if (!LastIsDense(copy)) return;
  const int last = copy.rank - 1;
  const size_t row = copy.shape[last] * copy.element_size;
  const size_t bits = AlignmentBits(copy, last) | row | kWidestElement;
  copy.element_size = bits & (~bits + 1);
  copy.shape[last] = row / copy.element_size;
  copy.dst_strides[last] = copy.src_strides[last] = copy.element_size;
  if (last > 0 && copy.shape[last] == 1) --copy.rank;
}

template <size_t kSize>
void CopyRow(const StridedCopy& copy, std::byte* dst, const std::byte* src) {
  const int last = copy.rank - 1;
  for (size_t i = 0; i < copy.shape[last]; ++i) {
    std::memcpy(dst + (i * copy.dst_strides[last]),
                src + (i * copy.src_strides[last]), kSize);
  }
}

// NOLINTNEXTLINE(misc-no-recursion): at most kMaxRank deep.
void CopyFrom(const StridedCopy& copy, int d, std::byte* dst,
              const std::byte* src) {
  if (d < copy.rank - 1) {
    for (size_t i = 0; i < copy.shape[d]; ++i) {
      CopyFrom(copy, d + 1, dst + (i * copy.dst_strides[d]),
               src + (i * copy.src_strides[d]));
    }
  } else if (LastIsDense(copy)) {
    std::memcpy(dst, src, copy.shape[d] * copy.element_size);
  } else if (copy.element_size == 1) {
    CopyRow<1>(copy, dst, src);
  } else if (copy.element_size == 2) {
    CopyRow<2>(copy, dst, src);
  } else if (copy.element_size == 4) {
    CopyRow<4>(copy, dst, src);
  } else if (copy.element_size == 8) {
    CopyRow<8>(copy, dst, src);
  } else {
    CopyRow<kWidestElement>(copy, dst, src);
  }
}

}  // namespace

absl::StatusOr<StridedCopy> Simplify(const StridedCopy& copy) {
  if (copy.rank < 0 || copy.rank > StridedCopy::kMaxRank ||
      copy.element_size == 0 || kWidestElement % copy.element_size != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a strided copy has up to ", StridedCopy::kMaxRank,
        " dimensions and elements of 1, 2, 4, 8 or 16 bytes; this one has ",
        copy.rank, " and ", copy.element_size));
  }
  StridedCopy result{
      .dst = copy.dst, .src = copy.src, .element_size = copy.element_size};
  if (std::count(copy.shape, copy.shape + copy.rank, 0) > 0) {
    result.rank = 1;
    return result;
  }
  FERRY_RETURN_IF_ERROR(CheckSizes(copy));
  for (int d = 0; d < copy.rank; ++d) {
    if (copy.shape[d] == 1) continue;
    const int last = result.rank - 1;
    if (last >= 0 &&
        result.dst_strides[last] == copy.shape[d] * copy.dst_strides[d] &&
        result.src_strides[last] == copy.shape[d] * copy.src_strides[d]) {
      result.shape[last] *= copy.shape[d];
    } else {
      result.shape[result.rank++] = copy.shape[d];
    }
    result.dst_strides[result.rank - 1] = copy.dst_strides[d];
    result.src_strides[result.rank - 1] = copy.src_strides[d];
  }
  if (result.rank == 0) {
    result.rank = 1;
    result.shape[0] = 1;
    result.dst_strides[0] = result.src_strides[0] = result.element_size;
  }
  Widen(result);
  return result;
}

size_t ElementCount(const StridedCopy& copy) {
  size_t count = 1;
  for (int d = 0; d < copy.rank; ++d) count *= copy.shape[d];
  return count;
}

void CopyOnHost(const StridedCopy& copy) {
  if (ElementCount(copy) == 0) return;
  CopyFrom(copy, 0, static_cast<std::byte*>(copy.dst),
           static_cast<const std::byte*>(copy.src));
}

}  // namespace ferry::internal
