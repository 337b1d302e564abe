#ifndef FERRY_LOADER_TOKEN_FIELDS_H_
#define FERRY_LOADER_TOKEN_FIELDS_H_

#include <cstddef>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "ferry/loader/batch_schema.h"

namespace ferry {

// The fields that a token loader fills. Inputs and targets may each be int32 or
// int64; cum_seqlens is int32.
inline constexpr absl::string_view kInputsField = "inputs";
inline constexpr absl::string_view kTargetsField = "targets";
inline constexpr absl::string_view kCumSeqlensField = "cum_seqlens";

// int32 inputs, int64 targets and, if it has rows, cum_seqlens, in that order.
inline std::vector<FieldSpec> TokenFields(size_t max_tokens,
                                          size_t max_cum_seqlens_rows = 0) {
  std::vector<FieldSpec> fields = {
      {std::string(kInputsField), DType::kInt32, max_tokens},
      {std::string(kTargetsField), DType::kInt64, max_tokens}};
  if (max_cum_seqlens_rows > 0) {
    fields.push_back(
        {std::string(kCumSeqlensField), DType::kInt32, max_cum_seqlens_rows});
  }
  return fields;
}

}  // namespace ferry

#endif  // FERRY_LOADER_TOKEN_FIELDS_H_
