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
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/library.h>

#include <algorithm>
#include <cstddef>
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

// The node that takes the gradient of `graph`'s input number `index`, if that
// is the weight itself.
autograd::AccumulateGrad* FindAccumulator(const autograd::Node& graph,
                                          int64_t index,
                                          const at::Tensor& gradient,
                                          const at::Tensor& weight) {
  if (std::cmp_greater_equal(index, graph.num_outputs())) return nullptr;
  auto* node = dynamic_cast<autograd::AccumulateGrad*>(
      graph.next_edge(index).function.get());
  const bool is_weight =
      node != nullptr && IsPlain(node->variable) &&
      node->variable.const_data_ptr() == weight.const_data_ptr() &&
      node->variable.sizes() == gradient.sizes();
  return is_weight ? node : nullptr;
}

// PyTorch hands out some members of the running pass, but not the pass.
autograd::GraphTask& CurrentPass() {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
  constexpr size_t kOffset = offsetof(autograd::GraphTask, exec_info_);
#pragma GCC diagnostic pop
  const auto* member = reinterpret_cast<const std::byte*>(
      autograd::get_current_graph_task_exec_info());
  return *reinterpret_cast<autograd::GraphTask*>(
      const_cast<std::byte*>(member - kOffset));
}

// With a second gradient, the sum would be rounded in another order.
bool HasOtherSource(autograd::Node& accumulator) {
  autograd::GraphTask& pass = CurrentPass();
  const std::lock_guard lock(pass.mutex_);
  const auto awaited = pass.dependencies_.find(&accumulator);
  return awaited == pass.dependencies_.end() || awaited->second != 1 ||
         pass.not_ready_.contains(&accumulator);
}

// DDP's hooks, which are in C++, look only at their own weight's `.grad`.
bool HasHooks(const autograd::Edge& edge) {
  auto* node = dynamic_cast<autograd::AccumulateGrad*>(edge.function.get());
  return node != nullptr &&
         (!node->tensor_pre_hooks().empty() ||
          node->tensor_post_acc_grad_hooks() != nullptr ||
          !std::ranges::all_of(node->post_hooks(), [](const auto& hook) {
            return dynamic_cast<autograd::utils::LambdaPostHook*>(hook.get());
          }));
}

// A hook on any of the graph's weights might look at the others' gradients.
bool IsWatched(const autograd::Node& graph) {
  thread_local std::pair<int, const autograd::Node*> asked;
  thread_local bool answer = false;
  const std::pair question(autograd::get_current_graph_task_id(), &graph);
  if (std::exchange(asked, question) != question) {
    answer = !graph.post_hooks().empty() ||
             std::ranges::any_of(graph.next_edges(), HasHooks);
  }
  return answer;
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
                             const at::Tensor& weight, int64_t index,
                             c10::IntArrayRef /*strides*/) {
  const auto graph = autograd::get_current_node();
  const auto* chosen = autograd::get_current_graph_task_exec_info();
  // torch.autograd.grad, or backward with `inputs`, chooses among the nodes.
  if (graph == nullptr || chosen == nullptr || !chosen->empty() ||
      c10::GradMode::is_enabled() || !IsPlain(weight) || IsWatched(*graph)) {
    return gradient;
  }
  autograd::AccumulateGrad* node =
      FindAccumulator(*graph, index, gradient, weight);
  if (node == nullptr || !IsLike(node->variable.grad(), gradient) ||
      !RunsOnCurrentStream(*node, gradient.device()) || HasOtherSource(*node)) {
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
  // `weight` starts where the weight does, which is number `index` among the
  // tensors that forward takes. `strides` are the gradient's.
  library.def(
      "accumulate(Tensor gradient, Tensor weight, int index, int[] strides) -> "
      "Tensor");
}

TORCH_LIBRARY_IMPL(ferry, CompositeExplicitAutograd, library) {
  library.impl("accumulate", AccumulateInGraph);
}

}  // namespace ferry::pytorch
