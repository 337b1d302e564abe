#include "ferry/runtime/torch/hook_supply.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <memory>

namespace ferry::pytorch {
namespace {

using torch::autograd::edge_list;
using torch::autograd::Engine;
using torch::autograd::variable_list;

// Supplies the hooks, and leaves running a graph to the real engine: PyTorch
// starts worker threads once a process, and that engine may have them already.
class StandInEngine final : public Engine {
 public:
  explicit StandInEngine(HookSupplier supplier) : supplier_(supplier) {}

  Engine& ForThisThread() { return supplier_.is_active() ? *this : real_; }

  std::unique_ptr<torch::autograd::SavedVariableHooks>
  get_default_saved_variable_hooks() override {
    return supplier_.make();
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata()
      override {
    return real_.make_anomaly_metadata();
  }

  variable_list execute(const edge_list& roots, const variable_list& inputs,
                        bool keep_graph, bool create_graph,
                        bool accumulate_grad,
                        const edge_list& outputs) override {
    return real_.execute(roots, inputs, keep_graph, create_graph,
                         accumulate_grad, outputs);
  }

 private:
  const HookSupplier supplier_;
  Engine& real_ = Engine::get_default_engine();
};

}  // namespace

void SupplyHooks(HookSupplier supplier) {
  // Never destroyed, because other threads may save tensors during exit.
  static auto* const engine = new StandInEngine(supplier);
  torch::autograd::set_default_engine_stub(
      []() -> Engine& { return engine->ForThisThread(); });
}

}  // namespace ferry::pytorch
