#include "ferry/runtime/c_api/handles.h"

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/tensor.h"

namespace ferry::c_api {

static_assert(FERRY_COMPLEX128 + 1 == kDTypeCount);

absl::Status ToStatus(FerryError* error) {
  if (error == nullptr) return absl::OkStatus();
  const std::unique_ptr<FerryError> owner(error);
  return {error->code, error->message};
}

absl::StatusOr<DType> ToDType(FerryDType dtype) {
  if (static_cast<unsigned>(dtype) >= kDTypeCount) {
    return absl::InvalidArgumentError(
        absl::StrCat(static_cast<int>(dtype), " is not a FerryDType"));
  }
  return static_cast<DType>(dtype);
}

absl::StatusOr<MemorySpace> ToMemorySpace(FerrySpace space) {
  static_assert(FERRY_PINNED == static_cast<int>(MemorySpace::kPinned) &&
                FERRY_PAGEABLE == static_cast<int>(MemorySpace::kPageable));
  if (static_cast<unsigned>(space) > FERRY_PAGEABLE) {
    return absl::InvalidArgumentError(
        absl::StrCat(static_cast<int>(space), " is not a FerrySpace"));
  }
  return static_cast<MemorySpace>(space);
}

absl::StatusOr<Layout> ToLayout(const FerryLayout& layout) {
  FERRY_ASSIGN_OR_RETURN(const DType dtype, ToDType(layout.dtype));
  if (layout.strides == nullptr) {
    return Layout::Contiguous(dtype, {layout.shape, layout.rank});
  }
  return Layout::Strided(dtype, {layout.shape, layout.rank},
                         {layout.strides, layout.rank});
}

}  // namespace ferry::c_api
