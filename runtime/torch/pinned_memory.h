// Pinned memory between Ferry's pool and PyTorch's host allocator.
//
// Note [Copies of pinned tensors]
// For each non_blocking copy, PyTorch notes the stream in the host allocator's
// block that the tensor's storage names as its context, and it notes nothing
// for other memory. So Ferry gives each storage that it lends a one-byte block
// of that allocator as its context. The streams in that block tell Ferry when
// it may reuse the memory, and those in the block of a tensor that PyTorch
// pinned tell it when it may read.

#ifndef FERRY_RUNTIME_TORCH_PINNED_MEMORY_H_
#define FERRY_RUNTIME_TORCH_PINNED_MEMORY_H_

#include <c10/core/Allocator.h>
#include <c10/core/DeviceType.h>
#include <c10/core/Stream.h>

#include <functional>
#include <optional>
#include <vector>

#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/torch/handle.h"

namespace ferry::pytorch {

// Keeps a tensor's memory from being reused while a stream may still use it.
using KeepForStreamFn = std::function<void(const FerryTensor*, c10::Stream)>;

// Lends `data`, which lies in the pinned `tensor`. When PyTorch drops the
// result, `keep` is called for each stream that has copied it.
c10::DataPtr LendPinned(void* data, TensorHandle tensor, c10::DeviceType type,
                        KeepForStreamFn keep);

// The tensor that LendPinned was given, or null for other memory.
const FerryTensor* PinnedLender(const c10::DataPtr& data);

bool IsPinnedMemory(const c10::DataPtr& data, c10::DeviceType type);

// The streams that have been given a copy to or from pinned `data`. Nothing if
// neither PyTorch nor Ferry pinned it.
std::optional<std::vector<c10::Stream>> RecordedStreams(
    const c10::DataPtr& data, c10::DeviceType type);

// Adds `stream` to them.
void AddRecordedStream(const c10::DataPtr& data, c10::Stream stream);

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_PINNED_MEMORY_H_
