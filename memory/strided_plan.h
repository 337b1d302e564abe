#ifndef FERRY_MEMORY_STRIDED_PLAN_H_
#define FERRY_MEMORY_STRIDED_PLAN_H_

#include "absl/status/statusor.h"
#include "ferry/memory/device/operations.h"
#include "ferry/memory/tensor.h"

namespace ferry::internal {

// Describes the copy of `src` to `dst`, which have one dtype and shape and are
// not empty, in the fewest dimensions and the widest elements that their
// layouts and addresses allow. Fails if `dst` has overlapping elements.
absl::StatusOr<StridedCopy> PlanStridedCopy(const Tensor& dst,
                                            const Tensor& src);

// Whether `copy` moves one unbroken range to another.
bool IsFlat(const StridedCopy& copy);

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_STRIDED_PLAN_H_
