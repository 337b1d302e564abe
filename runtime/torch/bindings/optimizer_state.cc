#include "ferry/runtime/c_api/optimizer_state.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstddef>
#include <exception>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/saving.h"
#include "ferry/runtime/torch/streaming/write_guard.h"

namespace ferry::pytorch {
namespace {

class OptimizerState {
 public:
  OptimizerState(RuntimePtr runtime, size_t expected_bytes,
                 const std::optional<std::string>& budget)
      : runtime_(std::move(runtime)) {
    FerryOptimizerState* state = nullptr;
    CheckWithoutGil([&] {
      return FerryOptimizerStateCreate(runtime_->get(), expected_bytes,
                                       budget ? CString(*budget) : nullptr,
                                       &state);
    });
    state_.reset(state);
  }

  size_t device_bytes() const {
    return FerryOptimizerStateDeviceBytes(state_.get());
  }

  size_t Add(size_t size, const py::object& dtype) {
    const FerryDType own =
        dtype.is_none() ? FERRY_BYTES : ToFerryDType(UnpackDType(dtype));
    size_t group = 0;
    CheckWithoutGil([&] {
      return FerryOptimizerStateAdd(state_.get(), size, own, &group);
    });
    return group;
  }

  void Remove(size_t group) {
    CheckWithoutGil(
        [&] { return FerryOptimizerStateRemove(state_.get(), group); });
  }

  // Raises what `kernel` has raised, once the state is in order again.
  template <auto kFunction>
  void Run(const std::vector<size_t>& groups, const py::function& kernel) {
    Call call = {*runtime_, kernel, nullptr};
    try {
      CheckWithoutGil([&] {
        return kFunction(state_.get(), groups.data(), groups.size(),
                         runtime_->CurrentStream(), Call::Run, &call);
      });
    } catch (const Error&) {
      if (call.failure) std::rethrow_exception(call.failure);
      throw;
    }
  }

  void Prefetch(const std::vector<size_t>& groups) {
    CheckWithoutGil([&] {
      return FerryOptimizerStatePrefetch(state_.get(), groups.data(),
                                         groups.size(),
                                         runtime_->CurrentStream());
    });
  }

  std::vector<size_t> InWindow() const {
    std::vector<size_t> groups(
        FerryOptimizerStateInWindow(state_.get(), nullptr, 0));
    FerryOptimizerStateInWindow(state_.get(), groups.data(), groups.size());
    return groups;
  }

  void Clear(size_t group) {
    CheckWithoutGil(
        [&] { return FerryOptimizerStateClear(state_.get(), group); });
  }

  py::object Host(size_t group) {
    FerryTensor* home = nullptr;
    CheckWithoutGil(
        [&] { return FerryOptimizerStateHost(state_.get(), group, &home); });
    return ToPython(*runtime_, TensorHandle(home).get());
  }

 private:
  struct Call {
    static FerryError* Run(void* context, size_t group,
                           const FerryTensor* bytes) {
      Call& call = *static_cast<Call*>(context);
      const py::gil_scoped_acquire gil;
      try {
        call.kernel(group, ToPython(call.runtime, bytes));
        return nullptr;
      } catch (...) {
        call.failure = std::current_exception();
        return FerryErrorCreate(FERRY_ABORTED, "the optimizer raised");
      }
    }

    const TorchRuntime& runtime;
    const py::function& kernel;
    std::exception_ptr failure;
  };

  RuntimePtr runtime_;
  Component<FerryOptimizerState, FerryOptimizerStateDestroy> state_;
};

// Notices an operator that writes one of some tensors, even through `.data`.
class WriteWatch {
 public:
  explicit WriteWatch(const py::list& tensors) {
    for (const py::handle object : tensors) {
      const at::TensorBase& tensor = Unpack(object);
      watched_.push_back({tensor, tensor.storage(), VersionWatch(tensor)});
      guard_.Add(tensor.storage());
      guard_.Add(tensor);
    }
  }

  bool changed() const {
    return guard_.tripped() ||
           std::ranges::any_of(watched_, [](const Watched& watched) {
             return watched.version.changed() ||
                    !watched.tensor.storage().is_alias_of(watched.storage);
           });
  }

 private:
  struct Watched {
    at::TensorBase tensor;
    c10::Storage storage;
    VersionWatch version;
  };

  std::vector<Watched> watched_;
  WriteGuard guard_{[] {}};
};

}  // namespace

void BindOptimizerState(py::module_& module) {
  py::class_<OptimizerState>(module, "OptimizerState")
      .def(py::init<RuntimePtr, size_t, const std::optional<std::string>&>())
      .def("device_bytes", &OptimizerState::device_bytes)
      .def("add", &OptimizerState::Add)
      .def("remove", &OptimizerState::Remove)
      .def("update", &OptimizerState::Run<FerryOptimizerStateUpdate>)
      .def("read", &OptimizerState::Run<FerryOptimizerStateRead>)
      .def("prefetch", &OptimizerState::Prefetch)
      .def("in_window", &OptimizerState::InWindow)
      .def("clear", &OptimizerState::Clear)
      .def("host", &OptimizerState::Host);
  py::class_<WriteWatch>(module, "WriteWatch")
      .def(py::init<const py::list&>())
      .def("changed", &WriteWatch::changed);
}

}  // namespace ferry::pytorch
