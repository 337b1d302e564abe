#include "ferry/memory/tensor.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry {
namespace {

absl::Status BadShape(absl::Span<const int64_t> shape, absl::string_view why) {
  return absl::InvalidArgumentError(absl::StrCat(
      "a tensor of shape [", absl::StrJoin(shape, ", "), "] ", why));
}

absl::Status CheckRank(size_t rank) {
  if (rank <= Layout::kMaxRank) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "a tensor has ", rank, " dimensions; the limit is ", Layout::kMaxRank));
}

}  // namespace

absl::StatusOr<Layout> Layout::Contiguous(DType dtype,
                                          absl::Span<const int64_t> shape) {
  FERRY_RETURN_IF_ERROR(CheckRank(shape.size()));
  Dims strides(shape.size());
  size_t stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = static_cast<int64_t>(stride);
    // Strided refuses the shapes for which this saturates.
    stride =
        CheckedMul(stride, std::max<int64_t>(shape[i], 1)).value_or(kMaxBytes);
  }
  return Strided(dtype, shape, strides);
}

absl::StatusOr<Layout> Layout::Strided(DType dtype,
                                       absl::Span<const int64_t> shape,
                                       absl::Span<const int64_t> strides) {
  if (static_cast<int>(dtype) >= kDTypeCount) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no dtype number ", static_cast<int>(dtype)));
  }
  FERRY_RETURN_IF_ERROR(CheckRank(shape.size()));
  if (shape.size() != strides.size()) {
    return BadShape(shape, absl::StrCat("has ", strides.size(), " strides"));
  }
  const auto negative = [](int64_t n) { return n < 0; };
  if (std::ranges::any_of(shape, negative) ||
      std::ranges::any_of(strides, negative)) {
    return BadShape(shape, "has a negative extent or stride");
  }

  Layout layout;
  layout.dtype_ = dtype;
  layout.shape_.assign(shape.begin(), shape.end());
  layout.strides_.assign(strides.begin(), strides.end());
  if (std::ranges::find(shape, 0) != shape.end()) return layout;

  size_t numel = 1;
  size_t span = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] == 1) continue;
    layout.contiguous_ &= std::cmp_equal(strides[i], numel);
    const std::optional<size_t> count = CheckedMul(numel, shape[i]);
    const std::optional<size_t> reach = CheckedMul(shape[i] - 1, strides[i]);
    if (!count || !reach) return BadShape(shape, "exceeds 1 PiB");
    numel = *count;
    span += *reach;
  }
  if (!CheckedMul(std::max(numel, span), SizeOf(dtype))) {
    return BadShape(shape, "exceeds 1 PiB");
  }
  layout.numel_ = numel;
  layout.span_bytes_ = span * SizeOf(dtype);
  return layout;
}

std::string Layout::ToString() const {
  std::string text =
      absl::StrCat(DTypeName(dtype_), "[", absl::StrJoin(shape_, ", "), "]");
  if (!contiguous_) {
    absl::StrAppend(&text, " with strides [", absl::StrJoin(strides_, ", "),
                    "]");
  }
  return text;
}

absl::StatusOr<Tensor> Tensor::View(Storage storage, Layout layout,
                                    size_t offset) {
  if (offset > storage.size() ||
      layout.span_bytes() > storage.size() - offset) {
    return absl::OutOfRangeError(absl::StrCat(
        layout.ToString(), " at byte ", offset, " spans ", layout.span_bytes(),
        " bytes, but its storage has ", storage.size(), " in all"));
  }
  return Tensor(std::move(storage), std::move(layout), offset);
}

absl::StatusOr<Tensor> Tensor::View(Storage storage, DType dtype,
                                    absl::Span<const int64_t> shape,
                                    size_t offset) {
  FERRY_ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(dtype, shape));
  return View(std::move(storage), std::move(layout), offset);
}

Tensor Tensor::Bytes(Storage storage) {
  Tensor tensor;
  Layout& layout = tensor.layout_;
  layout.numel_ = layout.span_bytes_ = std::min(storage.size(), kMaxBytes);
  layout.shape_[0] = static_cast<int64_t>(layout.numel_);
  tensor.storage_ = std::move(storage);
  return tensor;
}

}  // namespace ferry
