#ifndef FERRY_LOADER_BATCH_SCHEMA_H_
#define FERRY_LOADER_BATCH_SCHEMA_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/dtype.h"  // IWYU pragma: export

namespace ferry {

// One field of a batch. Each batch gives it any shape of up to `max_elements`.
struct FieldSpec {
  std::string name;
  DType dtype = DType::kInt32;
  size_t max_elements = 0;
};

// The fields that batches may have, and where each lies in a slot. Immutable.
class BatchSchema : public std::enable_shared_from_this<BatchSchema> {
 public:
  static constexpr size_t kMaxFields = 1024;
  // Every field starts on a multiple of this, on the host and on the device.
  static constexpr size_t kAlignment = 256;

  static absl::StatusOr<std::shared_ptr<const BatchSchema>> Create(
      std::vector<FieldSpec> fields);

  absl::Span<const FieldSpec> fields() const { return fields_; }
  size_t size() const { return fields_.size(); }

  // The position of a field. IndexOf's error lists the names that exist.
  std::optional<size_t> Find(absl::string_view name) const;
  absl::StatusOr<size_t> IndexOf(absl::string_view name) const;

  size_t offset(size_t field) const { return offsets_[field]; }
  size_t slot_bytes() const { return offsets_.back(); }

 private:
  BatchSchema(std::vector<FieldSpec> fields, std::vector<size_t> offsets);

  std::vector<FieldSpec> fields_;
  std::vector<size_t> offsets_;  // One more than there are fields.
};

}  // namespace ferry

#endif  // FERRY_LOADER_BATCH_SCHEMA_H_
