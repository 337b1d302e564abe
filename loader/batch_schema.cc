#include "ferry/loader/batch_schema.h"

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/dtype.h"

namespace ferry {
namespace {

absl::Status FieldError(const FieldSpec& field, absl::string_view problem) {
  return absl::InvalidArgumentError(
      absl::StrCat("field ", internal::Quote(field.name), " ", problem));
}

}  // namespace

BatchSchema::BatchSchema(std::vector<FieldSpec> fields,
                         std::vector<size_t> offsets)
    : fields_(std::move(fields)), offsets_(std::move(offsets)) {}

absl::StatusOr<std::shared_ptr<const BatchSchema>> BatchSchema::Create(
    std::vector<FieldSpec> fields) {
  if (fields.empty() || fields.size() > kMaxFields) {
    return absl::InvalidArgumentError(absl::StrCat(
        "loader.fields has ", fields.size(), " fields; list from 1 to ",
        kMaxFields, ", each with a name, a dtype and max_elements"));
  }
  std::vector<size_t> offsets = {0};
  for (size_t i = 0; i < fields.size(); ++i) {
    const FieldSpec& field = fields[i];
    if (field.name.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat("field ", i + 1, " of loader.fields needs a name"));
    }
    for (size_t earlier = 0; earlier < i; ++earlier) {
      if (fields[earlier].name == field.name) {
        return FieldError(field, "is listed twice in loader.fields");
      }
    }
    if (static_cast<int>(field.dtype) >= kDTypeCount) {
      return FieldError(field, "has an unknown dtype");
    }
    if (field.max_elements == 0) {
      return FieldError(field,
                        "holds no elements; set loader.fields.max_elements");
    }
    std::optional<size_t> end =
        CheckedMul(field.max_elements, SizeOf(field.dtype));
    if (end) end = CheckedAdd(offsets.back(), RoundUp(*end, kAlignment));
    if (!end) {
      return FieldError(
          field, absl::StrCat("has ", field.max_elements,
                              " elements, which makes a slot larger than ",
                              FormatBytes(kMaxBytes),
                              "; lower loader.fields.max_elements"));
    }
    offsets.push_back(*end);
  }
  return std::shared_ptr<const BatchSchema>(
      new BatchSchema(std::move(fields), std::move(offsets)));
}

std::optional<size_t> BatchSchema::Find(absl::string_view name) const {
  for (size_t i = 0; i < fields_.size(); ++i) {
    if (fields_[i].name == name) return i;
  }
  return std::nullopt;
}

absl::StatusOr<size_t> BatchSchema::IndexOf(absl::string_view name) const {
  if (const std::optional<size_t> index = Find(name)) return *index;
  return absl::NotFoundError(absl::StrCat(
      "there is no field ", internal::Quote(name), "; loader.fields has ",
      absl::StrJoin(fields_, ", ", [](std::string* out, const FieldSpec& spec) {
        absl::StrAppend(out, internal::Quote(spec.name));
      })));
}

}  // namespace ferry
