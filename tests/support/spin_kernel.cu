#include <cuda_runtime.h>

#include <cstdint>

#include "ferry/tests/support/spin_kernel.h"

namespace ferry::testing {
namespace {

__device__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void SpinKernel(int microseconds) {
  const uint64_t end = Nanoseconds() + uint64_t{1000} * microseconds;
  while (Nanoseconds() < end) {
  }
}

}  // namespace

cudaError_t LoadSpinKernel() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, SpinKernel);
}

cudaError_t LaunchSpinKernel(int microseconds, cudaStream_t stream) {
  void* arguments[] = {&microseconds};
  return cudaLaunchKernel(SpinKernel, 1, 1, arguments, 0, stream);
}

}  // namespace ferry::testing
