// The pack and unpack hooks of the Python package.
//
// They are Python functions on PyTorch's stack of hooks, so they nest with
// others as usual. While they are innermost, autograd gets C++ hooks that do
// the same without the GIL or a Python object, in a fraction of the time.

#ifndef FERRY_RUNTIME_TORCH_BINDINGS_HOOKS_H_
#define FERRY_RUNTIME_TORCH_BINDINGS_HOOKS_H_

#include <memory>
#include <optional>

#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/saving.h"

namespace ferry::pytorch {

struct PackHook {
  std::shared_ptr<Saver> saver;
  std::shared_ptr<Recording> recording;  // Null outside a recompute function.
};

// One save, for callers with or without the GIL.
class Packed {
 public:
  Packed(const PackHook& hook, const at::TensorBase& tensor) {
    const Role role = hook.saver->RoleOf(tensor);
    const WithoutGil release(role == Role::kActivation ||
                             role == Role::kUnmovable);
    if (hook.recording != nullptr) hook.recording->AddResult(tensor, role);
    saved_ = hook.saver->Pack(tensor, role);
  }
  Packed(const Packed&) = delete;
  Packed& operator=(const Packed&) = delete;
  ~Packed() {
    const WithoutGil release(saved_->placed());
    saved_.reset();
  }

  at::TensorBase Unpack() const {
    const WithoutGil release(saved_->placed());
    return saved_->Unpack();
  }

 private:
  std::optional<Saved> saved_;
};

// This thread's innermost hook, if the pair is Ferry's and is to run now.
const PackHook* ActiveHook();

// Note [Marking hooks]
// torch.compile reuses a graph for any model of the same class and shapes, but
// a graph that was cut for one limit must serve no other. Hooks that are
// GraphModules are the one thing outside the model on which it always guards.
// So ferry.attach puts such a pair, which does nothing, on top of Ferry's own,
// and ActiveHook looks beneath it. PyTorch takes the pair to be compiled into
// the graph and disables hooks while that runs; the pass enables them again.
void SetMarkingUnpack(py::object unpack);

py::object MakePackHook(PackHook hook);
py::object MakeUnpackHook();

// Adds to Saver::RoleOf what only Python knows: subclasses, frozen parameters
// and CUDA graphs. Needs no GIL.
Role RefineRole(Role role, const at::TensorBase& tensor);

// See Saver::Host.
bool HasInnermostHook(const Saver& saver);

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_BINDINGS_HOOKS_H_
