// Device and pinned memory, which follow the rules of PyTorch's CUDA
// allocators.

#ifndef FERRY_TESTS_RUNTIME_TORCH_SIM_ALLOCATORS_H_
#define FERRY_TESTS_RUNTIME_TORCH_SIM_ALLOCATORS_H_

#include <c10/core/CachingDeviceAllocator.h>

namespace ferry::torch_sim {

// A block belongs to the stream that was current when it was allocated, and is
// freed after that stream's work and that of the streams recorded for it.
c10::DeviceAllocator& TorchAllocator();

// Registers both allocators with PyTorch.
void RegisterAllocators();

bool IsPinned(const void* data);

}  // namespace ferry::torch_sim

#endif  // FERRY_TESTS_RUNTIME_TORCH_SIM_ALLOCATORS_H_
