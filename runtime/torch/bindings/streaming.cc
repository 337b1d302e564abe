// Python raises KeyboardInterrupt only between bytecodes, so whatever must
// happen together is one call in this file.

#include <ATen/core/TensorBase.h>
#include <pybind11/pybind11.h>

#include <cstddef>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/residency.h"
#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/bindings/weights.h"
#include "ferry/runtime/torch/streamed_storages.h"
#include "ferry/runtime/torch/streaming/backward_hooks.h"
#include "ferry/runtime/torch/streaming/python.h"
#include "ferry/runtime/torch/streaming/torch_streamer.h"

namespace ferry::pytorch {
namespace {

using Scope = TorchStreamer::Scope;
using StreamerPtr = std::shared_ptr<TorchStreamer>;

std::vector<at::TensorBase> UnpackTensors(py::handle objects) {
  std::vector<at::TensorBase> tensors;
  for (const py::handle object : objects) tensors.push_back(Unpack(object));
  return tensors;
}

std::vector<TorchStreamer::Use> UnpackWrites(const py::list& weights) {
  std::vector<TorchStreamer::Use> writes;
  for (const py::handle index : weights) {
    writes.push_back({index.cast<size_t>(), true});
  }
  return writes;
}

// `specs` has a (name, tensor, wrappers) for each tensor of `weights`.
StreamerPtr MakeStreamer(const Weights& weights, const py::list& specs,
                         const py::list& blocks, const std::string& budget) {
  std::vector<TorchStreamer::Spec> unpacked;
  for (const py::handle spec : specs) {
    const auto parts = spec.cast<py::tuple>();
    unpacked.push_back({parts[0].cast<std::string>(), Unpack(parts[1]),
                        UnpackTensors(parts[2])});
  }
  std::vector<std::vector<size_t>> members;
  for (const py::handle block : blocks) {
    members.emplace_back();
    for (const py::handle i : block) members.back().push_back(i.cast<size_t>());
  }
  return MakeWithoutGil<TorchStreamer>(weights.runtime(), weights.get(),
                                       std::move(unpacked), std::move(members),
                                       budget);
}

HostScope Count(const TorchStreamer& streamer) {
  return CountHostTime(streamer.runtime().get(), FERRY_HOST_WEIGHTS);
}

void Enter(TorchStreamer& streamer, const Scope& scope) {
  const py::gil_scoped_release release;
  const HostScope time = Count(streamer);
  streamer.Enter(scope);
}

void Leave(TorchStreamer& streamer, const Scope& scope) {
  const py::gil_scoped_release release;
  const HostScope time = Count(streamer);
  streamer.Leave(scope);
}

void EnterCall(TorchStreamer& streamer, size_t block) {
  Enter(streamer, {.block = block});
}

void LeaveCall(const StreamerPtr& streamer, size_t block,
               const py::list& outputs) {
  const std::vector<at::TensorBase> tensors = UnpackTensors(outputs);
  const py::gil_scoped_release release;
  const HostScope time = Count(*streamer);
  if (const std::optional<Scope> ended = streamer->Leave({.block = block})) {
    HookBlock(streamer, block, ended->first_node, tensors);
  }
}

// An optimizer may write its parameters with kernels of its own, before or
// after a closure has run a pass. So the writes are declared at both ends.
void DeclareWrites(TorchStreamer& streamer, const py::list& weights) {
  const std::vector<TorchStreamer::Use> writes = UnpackWrites(weights);
  const py::gil_scoped_release release;
  const HostScope time = Count(streamer);
  streamer.UseOnDevice(writes, /*may_fetch=*/false);
}

void BeginStep(TorchStreamer& streamer, py::handle optimizer,
               const py::list& weights) {
  Enter(streamer, {.kind = Scope::Kind::kStep, .owner = optimizer.ptr()});
  DeclareWrites(streamer, weights);
}

void EndStep(TorchStreamer& streamer, py::handle optimizer,
             const py::list& weights) {
  DeclareWrites(streamer, weights);
  Leave(streamer, {.kind = Scope::Kind::kStep, .owner = optimizer.ptr()});
}

// Runs `body`, and then `cleanup` whether or not that has thrown.
template <typename Body, typename Cleanup>
void Finally(Body body, Cleanup cleanup) {
  try {
    body();
  } catch (const std::exception&) {
    cleanup();
    throw;
  }
  cleanup();
}

template <typename Body>
void Within(TorchStreamer& streamer, const Scope& scope, Body body) {
  Enter(streamer, scope);
  Finally(body, [&] { Leave(streamer, scope); });
}

// Steps `optimizer` once for each (block or None, groups, their parameters) in
// `parts`, with nothing else in its `param_groups`.
void Step(TorchStreamer& streamer, py::handle optimizer,
          const py::list& parts) {
  const py::object groups = optimizer.attr("param_groups");
  const auto select = [&](py::handle chosen, const py::list& params) {
    groups[py::slice(py::none(), py::none(), py::none())] = chosen;
    for (size_t i = 0; i < params.size(); ++i)
      groups[py::int_(i)]["params"] = params[i];
  };
  py::list all_groups;
  py::list all_params;
  for (const py::handle group : groups) {
    all_groups.append(group);
    all_params.append(group["params"]);
  }
  const auto step_all = [&] {
    for (const py::handle item : parts) {
      const auto part = item.cast<py::tuple>();
      select(part[1], part[2].cast<py::list>());
      Scope scope = {.kind = Scope::Kind::kResident, .owner = part.ptr()};
      if (!part[0].is_none()) scope.block = part[0].cast<size_t>();
      Within(streamer, scope, [&] { optimizer.attr("step")(); });
    }
  };
  // With every weight on its device face, the host waits only once, at the end.
  Within(streamer, {.kind = Scope::Kind::kResident, .owner = parts.ptr()}, [&] {
    Finally(step_all, [&] {
      select(all_groups, all_params);
      // A step that has raised has not run its hooks.
      Leave(streamer, {.kind = Scope::Kind::kStep, .owner = optimizer.ptr()});
    });
  });
}

// The context manager of WeightStreamer.resident.
class Resident {
 public:
  Resident(StreamerPtr streamer, size_t block, bool changed)
      : streamer_(std::move(streamer)),
        scope_{.kind = Scope::Kind::kResident,
               .block = block,
               .owner = this,
               .raw_writes = changed} {}

