#ifndef FERRY_LOADER_BATCH_H_
#define FERRY_LOADER_BATCH_H_

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/loader/batch_schema.h"  // IWYU pragma: export
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"

namespace ferry {

// A fixed address for one field, such as the input of a CUDA graph: contiguous
// device memory of the field's dtype. The field is written to its start, and
// any elements past the field's end are left alone.
struct Destination {
  absl::string_view field;
  Tensor tensor;
};

// One tensor for each field of a schema, in the schema's order. A field that
// was not filled has no elements. Immutable. The tensors may outlive the batch
// and whatever made it.
class Batch {
 public:
  using Tensors = std::vector<Tensor>;

  // No fields.
  Batch() = default;
  Batch(std::shared_ptr<const BatchSchema> schema, Tensors tensors, Fence ready)
      : schema_(std::move(schema)),
        tensors_(std::move(tensors)),
        ready_(std::move(ready)) {}

  size_t size() const { return tensors_.size(); }
  const Tensor& operator[](size_t field) const { return tensors_[field]; }
  absl::Span<const Tensor> tensors() const { return tensors_; }
  absl::string_view name(size_t field) const {
    return schema_->fields()[field].name;
  }
  absl::StatusOr<Tensor> Get(absl::string_view field) const;

  // Done once the batch is complete. The stream that it was submitted for is
  // already ordered after this.
  const Fence& ready() const { return ready_; }

  // Lets a further stream read the batch: `reader` waits for it, and its memory
  // is not reused under `reader`. Does not block. Fails under graph capture.
  absl::Status UseOn(Stream& reader) const;

 private:
  std::shared_ptr<const BatchSchema> schema_;
  Tensors tensors_;
  Fence ready_;
};

}  // namespace ferry

#endif  // FERRY_LOADER_BATCH_H_
