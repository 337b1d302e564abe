#include "ferry/runtime/c_api/saved_tensors.h"

#include <ATen/core/TensorBase.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/operations.h"
#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/bindings/hooks.h"
#include "ferry/runtime/torch/recording/listener.h"
#include "ferry/runtime/torch/saving.h"

namespace ferry::pytorch {
namespace {

// A storage's Python object holds one reference to it for good, so only the
// object's own count shows whether the program has it too. That is read without
// the GIL: it can rise from one only while a tensor holds the storage.
bool HeldByPython(const c10::StorageImpl& storage) {
  PyObject* object = storage.pyobj_slot()->load_pyobj();
  return object != nullptr && Py_REFCNT(object) > 1;
}

// Null if the innermost hooks are not Ferry's, are a recording's or rest.
std::shared_ptr<Saver> InnermostSaver() {
  const PackHook* state = ActiveHook();
  const bool saves =
      state != nullptr && state->recording == nullptr && !state->saver->rests();
  return saves ? state->saver : nullptr;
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
    inputs.push_back({&Unpack(tensor), saver->RoleOf(Unpack(tensor))});
  }
  auto recording = MakeWithoutGil<Recording>(
      saver, inputs, ToReplay(std::move(replay), saver->policy()));
  return {std::move(saver), std::move(recording)};
}

void FinishRecording(const PackHook& hook, const py::list& outputs) {
  for (const py::handle output : outputs) {
    const at::TensorBase& tensor = Unpack(output);
    const Role role = hook.saver->RoleOf(tensor);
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
  return {new Saver(std::move(policy), tensors,
                    {HeldByPython, RefineRole, HasInnermostHook}),
          GilFreeDeleter<Delete<Saver>>()};
}

void FinishSaving(Saver& saver, bool failed) {
  std::string warning;
  {
    const py::gil_scoped_release release;
    warning = saver.Finish(failed);
  }
  if (!warning.empty() &&
      PyErr_WarnEx(PyExc_RuntimeWarning, warning.c_str(), 1) != 0) {
    throw py::error_already_set();
  }
}

// A context that this thread is inside.
struct Entered {
  const Saver* saver;
  bool is_marked;
};
thread_local std::vector<Entered> entered;

// What every pass calls, looked up once and kept for good.
struct Lookups {
  Lookups() {
    const py::object autograd = py::module_::import("torch._C._autograd");
    push = py::getattr(autograd, "_push_saved_tensors_default_hooks").release();
    pop = py::getattr(autograd, "_pop_saved_tensors_default_hooks").release();
  }

  py::handle push;
  py::handle pop;
  py::handle begin_graphs = PyUnicode_InternFromString("_begin_graphs");
  py::handle end_graphs = PyUnicode_InternFromString("_end_graphs");
  py::handle saver = PyUnicode_InternFromString("_saver");
  py::handle pack_hook = PyUnicode_InternFromString("pack_hook");
  py::handle unpack_hook = PyUnicode_InternFromString("unpack_hook");
};

// SavedTensors.__enter__ and __exit__. Each runs Python code only while its
// hooks are off PyTorch's stack, so Ctrl-C cannot leave them there.
py::object EnterSaving(const Lookups& names, py::object context) {
  const py::object marking = context.attr(names.begin_graphs)();
  auto& saver = context.attr(names.saver).cast<Saver&>();
  names.push(context.attr(names.pack_hook), context.attr(names.unpack_hook));
  if (!marking.is_none()) names.push(*marking);
  entered.push_back({&saver, !marking.is_none()});
  {
    const py::gil_scoped_release release;
    saver.Begin();
  }
  return context;
}

void ExitSaving(const Lookups& names, const py::object& context,
                const py::args& exception) {
  auto& saver = context.attr(names.saver).cast<Saver&>();
  const auto latest = std::ranges::find(entered.rbegin(), entered.rend(),
                                        &saver, &Entered::saver);
  // What is on top says nothing: after an exception, a checkpoint's hooks stay
  // there until its frame is freed, and it then pops whatever is left.
  names.pop();
  if (latest != entered.rend()) {
    if (latest->is_marked) names.pop();
    entered.erase(std::next(latest).base());
  }
  const auto end_graphs = [&] { context.attr(names.end_graphs)(); };
  try {
    FinishSaving(saver, !exception.empty() && !exception[0].is_none());
  } catch (...) {
    end_graphs();
    throw;
  }
  end_graphs();
}

py::object AsMethod(const py::cpp_function& function) {
  return py::reinterpret_steal<py::object>(
      PyInstanceMethod_New(function.ptr()));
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

size_t Room(const Policy& policy) {
  size_t room = 0;
  CheckWithoutGil([&] { return FerrySavedTensorsRoom(policy.get(), &room); });
  return room;
}

struct PlacementScope {
  PlacementScope(const Policy& policy, const std::string& tag, int placement) {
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
  // See Note [The GIL].
  SetUnlocker([](void (*work)(void*), void* argument) {
    const WithoutGil release;
    work(argument);
  });
  py::class_<Policy, std::shared_ptr<Policy>>(module, "Policy")
      .def(py::init(
          [](std::shared_ptr<TorchRuntime> runtime, const py::object& budget) {
            return MakeWithoutGil<Policy>(
                std::move(runtime), budget.is_none()
                                        ? std::nullopt
                                        : std::optional(budget.cast<size_t>()));
          }))
      .def("set_usable_share",
           [](const Policy& policy, double share) {
             policy.gauge().set_usable_share(share);
           })
      .def("set_host_bytes",
           [](const Policy& policy, size_t bytes) {
             policy.gauge().set_host_bytes(bytes);
           })
      .def(
          "in_use",
          [](const Policy& policy) { return policy.gauge().Read().in_use; },
          py::call_guard<py::gil_scoped_release>())
      .def(
          "allocator_retries",
          [](const Policy& policy) { return policy.gauge().Read().retries; },
          py::call_guard<py::gil_scoped_release>())
      .def("room", &Room)
      .def("runs_graphs", &Policy::runs_graphs)
      .def("graph_working_bytes", &Policy::graph_working_bytes)
      .def("note_compilation",
           [](Policy& policy) {
             policy.gauge().NoteCompilation();
             policy.NoteGraph();
           })
      .def("counts", &Counts);
  py::class_<Saver, std::shared_ptr<Saver>>(module, "Saver")
      .def(py::init(&MakeSaver))
      .def("pack_hook",
           [](std::shared_ptr<Saver> saver) {
             return MakePackHook({std::move(saver), nullptr});
           })
      .def("is_entered",
           [](const Saver& saver) {
             return std::ranges::count(entered, &saver, &Entered::saver) > 0;
           })
      .def("rest", &Saver::Rest)
      .def("set_name", &Saver::SetName)
      .def("record", &Record);
  py::class_<PackHook>(module, "Recording")
      .def("pack_hook", &MakePackHook)
      .def("finish", &FinishRecording);
  py::class_<PlacementScope>(module, "Scope")
      .def(py::init<const Policy&, const std::string&, int>())
      .def("close", [](PlacementScope& scope) { scope.scope.reset(); });
  module.def("innermost_saver", &InnermostSaver);
  module.def("set_marking_unpack", &SetMarkingUnpack);
  const Lookups names;
  module.attr("enter_saving") =
      AsMethod(py::cpp_function([names](py::object context) {
        return EnterSaving(names, std::move(context));
      }));
  module.attr("exit_saving") = AsMethod(py::cpp_function(
      [names](const py::object& context, const py::args& exception) {
        ExitSaving(names, context, exception);
      }));
  module.attr("unpack_hook") = MakeUnpackHook();
}

}  // namespace ferry::pytorch
