#ifndef FERRY_MEMORY_DEVICE_STRIDED_COPY_H_
#define FERRY_MEMORY_DEVICE_STRIDED_COPY_H_

#include <cstddef>

#include "absl/status/statusor.h"
#include "ferry/memory/device/operations.h"

namespace ferry::internal {

// The same copy in its cheapest form: no dimension of extent 1, neighbours
// merged, and elements as wide as alignment allows. Fails if `copy` breaks the
// rules of StridedCopy or a size exceeds kMaxBytes.
absl::StatusOr<StridedCopy> Simplify(const StridedCopy& copy);

// These take a result of Simplify.
size_t ElementCount(const StridedCopy& copy);
void CopyOnHost(const StridedCopy& copy);

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_DEVICE_STRIDED_COPY_H_
