// The pack and unpack hooks are plain C functions, so that no Python frame and
// no pybind11 dispatch runs for a saved tensor.

#include "ferry/runtime/c_api/saved_tensors.h"

#include <ATen/core/TensorBase.h>
#include <pybind11/pybind11.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/saving.h"
#include "ferry/runtime/torch/storage_identities.h"

namespace ferry::pytorch {
namespace {

constexpr char kSavedName[] = "ferry.Saved";
constexpr char kHookName[] = "ferry.PackHook";

// Releasing the GIL costs as much as all else that a weight's save takes.
using MaybeWithoutGil = std::optional<py::gil_scoped_release>;

void DestroySaved(Saved* saved) {
  {
    MaybeWithoutGil release;
    if (saved->placed()) release.emplace();
    std::destroy_at(saved);
  }
  PyObject_Free(saved);
}

// Python's allocator keeps the saves of a step together, and is faster than
// malloc with hundreds of them.
PyObject* ToCapsule(Saved&& saved) {
  void* memory = PyObject_Malloc(sizeof(Saved));
  if (memory == nullptr) return PyErr_NoMemory();
  auto* moved = new (memory) Saved(std::move(saved));
  PyObject* capsule = PyCapsule_New(moved, kSavedName, [](PyObject* self) {
    DestroySaved(static_cast<Saved*>(PyCapsule_GetPointer(self, kSavedName)));
  });
  if (capsule == nullptr) DestroySaved(moved);
  return capsule;
}

// A storage's Python object holds one reference to it for good, so only the
// object's own count shows whether the program has it too. That is read without
// the GIL: it can rise from one only while a tensor holds the storage.
bool HeldByPython(const c10::StorageImpl& storage) {
  PyObject* object = storage.pyobj_slot()->load_pyobj();
  return object != nullptr && Py_REFCNT(object) > 1;
}

// While torch.compile warms up or records a CUDA graph, the graph's outputs are
// ordinary storages in its private pool. It follows each by a weak reference,
// made from a Python object, so Python is asked only about such storages.
bool MayBelongToGraph(const at::TensorBase& tensor) {
  // The storage's owners count as one, and so does the reference made here.
  if (StorageOf(tensor)->pyobj_slot()->load_pyobj() == nullptr ||
      WeakStorageOf(tensor).weak_use_count() <= 2) {
    return false;
  }
  return py::module_::import("ferry._saved_tensors.hooks")
      .attr("is_building_graphs")(tensor.get_device())
      .cast<bool>();
}

// Adds what only Python knows: subclasses, frozen parameters and CUDA graphs.
Role RoleOf(const Saver& saver, py::handle object) {
  const at::TensorBase& tensor = Unpack(object);
  const Role role = saver.RoleOf(tensor);
  if (role == Role::kResident || role == Role::kForeign) return role;
  if (IsParameter(BaseOf(tensor))) return Role::kResident;
  if (!IsExactlyTensor(object)) return Role::kForeign;
  return role == Role::kActivation && MayBelongToGraph(tensor)
             ? Role::kUnmovable
             : role;
}

struct PackHook {
  std::shared_ptr<Saver> saver;
  std::shared_ptr<Recording> recording;  // Null outside a recompute function.
};

PyObject* PackTensor(PyObject* self, PyObject* object) {
  try {
    const auto& hook =
        *static_cast<PackHook*>(PyCapsule_GetPointer(self, kHookName));
    const Role role = RoleOf(*hook.saver, object);
    const at::TensorBase& tensor = Unpack(object);
    return ToCapsule([&] {
      MaybeWithoutGil release;
      if (role == Role::kActivation || role == Role::kUnmovable) {
        release.emplace();
      }
      if (hook.recording != nullptr) hook.recording->AddResult(tensor, role);
      return hook.saver->Pack(tensor, role);
    }());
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
    at::TensorBase tensor;
    const auto& saved =
        *static_cast<Saved*>(PyCapsule_GetPointer(packed, kSavedName));
    {
      MaybeWithoutGil release;
      if (saved.placed()) release.emplace();
      tensor = saved.Unpack();
    }
    return ToPython(std::move(tensor)).release().ptr();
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

void DestroyPackHook(PyObject* capsule) {
  GilFreeDeleter<Delete<PackHook>>()(
      static_cast<PackHook*>(PyCapsule_GetPointer(capsule, kHookName)));
}

py::object MakePackHook(PackHook hook) {
  return MakeFunction(pack_method, py::capsule(new PackHook(std::move(hook)),
                                               kHookName, DestroyPackHook));
}

// The saver behind `hook`, or null if it is not Ferry's or is a recording's.
std::shared_ptr<Saver> SaverOf(py::handle hook) {
  if (PyCFunction_Check(hook.ptr()) == 0 ||
      PyCFunction_GET_FUNCTION(hook.ptr()) != PackTensor) {
    return nullptr;
  }
  const auto& state = *static_cast<PackHook*>(
      PyCapsule_GetPointer(PyCFunction_GET_SELF(hook.ptr()), kHookName));
  return state.recording == nullptr ? state.saver : nullptr;
}

// See Note [Checking recomputed tensors]. Backward then raises before the
// optimizer can use its gradients.
void CheckWhenBackwardEnds(std::shared_ptr<Policy> policy) {
  py::module_::import("ferry._saved_tensors.hooks")
      .attr("call_after_backward")(py::cpp_function(
          [policy = std::move(policy)] { policy->CheckRecomputed(); },
          py::call_guard<py::gil_scoped_release>()));
}

Recording::Replay ToReplay(py::object function,
                           std::shared_ptr<Policy> policy) {
  const FerryOwner owner = OwnObject(std::move(function));
  return [held = std::shared_ptr<void>(owner.context, owner.release),
          policy = std::move(policy)](std::vector<at::TensorBase> inputs) {
    const py::gil_scoped_acquire gil;
    CheckWhenBackwardEnds(policy);
    py::list arguments;
    for (at::TensorBase& input : inputs) {
      arguments.append(ToPython(std::move(input)));
    }
    std::vector<at::TensorBase> results;
    const py::object returned =
        py::handle(static_cast<PyObject*>(held.get()))(arguments);
    for (const py::handle result : returned) results.push_back(Unpack(result));
    return results;
  };
}

PackHook Record(std::shared_ptr<Saver> saver, const py::list& tensors,
                py::object replay) {
  std::vector<Recording::Input> inputs;
  for (const py::handle tensor : tensors) {
    inputs.push_back({&Unpack(tensor), RoleOf(*saver, tensor)});
  }
  auto recording = MakeWithoutGil<Recording>(
      saver, inputs, ToReplay(std::move(replay), saver->policy()));
  return {std::move(saver), std::move(recording)};
}

void FinishRecording(const PackHook& hook, const py::list& outputs) {
  for (const py::handle output : outputs) {
    const Role role = RoleOf(*hook.saver, output);
    const at::TensorBase& tensor = Unpack(output);
    const py::gil_scoped_release release;
    hook.recording->AddResult(tensor, role);
  }
  const py::gil_scoped_release release;
  hook.recording->Finish();
}

std::shared_ptr<Saver> MakeSaver(std::shared_ptr<Policy> policy,
                                 const py::list& resident) {
  std::vector<const at::TensorBase*> tensors;
  tensors.reserve(resident.size());
  for (const py::handle tensor : resident) tensors.push_back(&Unpack(tensor));
  return {new Saver(std::move(policy), tensors, HeldByPython),
          GilFreeDeleter<Delete<Saver>>()};
}

void FinishSaving(Saver& saver) {
  std::string warning;
  {
    const py::gil_scoped_release release;
    warning = saver.Finish();
  }
  if (!warning.empty() &&
      PyErr_WarnEx(PyExc_RuntimeWarning, warning.c_str(), 2) != 0) {
    throw py::error_already_set();
  }
}

py::tuple Counts(const Policy& policy) {
  FerrySavedCounts counts;
  {
    const py::gil_scoped_release release;
    counts = FerrySavedTensorsCounts(policy.get());
  }
  return py::make_tuple(counts.resident_hits, counts.cpu_copies,
                        counts.retained_bytes, counts.live_bytes);
}

struct Scope {
  Scope(const Policy& policy, const std::string& tag, int placement) {
    FerryScope* created = nullptr;
    CheckWithoutGil([&] {
      return FerryScopeCreate(policy.get(), CString(tag),
                              static_cast<FerryPlacement>(placement), &created);
    });
    scope.reset(created);
  }

  Component<FerryScope, FerryScopeDestroy> scope;
};

}  // namespace

void BindSavedTensors(py::module_& module) {
  py::class_<Policy, std::shared_ptr<Policy>>(module, "Policy")
      .def(py::init(
          [](std::shared_ptr<TorchRuntime> runtime, const py::object& budget) {
            return MakeWithoutGil<Policy>(
                std::move(runtime), budget.is_none()
                                        ? std::nullopt
                                        : std::optional(budget.cast<size_t>()));
          }))
      .def("counts", &Counts);
  py::class_<Saver, std::shared_ptr<Saver>>(module, "Saver")
      .def(py::init(&MakeSaver))
      .def("pack_hook",
           [](std::shared_ptr<Saver> saver) {
             return MakePackHook({std::move(saver), nullptr});
           })
      .def("record", &Record)
      .def("finish", &FinishSaving);
  py::class_<PackHook>(module, "Recording")
      .def("pack_hook", &MakePackHook)
      .def("finish", &FinishRecording);
  py::class_<Scope>(module, "Scope")
      .def(py::init<const Policy&, const std::string&, int>())
      .def("close", [](Scope& scope) { scope.scope.reset(); });
  module.def("saver_of", &SaverOf);
  module.attr("unpack_hook") = MakeFunction(unpack_method, py::none());
}

}  // namespace ferry::pytorch
