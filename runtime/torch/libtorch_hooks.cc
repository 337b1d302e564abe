#include "ferry/runtime/torch/libtorch_hooks.h"

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/torch/handle.h"
#include "ferry/runtime/torch/saving.h"

namespace ferry::pytorch {
namespace {

using torch::autograd::edge_list;
using torch::autograd::Engine;
using torch::autograd::SavedVariableHooks;
using torch::autograd::variable_list;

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

// Supplies the hooks, and leaves running a graph to the base engine: LibTorch
// starts worker threads once a process, and that engine may have them already.
class HookedEngine final : public Engine {
 public:
  static Engine& Get() {
    static HookedEngine engine;
    return engine;
  }

  std::unique_ptr<SavedVariableHooks> get_default_saved_variable_hooks()
      override {
    if (active_saver == nullptr) return nullptr;
    return std::make_unique<Hooks>();
  }

  variable_list execute(const edge_list& roots, const variable_list& inputs,
                        bool keep_graph, bool create_graph,
                        bool accumulate_grad,
                        const edge_list& outputs) override {
    return get_base_engine().execute(roots, inputs, keep_graph, create_graph,
                                     accumulate_grad, outputs);
  }
};

void InstallEngine() {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const Engine* current = &Engine::get_default_engine();
  if (current == &HookedEngine::Get()) return;
  if (current != &Engine::get_base_engine()) {
    throw Error(FERRY_FAILED_PRECONDITION,
                "this process has its own autograd engine, which "
                "SavedTensorsGuard would replace; under Python, use "
                "ferry.Runtime.saved_tensors");
  }
  torch::autograd::set_default_engine_stub(HookedEngine::Get);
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
    : saver_(std::make_shared<Policy>(std::move(runtime)),
             AddressesOf(resident)),
      outer_(active_saver),
      exceptions_(std::uncaught_exceptions()) {
  InstallEngine();
  active_saver = &saver_;
}

SavedTensorsGuard::~SavedTensorsGuard() noexcept(false) {
  active_saver = outer_;
  if (std::uncaught_exceptions() != exceptions_) return;
  if (const std::string warning = saver_.Finish(); !warning.empty()) {
    TORCH_WARN(warning);
  }
}

}  // namespace ferry::pytorch
