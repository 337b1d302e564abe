// Runs PyTorch's CPU kernels as kernels of the device.

#ifndef FERRY_TESTS_RUNTIME_TORCH_SIM_KERNELS_H_
#define FERRY_TESTS_RUNTIME_TORCH_SIM_KERNELS_H_

#include <ATen/core/TensorBase.h>

#include <string_view>
#include <vector>

#include "ferry/memory/device/operations.h"

namespace ferry::torch_sim {

// The bytes from a tensor's first element to its last.
Access AccessTo(const at::TensorBase& tensor, bool write);

// Checks a kernel on the current stream, which the caller then runs at once.
void BeginKernel(std::string_view name, const std::vector<Access>& accesses);

// Moves a storage's bytes to a new block of `size`, on the current stream.
void Reallocate(const c10::Storage& storage, size_t size);

// `to.copy_(from)`, as one kernel.
void CopyWithinDevice(const at::Tensor& to, const at::Tensor& from);

// Gives the device each operator that the CPU has and it still lacks, and has
// the CPU's operators declare the pinned memory that they touch.
void RegisterKernels();

}  // namespace ferry::torch_sim

#endif  // FERRY_TESTS_RUNTIME_TORCH_SIM_KERNELS_H_
