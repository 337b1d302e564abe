#include "ferry/runtime/torch/streaming/backward_hooks.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ferry/runtime/torch/streaming/python.h"
#include "ferry/runtime/torch/streaming/torch_streamer.h"

namespace ferry::pytorch {
namespace {

using torch::autograd::Node;
using torch::autograd::variable_list;

class Hook final : public torch::autograd::FunctionPreHook {
 public:
  // Does nothing to a node that has one, as those of an inner block do.
  static void Add(Node& node, const std::shared_ptr<TorchStreamer>& streamer,
                  std::optional<size_t> block) {
    const auto is_ours = [&](const auto& other) {
      const auto* hook = dynamic_cast<const Hook*>(other.get());
      return hook != nullptr && hook->streamer_ == streamer;
    };
    if (std::ranges::any_of(node.pre_hooks(), is_ours)) return;
    node.add_pre_hook(std::make_unique<Hook>(streamer, block));
  }

  Hook(std::shared_ptr<TorchStreamer> streamer, std::optional<size_t> block)
      : streamer_(std::move(streamer)),
        block_(block),
        maker_(streamer_->forward_thread()) {}

  variable_list operator()(const variable_list& gradients) override {
    WithPythonErrors([this] { streamer_->BeforeNode(block_, maker_); });
    return gradients;
  }

 private:
  std::shared_ptr<TorchStreamer> streamer_;
  std::optional<size_t> block_;
  std::thread::id maker_;
};

}  // namespace

bool InGraphTask() {
  return torch::autograd::get_current_graph_task_id() != -1;
}

const void* CurrentNode() { return torch::autograd::get_current_node().get(); }

bool RunsNodeOn(c10::Device device) {
  const auto node = torch::autograd::get_current_node();
  return node != nullptr && node->device() == device;
}

void AfterBackward(std::function<void()> callback) {
  torch::autograd::Engine::get_default_engine().queue_callback(
      [callback = std::move(callback)] { WithPythonErrors(callback); });
}

void HookBlock(const std::shared_ptr<TorchStreamer>& streamer, size_t block,
               uint64_t first_node,
               const std::vector<at::TensorBase>& outputs) {
  if (at::sequence_number::peek() == first_node) return;
  std::vector<Node*> pending;
  pending.reserve(outputs.size());
  for (const at::TensorBase& output : outputs) {
    pending.push_back(output.grad_fn().get());
  }
  const uint64_t end = at::sequence_number::peek();
  const c10::Device device = streamer->runtime().device();
  std::unordered_set<Node*> seen;
  while (!pending.empty()) {
    Node* node = pending.back();
    pending.pop_back();
    if (node == nullptr || node->sequence_nr() < first_node ||
        node->sequence_nr() >= end || !seen.insert(node).second) {
      continue;
    }
    // Another device's nodes run on another thread, beside this device's.
    if (node->device() == device) Hook::Add(*node, streamer, block);
    for (const auto& edge : node->next_edges()) {
      pending.push_back(edge.function.get());
    }
  }
  for (const size_t index : streamer->weights_of(block)) {
    HookAccumulator(streamer, streamer->weight(index).tensor());
  }
}

void HookAccumulator(const std::shared_ptr<TorchStreamer>& streamer,
                     const at::TensorBase& weight) {
  if (!weight.requires_grad()) return;
  const auto node =
      torch::autograd::impl::try_get_grad_accumulator(at::Tensor(weight));
  if (node != nullptr) Hook::Add(*node, streamer, std::nullopt);
}

}  // namespace ferry::pytorch
