// What the binding files need of PyTorch, without its headers.

#ifndef FERRY_RUNTIME_TORCH_BINDINGS_BRIDGE_H_
#define FERRY_RUNTIME_TORCH_BINDINGS_BRIDGE_H_

#include <pybind11/pybind11.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/torch/handle.h"         // IWYU pragma: export
#include "ferry/runtime/torch/torch_runtime.h"  // IWYU pragma: export

namespace ferry::pytorch {

namespace py = pybind11;

using RuntimePtr = std::shared_ptr<TorchRuntime>;

// How often a thread that waits looks for Ctrl-C.
inline constexpr int64_t kSignalIntervalNs = 50'000'000;

// Note [The GIL]
// Ferry may take the GIL on any thread: PyTorch does when it frees a storage
// that has a Python object, or records an allocation's traceback. So every call
// that can block or take one of Ferry's locks is made without it.

// Runs `call`, which returns a FerryError*, without the GIL; throws its error.
template <typename Call>
void CheckWithoutGil(Call&& call) {
  FerryError* error = nullptr;
  {
    const py::gil_scoped_release release;
    error = std::forward<Call>(call)();
  }
  Check(error);
}

// Releases the GIL for a scope, if `wanted` and this thread has it.
class WithoutGil {
 public:
  explicit WithoutGil(bool wanted = true) {
    // While Python exits, PyGILState_Check is true whoever has the GIL.
    if (wanted && PyGILState_Check() != 0 &&
        py::detail::get_thread_state_unchecked() != nullptr) {
      release_.emplace();
    }
  }

 private:
  std::optional<py::gil_scoped_release> release_;
};

template <auto kDestroy>
struct GilFreeDeleter {
  template <typename T>
  void operator()(T* handle) const {
    const WithoutGil release;
    kDestroy(handle);
  }
};

// Owns a component, which it destroys without the GIL.
template <typename T, auto kDestroy>
using Component = std::unique_ptr<T, GilFreeDeleter<kDestroy>>;

template <typename T>
void Delete(T* object) {
  delete object;
}

// An object that is both made and destroyed without the GIL.
template <typename T, typename... Args>
std::shared_ptr<T> MakeWithoutGil(Args&&... args) {
  const py::gil_scoped_release release;
  return {new T(std::forward<Args>(args)...), GilFreeDeleter<Delete<T>>()};
}

// Gives Ferry a reference to `object`, which it may drop on any thread.
FerryOwner OwnObject(py::object object);

bool IsTensor(py::handle object);

// A torch.Tensor or an nn.Parameter, but no other subclass.
bool IsExactlyTensor(py::handle object);

// Throws TypeError unless `object` is a tensor. The result lives as long as it.
const at::TensorBase& Unpack(py::handle object);

py::object ToPython(at::TensorBase tensor);

// See TorchRuntime::ToTorch.
py::object ToPython(const TorchRuntime& runtime, const FerryTensor* tensor,
                    std::optional<c10::ScalarType> dtype = {});

// Whether the storage of a dense `tensor` is long enough to hold it.
bool FitsItsStorage(const at::TensorBase& tensor);

// Gives `part` the version counter of `whole`, if they have one storage. To
// autograd it is still not a view.
[[nodiscard]] bool ShareVersion(const at::TensorBase& part,
                                const at::TensorBase& whole);

// Whether `tensor` is an nn.Parameter.
bool IsParameter(const at::TensorBase& tensor);

c10::ScalarType DTypeOf(const at::TensorBase& tensor);

// From any sequence of whole numbers.
std::vector<int64_t> UnpackShape(py::handle extents);

// From and to a torch.dtype.
c10::ScalarType UnpackDType(py::handle object);
py::object ToPython(c10::ScalarType dtype);

// Sets the Python error for the exception being handled. An Error becomes its
// class in ferry.errors.
void RaiseCurrentException();

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_BINDINGS_BRIDGE_H_
