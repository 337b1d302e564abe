#ifndef FERRY_RUNTIME_TORCH_HOOK_SUPPLY_H_
#define FERRY_RUNTIME_TORCH_HOOK_SUPPLY_H_

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <memory>

namespace ferry::pytorch {

// Both are called on the thread that saves a tensor, perhaps without the GIL.
struct HookSupplier {
  // Whether this thread's saved tensors are Ferry's at the moment.
  bool (*is_active)();
  // The hooks of one saved tensor, which autograd packs at once.
  std::unique_ptr<torch::autograd::SavedVariableHooks> (*make)();
};

template <typename Hooks>
std::unique_ptr<torch::autograd::SavedVariableHooks> MakeHooks() {
  return std::make_unique<Hooks>();
}

// Autograd takes a saved tensor's C++ hooks from its default engine. From now
// on that is a stand-in while `supplier` is active, and the present engine
// otherwise. A program has one supplier.
void SupplyHooks(HookSupplier supplier);

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_HOOK_SUPPLY_H_
