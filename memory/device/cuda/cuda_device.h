#ifndef FERRY_MEMORY_DEVICE_CUDA_CUDA_DEVICE_H_
#define FERRY_MEMORY_DEVICE_CUDA_CUDA_DEVICE_H_

#include <memory>

#include "absl/status/statusor.h"
#include "ferry/memory/device/device.h"

namespace ferry {

// The number of visible GPUs, which is at least 1. kNotFound if there is no GPU
// or no driver. Creates no context.
absl::StatusOr<int> CudaDeviceCount();

// Opens a GPU through its primary context, which it shares with the trainer,
// and touches no other GPU. Each Device has a memory pool of its own. Blocks
// while CUDA starts. kNotFound if there is no such GPU.
//
// BorrowStream takes any cudaStream_t of this GPU but cudaStreamPerThread.
// SynchronizeAll is refused while a stream that this Device made or borrowed is
// captured; it cannot see a capture on any other stream, and would break it.
// Streams take addresses on trust: it is the transfer engine that refuses
// pageable memory.
absl::StatusOr<std::shared_ptr<Device>> CreateCudaDevice(int ordinal);

}  // namespace ferry

#endif  // FERRY_MEMORY_DEVICE_CUDA_CUDA_DEVICE_H_
