#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "ferry/autograd_hooks/recompute/checksum_kernel.h"
#include "ferry/autograd_hooks/recompute/checksum_word.h"

namespace ferry::internal {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kThreads = kWarp * kWarp;
constexpr unsigned kLoadsInFlight = 4;

__device__ uint64_t WarpSum(uint64_t value) {
  for (unsigned distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

// Each block writes a part of its own, so nothing has to be cleared first.
__global__ void __launch_bounds__(kThreads)
    ChecksumKernel(const unsigned char* data, size_t size, uint64_t* parts) {
  const size_t stride = size_t{gridDim.x} * kThreads;
  size_t index = size_t{blockIdx.x} * kThreads + threadIdx.x;
  uint64_t sum = 0;
  if (reinterpret_cast<uintptr_t>(data) % 8 == 0) {
    const auto* words = reinterpret_cast<const uint64_t*>(data);
    const size_t count = size / 8;
    for (; index + (kLoadsInFlight - 1) * stride < count;
         index += kLoadsInFlight * stride) {
      uint64_t loaded[kLoadsInFlight];
#pragma unroll
      for (unsigned i = 0; i < kLoadsInFlight; ++i) {
        loaded[i] = words[index + i * stride];
      }
#pragma unroll
      for (unsigned i = 0; i < kLoadsInFlight; ++i) {
        sum += ChecksumTerm(loaded[i], index + i * stride);
      }
    }
    for (; index < count; index += stride) {
      sum += ChecksumTerm(words[index], index);
    }
  }
  for (; 8 * index < size; index += stride) {
    sum += ChecksumTerm(UnalignedWord(data, size, index), index);
  }

  __shared__ uint64_t warps[kWarp];
  sum = WarpSum(sum);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  sum = WarpSum(warps[threadIdx.x]);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

}  // namespace

cudaError_t LaunchChecksum(const void* data, size_t size, uint64_t* parts,
                           size_t count, cudaStream_t stream) {
  void* arguments[] = {&data, &size, &parts};
  return cudaLaunchKernel(reinterpret_cast<const void*>(ChecksumKernel),
                          static_cast<unsigned>(count), kThreads, arguments, 0,
                          stream);
}

}  // namespace ferry::internal
