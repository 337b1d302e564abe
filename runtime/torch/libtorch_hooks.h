#ifndef FERRY_RUNTIME_TORCH_LIBTORCH_HOOKS_H_
#define FERRY_RUNTIME_TORCH_LIBTORCH_HOOKS_H_

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "ferry/runtime/torch/handle.h"  // IWYU pragma: export
#include "ferry/runtime/torch/saving.h"
#include "ferry/runtime/torch/torch_runtime.h"  // IWYU pragma: export

namespace ferry::pytorch {

// While it lives, what LibTorch's autograd saves on this thread is held within
// the runtime's saved_tensors.device_budget. Backward may run inside it or
// after it. Guards nest, and are destroyed on the thread that made them.
//
//   auto runtime = TorchRuntime::Create(config, torch::kCUDA);
//   {
//     SavedTensorsGuard guard(runtime, model->parameters());
//     loss = model->forward(x);
//   }
//   loss.backward();
//
// LibTorch takes its hooks from its autograd engine, so the first guard
// replaces the process's engine with one that differs only in that. It throws
// if something else, such as Python, has replaced the engine.
class SavedTensorsGuard {
 public:
  // Tensors that require a gradient and are leaves need not be in `resident`.
  explicit SavedTensorsGuard(std::shared_ptr<TorchRuntime> runtime,
                             const std::vector<at::Tensor>& resident = {});

  // Throws if the device has failed, unless an exception is under way already.
  ~SavedTensorsGuard() noexcept(false);

  SavedTensorsGuard(const SavedTensorsGuard&) = delete;
  SavedTensorsGuard& operator=(const SavedTensorsGuard&) = delete;

 private:
  std::shared_ptr<Saver> saver_;
  Saver* outer_;
  int exceptions_;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_LIBTORCH_HOOKS_H_
