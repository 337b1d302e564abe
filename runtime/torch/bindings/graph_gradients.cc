// The operator by which a compiled backward adds a gradient to its weight's.
//
// Note [Accumulating inside a graph]
// A graph returns all of its gradients at once, and autograd then adds each to
// its weight's `.grad`. For a whole model that is a second copy of them all. So
// where nobody could tell the difference, ferry::accumulate does that addition
// as soon as the gradient exists, and the graph returns `.grad` itself in its
// place. A hook on the weight's AccumulateGrad then drops that. Otherwise the
// operator returns the gradient as it is.

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "ferry/runtime/torch/torch_runtime.h"

namespace ferry::pytorch {
namespace {

namespace autograd = torch::autograd;

// Inductor's kernels count on this for the results of operators.
constexpr uintptr_t kGradientAlignment = 16;

class DropAccumulated final : public autograd::FunctionPreHook {
 public:
  // The node's one hook, which is added if it has none. Null if it has another.
  static DropAccumulated* Of(autograd::Node& node) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    if (node.pre_hooks().empty()) {
      node.add_pre_hook(std::make_unique<DropAccumulated>());
    }
    if (node.pre_hooks().size() > 1) return nullptr;
    return dynamic_cast<DropAccumulated*>(node.pre_hooks().front().get());
  }

  // In the backward pass that is running, `data` has been accumulated already.
  void Expect(const void* data) {
    const std::lock_guard lock(mutex_);
    expected_[autograd::get_current_graph_task_id()] = data;
  }

  autograd::variable_list operator()(
      const autograd::variable_list& gradients) override {
    const std::lock_guard lock(mutex_);
    const auto expected =
        expected_.extract(autograd::get_current_graph_task_id());
    if (expected.empty()) return gradients;
    TORCH_CHECK(gradients.front().defined() &&
                    gradients.front().const_data_ptr() == expected.mapped(),
                "Ferry has accumulated a weight's gradient inside a compiled "
                "graph, and something else has then changed or added to it, so "
                "this weight's .grad is incomplete. Compile block by block");
    return {at::Tensor()};
  }

  void compiled_args(
      torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {}

 private:
  std::mutex mutex_;
  std::unordered_map<int, const void*> expected_;
};

// The node that takes this gradient from `graph`, if there is exactly one.
autograd::AccumulateGrad* FindAccumulator(const autograd::Node& graph,
                                          const at::Tensor& gradient,
                                          const at::Tensor& weight) {
  autograd::AccumulateGrad* found = nullptr;
  for (const autograd::Edge& edge : graph.next_edges()) {
    auto* node = dynamic_cast<autograd::AccumulateGrad*>(edge.function.get());
    if (node == nullptr || !IsPlain(node->variable) ||
        node->variable.const_data_ptr() != weight.const_data_ptr() ||
        node->variable.sizes() != gradient.sizes()) {
      continue;
    }
    if (found != nullptr) return nullptr;
    found = node;
  }
  return found;
}

// With a second gradient, the sum would be rounded in another order.
bool HasOtherSource(const autograd::Node& accumulator,
                    const autograd::Node& graph) {
  struct Targets {
    int task = -1;
    std::unordered_map<const autograd::Node*, int> edges;
  };
  thread_local Targets targets;
  const auto& nodes = *autograd::get_current_graph_task_nodes_in_graph();
  const int task = autograd::get_current_graph_task_id();
  if (std::exchange(targets.task, task) != task) {
    targets.edges.clear();
    for (const autograd::Node* node : nodes) {
      for (const autograd::Edge& edge : node->next_edges()) {
        ++targets.edges[edge.function.get()];
      }
    }
  }
  // The first node is not among those that the graph lists.
  const bool is_listed = nodes.contains(const_cast<autograd::Node*>(&graph));
  return targets.edges[&accumulator] != (is_listed ? 1 : 0);
}

bool IsLike(const at::Tensor& sum, const at::Tensor& gradient) {
  return IsPlain(sum) && !sum.requires_grad() &&
         sum.scalar_type() == gradient.scalar_type() &&
         sum.device() == gradient.device() &&
         sum.strides() == gradient.strides() &&
         reinterpret_cast<uintptr_t>(sum.const_data_ptr()) %
                 kGradientAlignment ==
             0;
}

bool RunsOnCurrentStream(const autograd::Node& node, c10::Device device) {
  return device.is_cpu() ||
         node.input_metadata(0).stream() ==
             c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

at::Tensor AccumulateInGraph(const at::Tensor& gradient,
                             const at::Tensor& weight,
                             c10::IntArrayRef /*strides*/) {
  const auto graph = autograd::get_current_node();
  const auto* chosen = autograd::get_current_graph_task_exec_info();
  // torch.autograd.grad, or backward with `inputs`, chooses among the nodes.
  if (graph == nullptr || chosen == nullptr || !chosen->empty() ||
      c10::GradMode::is_enabled() || !IsPlain(weight) ||
      !graph->post_hooks().empty()) {
    return gradient;
  }
  autograd::AccumulateGrad* node = FindAccumulator(*graph, gradient, weight);
  if (node == nullptr || !IsLike(node->variable.grad(), gradient) ||
      !node->tensor_pre_hooks().empty() ||
      node->tensor_post_acc_grad_hooks() != nullptr ||
      !RunsOnCurrentStream(*node, gradient.device()) ||
      HasOtherSource(*node, *graph)) {
    return gradient;
  }
  DropAccumulated* hook = DropAccumulated::Of(*node);
  if (hook == nullptr) return gradient;
  const at::Tensor& sum = node->variable.grad();
  sum.add_(gradient);
  hook->Expect(sum.const_data_ptr());
  return sum.detach();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ferry, library) {
  // `weight` starts where the weight does. `strides` are the gradient's.
  library.def(
      "accumulate(Tensor gradient, Tensor weight, int[] strides) -> Tensor");
}

TORCH_LIBRARY_IMPL(ferry, CompositeExplicitAutograd, library) {
  library.impl("accumulate", AccumulateInGraph);
}

}  // namespace ferry::pytorch
