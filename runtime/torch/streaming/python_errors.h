#ifndef FERRY_RUNTIME_TORCH_STREAMING_PYTHON_ERRORS_H_
#define FERRY_RUNTIME_TORCH_STREAMING_PYTHON_ERRORS_H_

#include "ferry/runtime/torch/handle.h"

namespace ferry::pytorch {

// Throws the Error that is being handled as its class in ferry.errors. The
// bindings define it.
[[noreturn]] void RethrowForPython();

// For code that PyTorch calls, which would turn an Error into a RuntimeError.
template <typename Function>
void WithPythonErrors(Function function) {
  try {
    function();
  } catch (const Error&) {
    RethrowForPython();
  }
}

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_STREAMING_PYTHON_ERRORS_H_
