#include "ferry/runtime/torch/hook_supply.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <memory>
#include <utility>

namespace ferry::pytorch {
namespace {

using torch::autograd::Engine;
using torch::autograd::variable_list;

// Leaves running a graph to the real engine: PyTorch starts worker threads once
// a process, and that engine may have them already. The parameters of execute()
// differ between PyTorch's versions.
template <typename Execute>
class Forwarder;

template <typename... Arguments>
class Forwarder<variable_list (Engine::*)(Arguments...)> : public Engine {
 public:
  variable_list execute(Arguments... arguments) override {
    return real().execute(arguments...);
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata()
      override {
    return real().make_anomaly_metadata();
  }

  Engine& real() const { return real_; }

 private:
  Engine& real_ = Engine::get_default_engine();
};

// Also forwards node creation hooks, if this PyTorch has them.
template <typename Base>
class WithCreationHooks : public Base {};

template <typename Base>
using CreationHooks = decltype(std::declval<Base&>().get_node_creation_hooks());

template <typename Base>
  requires requires { typename CreationHooks<Base>; }
class WithCreationHooks<Base> : public Base {
 public:
  CreationHooks<Base> get_node_creation_hooks() override {
    return this->real().get_node_creation_hooks();
  }
};

class StandInEngine final
    : public WithCreationHooks<Forwarder<decltype(&Engine::execute)>> {
 public:
  explicit StandInEngine(HookSupplier supplier) : supplier_(supplier) {}

  Engine& ForThisThread() { return supplier_.is_active() ? *this : real(); }

  std::unique_ptr<torch::autograd::SavedVariableHooks>
  get_default_saved_variable_hooks() override {
    return supplier_.make();
  }

 private:
  const HookSupplier supplier_;
};

}  // namespace

void SupplyHooks(HookSupplier supplier) {
  // Never destroyed, because other threads may save tensors during exit.
  static auto* const engine = new StandInEngine(supplier);
  torch::autograd::set_default_engine_stub(
      []() -> Engine& { return engine->ForThisThread(); });
}

}  // namespace ferry::pytorch
