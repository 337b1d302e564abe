#ifndef FERRY_TOOLS_TRAINER_KERNELS_CUDA_H_
#define FERRY_TOOLS_TRAINER_KERNELS_CUDA_H_

#include <cstddef>

#include "ferry/tools/trainer/kernels/kernels.h"

struct cublasContext;  // NOLINT(readability-identifier-naming): cuBLAS's name.

namespace ferry::trainer::kernels {

// Queues kernels on one CUDA stream, with Real as bfloat16. Calls return null,
// or the text of an error.
class CudaLauncher {
 public:
  // What cuBLAS asks for on Hopper. With a workspace of its own it allocates
  // nothing, and picks the same algorithms inside and outside a graph.
  static constexpr size_t kWorkspaceSize = size_t{32} << 20;

  CudaLauncher() = default;
  CudaLauncher(const CudaLauncher&) = delete;
  CudaLauncher& operator=(const CudaLauncher&) = delete;
  ~CudaLauncher();

  // Makes GPU `ordinal` the calling thread's, and starts cuBLAS on it.
  const char* Start(int ordinal, void* stream, void* workspace);

  const char* Launch(const Kernel& kernel);

 private:
  void* stream_ = nullptr;
  cublasContext* cublas_ = nullptr;
};

}  // namespace ferry::trainer::kernels

#endif  // FERRY_TOOLS_TRAINER_KERNELS_CUDA_H_
