#include "ferry/memory/dtype.h"

#include <array>
#include <cstddef>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/quote.h"

namespace ferry {
namespace {

struct DTypeInfo {
  size_t size;
  absl::string_view name;
  absl::string_view short_name;
};

// In the order of the enumerators.
constexpr std::array<DTypeInfo, kDTypeCount> kDTypes = {{
    {1, "bytes", "bytes"},
    {1, "bool", "bool"},
    {1, "uint8", "u8"},
    {1, "int8", "i8"},
    {2, "uint16", "u16"},
    {2, "int16", "i16"},
    {4, "uint32", "u32"},
    {4, "int32", "i32"},
    {8, "uint64", "u64"},
    {8, "int64", "i64"},
    {1, "float8_e4m3fn", "fp8_e4m3"},
    {1, "float8_e5m2", "fp8_e5m2"},
    {2, "float16", "fp16"},
    {2, "bfloat16", "bf16"},
    {4, "float32", "fp32"},
    {8, "float64", "fp64"},
    {8, "complex64", "c64"},
    {16, "complex128", "c128"},
}};

}  // namespace

size_t SizeOf(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].size; }

absl::string_view DTypeName(DType dtype) {
  return kDTypes[static_cast<size_t>(dtype)].name;
}

absl::StatusOr<DType> ParseDType(absl::string_view name) {
  std::string known;
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (absl::EqualsIgnoreCase(name, kDTypes[i].name) ||
        absl::EqualsIgnoreCase(name, kDTypes[i].short_name)) {
      return static_cast<DType>(i);
    }
    absl::StrAppend(&known, i == 0 ? "" : ", ", kDTypes[i].name);
  }
  return absl::InvalidArgumentError(absl::StrCat(
      internal::Quote(name), " is not a dtype; the dtypes are ", known));
}

}  // namespace ferry
