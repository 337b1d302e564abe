#include "ferry/runtime/readback/named_values.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/tensor.h"

namespace ferry {
namespace {

template <typename T>
T Load(const Tensor& tensor) {
  T value;
  std::memcpy(&value, tensor.data(), sizeof(T));
  return value;
}

// A sign, an exponent and a mantissa. Without infinities, only the largest
// magnitude is a NaN.
double DecodeFloat(uint32_t bits, int exponent_bits, int mantissa_bits,
                   bool has_infinities) {
  const uint32_t top_exponent = (1U << exponent_bits) - 1;
  const uint32_t top_mantissa = (1U << mantissa_bits) - 1;
  const uint32_t exponent = (bits >> mantissa_bits) & top_exponent;
  const uint32_t mantissa = bits & top_mantissa;
  const double sign = bits >> (exponent_bits + mantissa_bits) != 0 ? -1 : 1;
  if (exponent == top_exponent) {
    if (has_infinities && mantissa == 0) {
      return sign * std::numeric_limits<double>::infinity();
    }
    if (has_infinities || mantissa == top_mantissa) {
      return std::numeric_limits<double>::quiet_NaN();
    }
  }
  const int scale = -static_cast<int>(top_exponent / 2) - mantissa_bits;
  if (exponent == 0) return sign * std::ldexp(mantissa, scale + 1);
  return sign * std::ldexp(mantissa + top_mantissa + 1,
                           scale + static_cast<int>(exponent));
}

}  // namespace

const NamedValues::Entry* NamedValues::Find(absl::string_view name) const {
  for (const Entry& entry : entries_) {
    if (entry.name == name) return &entry;
  }
  return nullptr;
}

absl::StatusOr<Tensor> NamedValues::Get(absl::string_view name) const {
  const Entry* entry = Find(name);
  if (entry == nullptr) {
    return absl::NotFoundError(absl::StrCat(
        "nothing is named ", internal::Quote(name), "; the names are [",
        absl::StrJoin(entries_, ", ",
                      [](std::string* out, const Entry& other) {
                        absl::StrAppend(out, internal::Quote(other.name));
                      }),
        "]"));
  }
  if (!entry->is_tensor()) {
    return absl::InvalidArgumentError(
        absl::StrCat(internal::Quote(name),
                     " is a host value, not a tensor; use FindValue"));
  }
  return entry->tensor;
}

absl::StatusOr<double> NamedValues::GetScalar(absl::string_view name) const {
  FERRY_ASSIGN_OR_RETURN(const Tensor tensor, Get(name));
  if (tensor.space() == MemorySpace::kDevice) {
    return absl::FailedPreconditionError(absl::StrCat(
        internal::Quote(name), " is in device memory; read it back first"));
  }
  if (tensor.numel() == 1) {
    switch (tensor.dtype()) {
      case DType::kBool:
      case DType::kUInt8:
        return Load<uint8_t>(tensor);
      case DType::kInt8:
        return Load<int8_t>(tensor);
      case DType::kUInt16:
        return Load<uint16_t>(tensor);
      case DType::kInt16:
        return Load<int16_t>(tensor);
      case DType::kUInt32:
        return Load<uint32_t>(tensor);
      case DType::kInt32:
        return Load<int32_t>(tensor);
      case DType::kUInt64:
        return static_cast<double>(Load<uint64_t>(tensor));
      case DType::kInt64:
        return static_cast<double>(Load<int64_t>(tensor));
      case DType::kFloat8E4M3:
        return DecodeFloat(Load<uint8_t>(tensor), 4, 3, false);
      case DType::kFloat8E5M2:
        return DecodeFloat(Load<uint8_t>(tensor), 5, 2, true);
      case DType::kFloat16:
        return DecodeFloat(Load<uint16_t>(tensor), 5, 10, true);
      case DType::kBFloat16:
        return std::bit_cast<float>(uint32_t{Load<uint16_t>(tensor)} << 16);
      case DType::kFloat32:
        return Load<float>(tensor);
      case DType::kFloat64:
        return Load<double>(tensor);
      case DType::kBytes:
      case DType::kComplex64:
      case DType::kComplex128:
        break;
    }
  }
  return absl::InvalidArgumentError(
      absl::StrCat(internal::Quote(name), " is ", tensor.layout().ToString(),
                   ", not one real number; use Get"));
}

}  // namespace ferry
