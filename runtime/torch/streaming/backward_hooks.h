// What weight streaming needs of autograd.
//
// Note [Following backward]
// Autograd numbers its nodes as forward makes them, and runs a device's nodes
// from the highest number down, so a block's nodes run together. Each of them
// gets a hook that holds the block for the stream on which the node runs.

#ifndef FERRY_RUNTIME_TORCH_STREAMING_BACKWARD_HOOKS_H_
#define FERRY_RUNTIME_TORCH_STREAMING_BACKWARD_HOOKS_H_

#include <ATen/core/TensorBase.h>
#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace ferry::pytorch {

class TorchStreamer;

// Whether this thread works for a backward pass.
bool InGraphTask();

// The node that this thread is running, or null.
const void* CurrentNode();
bool RunsNodeOn(c10::Device device);

// Calls `callback` when this thread's backward pass ends. If that fails, the
// callback is destroyed without a call.
void AfterBackward(std::function<void()> callback);

// Hooks the nodes that lead to `outputs`, from number `first_node` on.
void HookBlock(const std::shared_ptr<TorchStreamer>& streamer, size_t block,
               uint64_t first_node, const std::vector<at::TensorBase>& outputs);

// Makes `weight` show the device whenever its gradient is accumulated.
void HookAccumulator(const std::shared_ptr<TorchStreamer>& streamer,
                     const at::TensorBase& weight);

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_STREAMING_BACKWARD_HOOKS_H_
