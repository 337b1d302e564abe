#include "ferry/runtime/torch/libtorch_hooks.h"

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/torch/handle.h"
#include "ferry/runtime/torch/hook_supply.h"
#include "ferry/runtime/torch/saving.h"

namespace ferry::pytorch {
namespace {

using torch::autograd::Engine;
using torch::autograd::SavedVariableHooks;

// That of this thread's innermost guard.
thread_local Saver* active_saver = nullptr;

// One for each saved variable, which packs as soon as it has its hooks.
class Hooks final : public SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override {
    saved_ = active_saver->Pack(tensor, active_saver->RoleOf(tensor));
  }
  at::Tensor call_unpack_hook() override { return saved_.value().Unpack(); }

 private:
  std::optional<Saved> saved_;
};

// Only an outermost guard sees the real engine.
void InstallHooks() {
  if (active_saver != nullptr) return;
  if (&Engine::get_default_engine() != &Engine::get_base_engine()) {
    throw Error(FERRY_FAILED_PRECONDITION,
                "this process has its own autograd engine, which "
                "SavedTensorsGuard would replace; under Python, use "
                "ferry.Runtime.saved_tensors");
  }
  SupplyHooks({.is_active = [] { return active_saver != nullptr; },
               .make = MakeHooks<Hooks>});
}

std::vector<const at::TensorBase*> AddressesOf(
    const std::vector<at::Tensor>& tensors) {
  std::vector<const at::TensorBase*> addresses;
  addresses.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) addresses.push_back(&tensor);
  return addresses;
}

}  // namespace

SavedTensorsGuard::SavedTensorsGuard(std::shared_ptr<TorchRuntime> runtime,
                                     const std::vector<at::Tensor>& resident)
    : saver_(std::make_shared<Saver>(
          std::make_shared<Policy>(std::move(runtime)), AddressesOf(resident),
          Saver::Host{
              nullptr, nullptr,
              [](const Saver& saver) { return active_saver == &saver; }})),
      outer_(active_saver),
      exceptions_(std::uncaught_exceptions()) {
  InstallHooks();
  saver_->Begin();
  active_saver = saver_.get();
}

SavedTensorsGuard::~SavedTensorsGuard() noexcept(false) {
  active_saver = outer_;
  const bool failed = std::uncaught_exceptions() != exceptions_;
  try {
    if (const std::string warning = saver_->Finish(failed); !warning.empty()) {
      TORCH_WARN(warning);
    }
  } catch (const Error&) {
    if (!failed) throw;
  }
}

}  // namespace ferry::pytorch
