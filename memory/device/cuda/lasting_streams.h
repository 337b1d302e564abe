#ifndef FERRY_MEMORY_DEVICE_CUDA_LASTING_STREAMS_H_
#define FERRY_MEMORY_DEVICE_CUDA_LASTING_STREAMS_H_

#include "ferry/memory/device/device.h"

namespace ferry::internal {

// Keeps the cudaStream_t of a `cuda` stream valid for good. A framework's
// caching allocator remembers each stream that it has served, and may
// synchronise it long afterwards. The handle goes to a later stream instead of
// being destroyed.
void MakeLasting(Stream& stream);

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_DEVICE_CUDA_LASTING_STREAMS_H_
