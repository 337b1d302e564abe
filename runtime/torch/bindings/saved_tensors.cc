// The pack and unpack hooks are plain C functions, so that no Python frame and
// no pybind11 dispatch runs for a saved tensor.

#include "ferry/runtime/c_api/saved_tensors.h"

#include <ATen/core/TensorBase.h>
#include <pybind11/pybind11.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/saving.h"

namespace ferry::pytorch {
namespace {

constexpr char kSavedName[] = "ferry.Saved";
constexpr char kHookName[] = "ferry.PackHook";

// Releasing the GIL costs as much as all else that a weight's save takes.
using MaybeWithoutGil = std::optional<py::gil_scoped_release>;

void DestroySaved(PyObject* capsule) {
  auto* saved = static_cast<Saved*>(PyCapsule_GetPointer(capsule, kSavedName));
  MaybeWithoutGil release;
  if (saved->placed()) release.emplace();
  delete saved;
}

template <typename T>
py::object ToCapsule(std::unique_ptr<T> object, const char* name,
                     PyCapsule_Destructor destroy) {
  PyObject* capsule = PyCapsule_New(object.get(), name, destroy);
  if (capsule == nullptr) throw py::error_already_set();
  std::ignore = object.release();
  return py::reinterpret_steal<py::object>(capsule);
}

// Adds what only Python knows: subclasses, and parameters that are frozen.
Role RoleOf(const Saver& saver, py::handle object) {
  const at::TensorBase& tensor = Unpack(object);
  const Role role = saver.RoleOf(tensor);
  if (role != Role::kActivation) return role;
  if (IsParameter(BaseOf(tensor))) return Role::kResident;
  return IsExactlyTensor(object) ? Role::kActivation : Role::kForeign;
}

struct PackHook {
  std::shared_ptr<Saver> saver;
  std::shared_ptr<Recording> recording;  // Null outside a marked function.
};

PyObject* PackTensor(PyObject* self, PyObject* object) {
  try {
    const auto& hook =
        *static_cast<PackHook*>(PyCapsule_GetPointer(self, kHookName));
    const Role role = RoleOf(*hook.saver, object);
    const at::TensorBase& tensor = Unpack(object);
    std::unique_ptr<Saved> saved;
    {
      MaybeWithoutGil release;
      if (role == Role::kActivation) release.emplace();
      if (hook.recording != nullptr) hook.recording->AddResult(tensor, role);
      saved = hook.saver->Pack(tensor, role);
    }
    return ToCapsule(std::move(saved), kSavedName, DestroySaved)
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
  return MakeFunction(pack_method,
                      ToCapsule(std::make_unique<PackHook>(std::move(hook)),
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

Recording::Replay ToReplay(py::object function) {
  const FerryOwner owner = OwnObject(std::move(function));
  return [held = std::shared_ptr<void>(owner.context, owner.release)](
             std::vector<at::TensorBase> inputs) {
    const py::gil_scoped_acquire gil;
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
  auto recording =
      MakeWithoutGil<Recording>(saver, inputs, ToReplay(std::move(replay)));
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
  return {new Saver(std::move(policy), tensors),
          GilFreeDeleter<Delete<Saver>>()};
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
      .def("finish", &Saver::Finish, py::call_guard<py::gil_scoped_release>());
  py::class_<PackHook>(module, "Recording")
      .def("pack_hook", &MakePackHook)
      .def("finish", &FinishRecording);
  py::class_<Scope>(module, "Scope")
      .def(py::init<const Policy&, const std::string&, int>())
      .def("close", [](Scope& scope) { scope.scope.reset(); });
  module.def("saver_of", &SaverOf);
  module.attr("unpack_hook") = MakeFunction(unpack_method, nullptr);
}

}  // namespace ferry::pytorch
