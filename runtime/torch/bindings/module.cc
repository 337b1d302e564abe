// The extension module ferry._C.

#include <pybind11/pybind11.h>

#include <exception>

#include "ferry/runtime/torch/bindings/bridge.h"

namespace ferry::pytorch {

// Each is defined in the file of its name.
void BindRuntime(py::module_& module);
void BindLoader(py::module_& module);
void BindBuffers(py::module_& module);
void BindOptimizerState(py::module_& module);
void BindReadback(py::module_& module);
void BindResidency(py::module_& module);
void BindSavedTensors(py::module_& module);
void BindStaging(py::module_& module);
void BindStreaming(py::module_& module);

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator([](std::exception_ptr exception) {
    try {
      std::rethrow_exception(std::move(exception));
    } catch (const Error&) {
      RaiseCurrentException();
    }
  });
  BindRuntime(module);
  BindLoader(module);
  BindBuffers(module);
  BindOptimizerState(module);
  BindReadback(module);
  BindResidency(module);
  BindSavedTensors(module);
  BindStaging(module);
  BindStreaming(module);
}

}  // namespace ferry::pytorch
