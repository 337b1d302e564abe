#ifndef FERRY_MEMORY_DEVICE_CUDA_COPY_KERNELS_H_
#define FERRY_MEMORY_DEVICE_CUDA_COPY_KERNELS_H_

#include <cuda_runtime_api.h>

#include <cstddef>

#include "ferry/memory/device/operations.h"

namespace ferry::internal {

// Loads the kernels onto the current GPU. A kernel that is loaded at its first
// launch can stop the whole device there.
cudaError_t LoadCopyKernels();

// One launch for each 128 copies.
cudaError_t LaunchCopies(const RawCopy* copies, size_t count,
                         cudaStream_t stream);

// `copy` comes from Simplify, and has `elements` > 0 elements.
cudaError_t LaunchStridedCopy(const StridedCopy& copy, size_t elements,
                              cudaStream_t stream);

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_DEVICE_CUDA_COPY_KERNELS_H_
