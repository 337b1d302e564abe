#ifndef FERRY_AUTOGRAD_HOOKS_RECOMPUTE_CHECKSUM_KERNEL_H_
#define FERRY_AUTOGRAD_HOOKS_RECOMPUTE_CHECKSUM_KERNEL_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace ferry::internal {

// Writes `count` words to pinned memory, whose sum is the checksum of `data`.
// The stream's device must be the current one.
cudaError_t LaunchChecksum(const void* data, size_t size, uint64_t* parts,
                           size_t count, cudaStream_t stream);

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_RECOMPUTE_CHECKSUM_KERNEL_H_