  void Begin() const { Enter(*streamer_, scope_); }
  void End(const py::args& /*exception*/) const { Leave(*streamer_, scope_); }

 private:
  StreamerPtr streamer_;
  Scope scope_;
};

// Makes a view of a streamed weight a CPU tensor with the current value.
void TurnToHost(py::handle object) {
  const at::TensorBase& view = Unpack(object);
  const py::gil_scoped_release release;
  const StreamedStorage found = FindStreamed(*view.unsafeGetTensorImpl());
  if (found.streamer == nullptr) return;
  const TorchStreamer::Use read = {found.weight};
  found.streamer->UseOnHost({&read, 1}, /*by_stream=*/false);
  found.streamer->Turn(view, found.weight, /*to_device=*/false);
  found.streamer->FinishUse({&read, 1});
}

}  // namespace

bool HoldsGil() { return PyGILState_Check() != 0; }

void RethrowForPython() {
  const py::gil_scoped_acquire gil;
  RaiseCurrentException();
  throw py::error_already_set();
}

void BindStreaming(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<TorchStreamer, StreamerPtr>(module, "Streamer")
      .def(py::init(&MakeStreamer))
      .def("sizes",
           [](const TorchStreamer& streamer) {
             return std::pair(FerryWeightStreamerSlots(streamer.get()),
                              FerryWeightStreamerDeviceBytes(streamer.get()));
           })
      .def("start", &TorchStreamer::Start, without_gil)
      .def("enter", &EnterCall)
      .def("leave", &LeaveCall)
      .def("begin_step", &BeginStep)
      .def("end_step", &EndStep)
      .def("step", &Step)
      .def("compress", &TorchStreamer::Compress, without_gil)
      .def("any_shown", &TorchStreamer::AnyShown, without_gil)
      .def("closed", &TorchStreamer::closed, without_gil)
      .def("reload", &TorchStreamer::Reload, without_gil)
      .def("close", &TorchStreamer::Close, without_gil);
  py::class_<Resident>(module, "Resident")
      .def(py::init<StreamerPtr, size_t, bool>())
      .def("__enter__", &Resident::Begin)
      .def("__exit__", &Resident::End);
  module.def("is_streamed",
             [](py::handle tensor) { return IsStreamed(Unpack(tensor)); });
  module.def("turn_to_host", &TurnToHost);
}

}  // namespace ferry::pytorch
