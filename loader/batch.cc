#include "ferry/loader/batch.h"

#include <cstddef>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"

namespace ferry {

absl::StatusOr<Tensor> Batch::Get(absl::string_view field) const {
  if (schema_ == nullptr) {
    return absl::NotFoundError(
        absl::StrCat("there is no field ", internal::Quote(field),
                     ": the batch is empty or released"));
  }
  FERRY_ASSIGN_OR_RETURN(const size_t index, schema_->IndexOf(field));
  return tensors_[index];
}

absl::Status Batch::UseOn(Stream& reader) const {
  FERRY_RETURN_IF_ERROR(reader.RefuseCapture("Batch::UseOn"));
  FERRY_RETURN_IF_ERROR(reader.WaitFor(ready_));
  for (const Tensor& tensor : tensors_) {
    if (tensor.numel() > 0) tensor.storage().RecordStream(reader);
  }
  return absl::OkStatus();
}

}  // namespace ferry
