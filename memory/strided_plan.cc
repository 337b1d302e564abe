#include "ferry/memory/strided_plan.h"

#include <algorithm>
#include <cstddef>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/device/strided_copy.h"

namespace ferry::internal {
namespace {

struct Axis {
  size_t extent;
  size_t dst_stride;
  size_t src_stride;
};

}  // namespace

absl::StatusOr<StridedCopy> PlanStridedCopy(const Tensor& dst,
                                            const Tensor& src) {
  const size_t element = SizeOf(dst.dtype());
  absl::InlinedVector<Axis, 8> axes;
  for (size_t i = 0; i < dst.shape().size(); ++i) {
    if (dst.shape()[i] == 1) continue;
    axes.push_back({static_cast<size_t>(dst.shape()[i]),
                    dst.strides()[i] * element, src.strides()[i] * element});
  }
  std::ranges::sort(axes, {}, &Axis::dst_stride);

  // Innermost first, starting with the bytes of one element.
  absl::InlinedVector<Axis, 8> merged = {{element, 1, 1}};
  size_t reach = element;
  for (const Axis& axis : axes) {
    if (axis.dst_stride < reach) {
      return absl::InvalidArgumentError(absl::StrCat(
          "cannot copy into ", dst.layout().ToString(),
          ", whose elements may overlap; copy into a contiguous tensor"));
    }
    reach += (axis.extent - 1) * axis.dst_stride;
    Axis& inner = merged.back();
    if (axis.dst_stride == inner.extent * inner.dst_stride &&
        axis.src_stride == inner.extent * inner.src_stride) {
      inner.extent *= axis.extent;
    } else {
      merged.push_back(axis);
    }
  }
  if (merged.size() > StridedCopy::kMaxRank) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a copy of ", src.layout().ToString(), " needs ", merged.size(),
        " dimensions; the limit is ", StridedCopy::kMaxRank));
  }

  StridedCopy copy{.dst = dst.data(), .src = src.data()};
  for (auto axis = merged.rbegin(); axis != merged.rend();
       ++axis, ++copy.rank) {
    copy.shape[copy.rank] = axis->extent;
    copy.dst_strides[copy.rank] = axis->dst_stride;
    copy.src_strides[copy.rank] = axis->src_stride;
  }
  return Simplify(copy);
}

bool IsFlat(const StridedCopy& copy) {
  return copy.rank == 1 && copy.dst_strides[0] == copy.element_size &&
         copy.src_strides[0] == copy.element_size;
}

}  // namespace ferry::internal
