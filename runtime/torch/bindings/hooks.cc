#include "ferry/runtime/torch/bindings/hooks.h"

#include <ATen/SavedTensorHooks.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/PyInterpreter.h>

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/hook_supply.h"
#include "ferry/runtime/torch/saving.h"
#include "ferry/runtime/torch/storage_identities.h"
#include "ferry/runtime/torch/streaming/python.h"

namespace ferry::pytorch {
namespace {

constexpr char kSavedName[] = "ferry.Saved";
constexpr char kHookName[] = "ferry.PackHook";

// While torch.compile warms up or records a CUDA graph, the graph's outputs are
// ordinary storages in its private pool. It follows each by a weak reference,
// made from a Python object, so Python is asked only about such storages.
bool MayBelongToGraph(const at::TensorBase& tensor) {
  // The storage's owners count as one, and so does the reference made here.
  if (StorageOf(tensor)->pyobj_slot()->load_pyobj() == nullptr ||
      WeakStorageOf(tensor).weak_use_count() <= 2) {
    return false;
  }
  const py::gil_scoped_acquire gil;
  return py::module_::import("ferry._saved_tensors.hooks")
      .attr("is_building_graphs")(tensor.get_device())
      .cast<bool>();
}

using PackedPtr = std::shared_ptr<const Packed>;

template <typename T, const char* kName>
T& Contents(PyObject* capsule) {
  return *static_cast<T*>(PyCapsule_GetPointer(capsule, kName));
}

py::capsule ToCapsule(PackedPtr packed) {
  return py::capsule(
      new PackedPtr(std::move(packed)), kSavedName,
      [](PyObject* self) { delete &Contents<PackedPtr, kSavedName>(self); });
}

PyObject* PackTensor(PyObject* self, PyObject* object) {
  try {
    const auto& hook = Contents<PackHook, kHookName>(self);
    return ToCapsule(std::make_shared<Packed>(hook, Unpack(object)))
        .release()
        .ptr();
  } catch (...) {
    RaiseCurrentException();
    return nullptr;
  }
}

PyObject* UnpackTensor(PyObject* /*self*/, PyObject* packed) {
  try {
    if (PyCapsule_IsValid(packed, kSavedName) == 0) {
      throw py::type_error("unpack_hook takes what pack_hook returned");
    }
    return ToPython(Contents<PackedPtr, kSavedName>(packed)->Unpack())
        .release()
        .ptr();
  } catch (...) {
    RaiseCurrentException();
    return nullptr;
  }
}

PyMethodDef pack_method = {"pack_hook", PackTensor, METH_O, nullptr};
PyMethodDef unpack_method = {"unpack_hook", UnpackTensor, METH_O, nullptr};

py::object MakeFunction(PyMethodDef& method, py::handle self) {
  PyObject* function = PyCFunction_New(&method, self.ptr());
  if (function == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

bool Calls(PyObject* function, PyCFunction target) {
  return PyCFunction_CheckExact(function) != 0 &&
         PyCFunction_GET_FUNCTION(function) == target;
}

// The unpack hook of every pair of marking hooks.
std::atomic<PyObject*> marking_unpack = nullptr;

class DirectHooks final : public torch::autograd::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override try {
    packed_ = std::make_shared<Packed>(*ActiveHook(), tensor);
  } catch (const std::exception&) {
    RethrowForPython();
  }

  at::Tensor call_unpack_hook() override try {
    return packed_->Unpack();
  } catch (const std::exception&) {
    RethrowForPython();
  }

  // Compiled autograd calls the unpack hook from Python.
  std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>>
  retrieve_unpack_hook_data() const override {
    const py::gil_scoped_acquire gil;
    return std::pair(Own(MakeUnpackHook()), Own(ToCapsule(packed_)));
  }

  // An override in the versions of PyTorch that have it.
  // NOLINTNEXTLINE(modernize-use-override)
  std::optional<c10::SafePyObject> retrieve_unpack_hook() const {
    const py::gil_scoped_acquire gil;
    return Own(MakeUnpackHook());
  }

 private:
  static c10::SafePyObject Own(py::object object) {
    return c10::SafePyObject(object.release().ptr(), getPyInterpreter());
  }

  PackedPtr packed_;
};

}  // namespace

const PackHook* ActiveHook() {
  const auto& state = at::SavedTensorDefaultHooks::get_tls_state();
  if (state.stack.empty() || state.is_tracing) return nullptr;
  struct Opened : decltype(state.stack) {
    using stack::c;
  };
  const auto& pairs = state.stack.*&Opened::c;
  const auto object = [](const c10::SafePyObject& hook) {
    return hook.ptr(&hook.pyinterpreter());
  };
  auto pair = pairs.rbegin();
  if (object(pair->second) == marking_unpack && pairs.size() > 1) ++pair;
  PyObject* pack = object(pair->first);
  if (!Calls(object(pair->second), UnpackTensor) || !Calls(pack, PackTensor))
    return nullptr;
  return &Contents<PackHook, kHookName>(PyCFunction_GET_SELF(pack));
}

void SetMarkingUnpack(py::object unpack) {
  marking_unpack = unpack.release().ptr();
}

py::object MakePackHook(PackHook hook) {
  static std::once_flag once;
  std::call_once(
      once, SupplyHooks,
      HookSupplier{.is_active = [] { return ActiveHook() != nullptr; },
                   .make = MakeHooks<DirectHooks>});
  const py::capsule state(new PackHook(std::move(hook)), kHookName,
                          [](PyObject* capsule) {
                            GilFreeDeleter<Delete<PackHook>>()(
                                &Contents<PackHook, kHookName>(capsule));
                          });
  return MakeFunction(pack_method, state);
}

py::object MakeUnpackHook() {
  // One object for good, because compiled autograd guards on its identity.
  static const py::handle hook =
      MakeFunction(unpack_method, py::none()).release();
  return py::reinterpret_borrow<py::object>(hook);
}

Role RefineRole(Role role, const at::TensorBase& tensor) {
  if (IsParameter(BaseOf(tensor))) return Role::kResident;
  PyObject* object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (object != nullptr && !IsExactlyTensor(object)) return Role::kForeign;
  return role == Role::kActivation && MayBelongToGraph(tensor)
             ? Role::kUnmovable
             : role;
}

bool HasInnermostHook(const Saver& saver) {
  const PackHook* hook = ActiveHook();
  return hook != nullptr && hook->saver.get() == &saver &&
         hook->recording == nullptr;
}

}  // namespace ferry::pytorch
