#include "ferry/runtime/c_api/readback.h"

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/torch/bindings/bridge.h"

namespace ferry::pytorch {
namespace {

using ResultHandle = Handle<FerryResult, FerryResultDestroy>;

// How a result's tensors go back into what the user passed. It travels with the
// tensors as their payload.
struct Form {
  struct Place {
    py::object key;
    c10::ScalarType dtype;
  };

  // The user's dict with None for each tensor read back; null for one tensor.
  py::object rest;
  std::vector<Place> places;
};

void ReleaseForm(void* form) {
  if (Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  delete static_cast<Form*>(form);
}

// A tensor or a dict, taken apart for the C ABI.
class Values {
 public:
  Values(TorchRuntime& runtime, py::handle values)
      : runtime_(runtime), stream_(runtime.CurrentStream()) {
    const HostScope scope = CountHostTime(runtime.get(), FERRY_HOST_READBACK);
    if (values.is_none()) return;
    form_ = std::make_unique<Form>();
    if (!PyDict_Check(values.ptr())) {
      Add(py::none(), values);
      return;
    }
    form_->rest = py::reinterpret_steal<py::object>(PyDict_Copy(values.ptr()));
    if (!form_->rest) throw py::error_already_set();
    const auto dict = py::reinterpret_borrow<py::dict>(values);
    form_->places.reserve(dict.size());
    handles_.reserve(dict.size());
    tensors_.reserve(dict.size());
    for (const auto [key, value] : dict) {
      if (!IsTensor(value)) continue;
      if (!runtime.IsOnDevice(Unpack(value)) &&
          value.attr("is_cpu").cast<bool>()) {
        AwaitCopies(value);
        form_->rest[key] = value.attr("detach")().attr("clone")();
      } else {
        Add(key, value);
        form_->rest[key] = py::none();
      }
    }
  }

  FerryStream* stream() const { return stream_; }

  // The payload belongs to whichever call is given the result.
  FerryValues Release() {
    FerryValues values = {tensors_.data(), tensors_.size()};
    if (form_ != nullptr) values.payload = {form_.release(), ReleaseForm};
    return values;
  }

 private:
  void AwaitCopies(py::handle value) const {
    const at::TensorBase& tensor = Unpack(value);
    const py::gil_scoped_release release;
    runtime_.AwaitCopies(tensor);
  }

  void Add(py::handle key, py::handle value) {
    py::object resolved;
    if (IsStreamed(Unpack(value))) {
      // Only an operator waits for the value to arrive.
      value = resolved = value.attr("detach")().attr("to")(
          runtime_.device().str(), py::arg("copy") = true);
    } else if (!IsPlain(Unpack(value))) {
      value = resolved = value.attr("resolve_conj")().attr("resolve_neg")();
    }
    const at::TensorBase& tensor = Unpack(value);
    handles_.push_back(
        runtime_.WrapDevice(tensor, stream_, TorchRuntime::Use::kOnThisStream));
    tensors_.push_back(handles_.back().get());
    form_->places.push_back(
        {py::reinterpret_borrow<py::object>(key), DTypeOf(tensor)});
  }

  TorchRuntime& runtime_;
  FerryStream* stream_;
  std::unique_ptr<Form> form_;
  std::vector<TensorHandle> handles_;
  std::vector<const FerryTensor*> tensors_;
};

py::object Rebuild(const TorchRuntime& runtime, const FerryResult* result) {
  const Form& form = *static_cast<Form*>(FerryResultPayload(result));
  for (size_t i = 0; i < form.places.size(); ++i) {
    py::object tensor =
        ToPython(runtime, FerryResultTensor(result, i), form.places[i].dtype);
    if (!form.rest) return tensor;
    form.rest[form.places[i].key] = tensor;
  }
  return form.rest;
}

// From seconds or None.
int64_t ToNanos(py::handle timeout) {
  if (timeout.is_none()) return FERRY_NO_TIMEOUT;
  const auto seconds = timeout.cast<double>();
  if (!(seconds >= 0)) {
    throw Error(FERRY_INVALID_ARGUMENT,
                "a timeout is a number of seconds, 0 or more, or None");
  }
  return static_cast<int64_t>(std::min(seconds, 1e9) * 1e9);
}

// Futures and handlers serve one thread at a time, and Python's threads expect
// that of the object. The lock is taken without the GIL.
template <typename Call>
void CheckExclusively(std::mutex& mutex, Call call) {
  CheckWithoutGil([&] {
    const std::lock_guard lock(mutex);
    return call();
  });
}

class Future {
 public:
  Future(std::shared_ptr<TorchRuntime> runtime, py::handle values)
      : runtime_(std::move(runtime)) {
    if (values.is_none()) throw py::type_error("expected a tensor or a dict");
    Values parts(*runtime_, values);
    const FerryValues released = parts.Release();
    FerryFuture* future = nullptr;
    CheckWithoutGil([&] {
      return FerryFutureCreate(runtime_->get(), &released, parts.stream(),
                               &future);
    });
    future_.reset(future);
  }

  bool IsReady() {
    bool ready = false;
    CheckExclusively(mutex_,
                     [&] { return FerryFutureIsReady(future_.get(), &ready); });
    return ready;
  }

  py::object Wait(py::handle timeout) {
    const int64_t nanos = ToNanos(timeout);
    FerryResult* result = nullptr;
    CheckExclusively(
        mutex_, [&] { return FerryFutureWait(future_.get(), nanos, &result); });
    return Rebuild(*runtime_, ResultHandle(result).get());
  }

 private:
  std::shared_ptr<TorchRuntime> runtime_;
  std::mutex mutex_;
  Component<FerryFuture, FerryFutureDestroy> future_;
};

// Results are (tag, values), or None.
class Readback {
 public:
  Readback(std::shared_ptr<TorchRuntime> runtime, int lag)
      : runtime_(std::move(runtime)) {
    FerryReadback* readback = nullptr;
    CheckWithoutGil(
        [&] { return FerryReadbackCreate(runtime_->get(), lag, &readback); });
    readback_.reset(readback);
  }

  int lag() const { return FerryReadbackLag(readback_.get()); }

  void Stage(py::handle values, py::handle tag) {
    const bool tagged = !tag.is_none();
    const int64_t number = tagged ? tag.cast<int64_t>() : 0;
    Values parts(*runtime_, values);
    const FerryValues released = parts.Release();
    CheckExclusively(mutex_, [&] {
      return FerryReadbackStage(readback_.get(), &released, parts.stream(),
                                tagged ? &number : nullptr);
    });
  }

  py::object TakeDue() { return Take(FerryReadbackTakeDue); }
  py::object Poll() { return Take(FerryReadbackPoll); }

  py::object Wait(py::handle timeout) {
    return Take(
        [nanos = ToNanos(timeout)](FerryReadback* readback, FerryResult** out) {
          return FerryReadbackWait(readback, nanos, out);
        });
  }

 private:
  template <typename Call>
  py::object Take(Call call) {
    FerryResult* taken = nullptr;
    CheckExclusively(mutex_, [&] { return call(readback_.get(), &taken); });
    const ResultHandle result(taken);
    if (result == nullptr) return py::none();
    return py::make_tuple(FerryResultTag(taken), Rebuild(*runtime_, taken));
  }

  std::shared_ptr<TorchRuntime> runtime_;
  std::mutex mutex_;
  Component<FerryReadback, FerryReadbackDestroy> readback_;
};

}  // namespace

void BindReadback(py::module_& module) {
  py::class_<Future>(module, "Future")
      .def(py::init<std::shared_ptr<TorchRuntime>, py::handle>())
      .def("is_ready", &Future::IsReady)
      .def("wait", &Future::Wait);
  py::class_<Readback>(module, "Readback")
      .def(py::init<std::shared_ptr<TorchRuntime>, int>())
      .def("lag", &Readback::lag)
      .def("stage", &Readback::Stage)
      .def("take_due", &Readback::TakeDue)
      .def("poll", &Readback::Poll)
      .def("wait", &Readback::Wait);
}

}  // namespace ferry::pytorch
