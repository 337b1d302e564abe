#ifndef FERRY_MEMORY_DTYPE_H_
#define FERRY_MEMORY_DTYPE_H_

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ferry {

// The type of a tensor's elements. The numbers are part of the C ABI.
enum class DType : uint8_t {
  kBytes = 0,  // Opaque, one byte an element.
  kBool = 1,
  kUInt8 = 2,
  kInt8 = 3,
  kUInt16 = 4,
  kInt16 = 5,
  kUInt32 = 6,
  kInt32 = 7,
  kUInt64 = 8,
  kInt64 = 9,
  kFloat8E4M3 = 10,
  kFloat8E5M2 = 11,
  kFloat16 = 12,
  kBFloat16 = 13,
  kFloat32 = 14,
  kFloat64 = 15,
  kComplex64 = 16,
  kComplex128 = 17,
};

inline constexpr int kDTypeCount = 18;

size_t SizeOf(DType dtype);

// "bfloat16", "int32", "float8_e4m3fn", "bytes": PyTorch's names.
absl::string_view DTypeName(DType dtype);

// Reads those names and the short ones ("bf16", "fp32"), in any letter case.
absl::StatusOr<DType> ParseDType(absl::string_view name);

// The dtype of a C++ arithmetic type, or of std::byte.
template <typename T>
constexpr DType DTypeOf() {
  using U = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<U, std::byte>) {
    return DType::kBytes;
  } else if constexpr (std::is_same_v<U, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_same_v<U, float>) {
    return DType::kFloat32;
  } else if constexpr (std::is_same_v<U, double>) {
    return DType::kFloat64;
  } else {
    static_assert(std::is_integral_v<U> && sizeof(U) <= 8, "T has no dtype");
    constexpr bool kSigned = std::is_signed_v<U>;
    if (sizeof(U) == 1) return kSigned ? DType::kInt8 : DType::kUInt8;
    if (sizeof(U) == 2) return kSigned ? DType::kInt16 : DType::kUInt16;
    if (sizeof(U) == 4) return kSigned ? DType::kInt32 : DType::kUInt32;
    return kSigned ? DType::kInt64 : DType::kUInt64;
  }
}

}  // namespace ferry

#endif  // FERRY_MEMORY_DTYPE_H_
