// What the streamer needs from Python. The bindings define it.

#ifndef FERRY_RUNTIME_TORCH_STREAMING_PYTHON_H_
#define FERRY_RUNTIME_TORCH_STREAMING_PYTHON_H_

#include "ferry/runtime/torch/handle.h"

namespace ferry::pytorch {

bool HoldsGil();

// Throws the exception that is being handled as a Python one, which keeps its
// class through PyTorch. An Error becomes its class in ferry.errors.
[[noreturn]] void RethrowForPython();

// For code that PyTorch calls, which would turn an Error into a RuntimeError.
template <typename Function>
void WithPythonErrors(const Function& function) {
  try {
    function();
  } catch (const Error&) {
    RethrowForPython();
  }
}

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_STREAMING_PYTHON_H_
