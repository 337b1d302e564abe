// The pack and unpack hooks of the Python package.
//
// They are Python functions on PyTorch's stack of hooks, so they nest with
// others as usual. While they are innermost, autograd gets C++ hooks that do
// the same without the GIL or a Python object, in a fraction of the time.

#ifndef FERRY_RUNTIME_TORCH_BINDINGS_HOOKS_H_
#define FERRY_RUNTIME_TORCH_BINDINGS_HOOKS_H_

#include <memory>

#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/saving.h"

namespace ferry::pytorch {

struct PackHook {
  std::shared_ptr<Saver> saver;
  std::shared_ptr<Recording> recording;  // Null outside a recompute function.
};

py::object MakePackHook(PackHook hook);
py::object MakeUnpackHook();

// What MakePackHook made `function` from, or else null. Needs no GIL.
const PackHook* AsPackHook(py::handle function);

// Adds to Saver::RoleOf what only Python knows: subclasses, frozen parameters
// and CUDA graphs. Needs no GIL.
Role RefineRole(Role role, const at::TensorBase& tensor);

// See Saver::Host.
bool HasInnermostHook(const Saver& saver);

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_BINDINGS_HOOKS_H_
