// The program's own kernels, which know nothing of Ferry.

#ifndef FERRY_EXAMPLES_PLAIN_CUDA_KERNELS_H_
#define FERRY_EXAMPLES_PLAIN_CUDA_KERNELS_H_

#include <cuda_runtime_api.h>

// y = sin(x).
cudaError_t Sine(float* y, const float* x, int size, cudaStream_t stream);

// gradient *= cos(x), or gradient = cos(x) if `first`.
cudaError_t SineBackward(float* gradient, const float* x, bool first, int size,
                         cudaStream_t stream);

#endif  // FERRY_EXAMPLES_PLAIN_CUDA_KERNELS_H_
