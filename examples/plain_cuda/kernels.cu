#include "ferry/examples/plain_cuda/kernels.h"

namespace {

constexpr int kThreads = 256;

int Blocks(int size) { return (size + kThreads - 1) / kThreads; }

__global__ void Forward(float* y, const float* x, int size) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < size) y[i] = sinf(x[i]);
}

__global__ void Backward(float* gradient, const float* x, bool first,
                         int size) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < size) gradient[i] = (first ? 1 : gradient[i]) * cosf(x[i]);
}

}  // namespace

cudaError_t Sine(float* y, const float* x, int size, cudaStream_t stream) {
  Forward<<<Blocks(size), kThreads, 0, stream>>>(y, x, size);
  return cudaGetLastError();
}

cudaError_t SineBackward(float* gradient, const float* x, bool first, int size,
                         cudaStream_t stream) {
  Backward<<<Blocks(size), kThreads, 0, stream>>>(gradient, x, first, size);
  return cudaGetLastError();
}
