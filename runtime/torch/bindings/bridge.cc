#include "ferry/runtime/torch/bindings/bridge.h"

#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/tensor.h"

namespace ferry::pytorch {
namespace {

[[noreturn]] void ThrowTypeError(const std::string& wanted, py::handle got) {
  throw py::type_error("expected a " + wanted + ", but got " +
                       Py_TYPE(got.ptr())->tp_name);
}

void Raise(const Error& error) {
  // A message may quote a file's name, which need not be UTF-8.
  const py::bytes message(error.what());
  const py::object instance =
      py::module_::import("ferry.errors")
          .attr("_from_status")(static_cast<int>(error.code()), message);
  PyErr_SetObject(py::type::handle_of(instance).ptr(), instance.ptr());
}

}  // namespace

FerryOwner OwnObject(py::object object) {
  return {
      .context = object.release().ptr(),
      .release =
          [](void* context) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            Py_DECREF(static_cast<PyObject*>(context));
          },
  };
}

bool IsTensor(py::handle object) { return THPVariable_Check(object.ptr()); }

bool IsExactlyTensor(py::handle object) {
  return THPVariable_CheckExact(object.ptr());
}

const at::TensorBase& Unpack(py::handle object) {
  if (!IsTensor(object)) ThrowTypeError("torch.Tensor", object);
  return THPVariable_Unpack(object.ptr());
}

py::object ToPython(at::TensorBase tensor) {
  PyObject* object = THPVariable_Wrap(std::move(tensor));
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

py::object ToPython(const TorchRuntime& runtime, const FerryTensor* tensor,
                    std::optional<c10::ScalarType> dtype) {
  return ToPython(runtime.ToTorch(tensor, dtype));
}

bool FitsItsStorage(const at::TensorBase& tensor) {
  return (tensor.storage_offset() + tensor.numel()) * tensor.itemsize() <=
         tensor.storage().nbytes();
}

bool ShareVersion(const at::TensorBase& part, const at::TensorBase& whole) {
  if (!part.is_alias_of(whole)) return false;
  part.unsafeGetTensorImpl()->set_version_counter(
      whole.unsafeGetTensorImpl()->version_counter());
  return true;
}

bool IsParameter(const at::TensorBase& tensor) {
  PyObject* object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  return object != nullptr &&
         PyObject_TypeCheck(
             object, reinterpret_cast<PyTypeObject*>(ParameterClass)) != 0;
}

c10::ScalarType DTypeOf(const at::TensorBase& tensor) {
  return tensor.scalar_type();
}

std::vector<int64_t> UnpackShape(py::handle extents) {
  std::vector<int64_t> shape;
  for (const py::handle extent : extents) {
    shape.push_back(extent.cast<int64_t>());
  }
  return shape;
}

c10::ScalarType UnpackDType(py::handle object) {
  if (!THPDtype_Check(object.ptr())) ThrowTypeError("torch.dtype", object);
  return reinterpret_cast<THPDtype*>(object.ptr())->scalar_type;
}

py::object ToPython(c10::ScalarType dtype) {
  return py::reinterpret_borrow<py::object>(
      reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype)));
}

void RaiseCurrentException() {
  try {
    try {
      throw;
    } catch (const Error& error) {
      Raise(error);
    }
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
  }
}

}  // namespace ferry::pytorch
