#include "ferry/runtime/c_api/staging.h"

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/slots.h"
#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/bindings/staging.h"

namespace ferry::pytorch {

void AwaitWriters(const TorchRuntime& runtime, py::handle tensor) {
  const at::TensorBase& host = Unpack(tensor);
  if (!runtime.IsPinned(host)) return;
  const py::gil_scoped_release release;
  runtime.AwaitCopies(host);
}

Staging::Staging(std::shared_ptr<TorchRuntime> runtime, const py::list& fields,
                 int slots)
    : runtime_(std::move(runtime)) {
  std::vector<FerryFieldSpec> specs;
  names_.reserve(fields.size());
  for (const py::handle item : fields) {
    const auto field = item.cast<py::tuple>();
    names_.push_back(field[0].cast<std::string>());
    dtypes_.push_back(UnpackDType(field[1]));
    specs.push_back({CString(names_.back()), ToFerryDType(dtypes_.back()),
                     field[2].cast<size_t>()});
  }
  FerryStaging* staging = nullptr;
  CheckWithoutGil([&] {
    return FerryStagingCreate(runtime_->get(), specs.data(), specs.size(),
                              slots, &staging);
  });
  staging_.reset(staging);
  if (!specs.empty()) return;
  for (size_t i = 0; i < FerryStagingFieldCount(staging); ++i) {
    const FerryFieldSpec spec = FerryStagingField(staging, i);
    names_.emplace_back(spec.name);
    dtypes_.push_back(ToTorchDType(spec.dtype));
  }
}

py::list Staging::fields() const {
  py::list result;
  for (size_t i = 0; i < names_.size(); ++i) {
    result.append(py::make_tuple(names_[i], ToPython(dtypes_[i]),
                                 FerryStagingField(get(), i).max_elements));
  }
  return result;
}

Destinations Staging::ReadDestinations(py::handle into, FerryStream* stream) {
  Destinations result;
  if (into.is_none()) return result;
  for (const auto [name, tensor] : into.cast<py::dict>()) {
    Py_ssize_t size = 0;
    const char* text = PyUnicode_AsUTF8AndSize(name.ptr(), &size);
    if (text == nullptr) throw py::error_already_set();
    RequireNoZeroByte({text, static_cast<size_t>(size)});
    result.tensors.push_back(runtime_->WrapDevice(
        Unpack(tensor), stream, TorchRuntime::Use::kOnThisStream));
    result.list.push_back({text, result.tensors.back().get()});
  }
  return result;
}

py::tuple Staging::ToTuple(const FerryBatch* batch) const {
  py::tuple result(dtypes_.size());
  for (size_t i = 0; i < dtypes_.size(); ++i) {
    result[i] = ToPython(*runtime_, FerryBatchTensor(batch, i), dtypes_[i]);
  }
  return result;
}

py::tuple Staging::Upload(const py::tuple& tensors, py::handle into) {
  if (tensors.size() != names_.size()) {
    throw Error(FERRY_INVALID_ARGUMENT,
                "got " + std::to_string(tensors.size()) + " tensors for " +
                    std::to_string(names_.size()) + " fields");
  }
  std::vector<FerryHostField> fields;
  std::vector<py::object> dense_copies;
  fields.reserve(names_.size());
  for (size_t i = 0; i < names_.size(); ++i) {
    py::handle tensor = PyTuple_GET_ITEM(tensors.ptr(), i);
    if (tensor.is_none()) continue;
    AwaitWriters(*runtime_, tensor);
    if (!IsPlain(Unpack(tensor)) || !IsContiguous(Unpack(tensor))) {
      tensor = dense_copies.emplace_back(
          tensor.attr("resolve_conj")().attr("resolve_neg")().attr(
              "contiguous")());
    }
    const FerryTensorInfo info = Describe(Unpack(tensor));
    if (info.space == FERRY_DEVICE) {
      throw Error(FERRY_INVALID_ARGUMENT,
                  "field \"" + names_[i] +
                      "\" is on a device already; upload takes CPU tensors");
    }
    fields.push_back({names_[i].c_str(), info.layout.dtype,
                      static_cast<const char*>(info.base) + info.offset,
                      info.layout.rank, info.layout.shape});
  }
  FerryStream* stream = runtime_->CurrentStream();
  const Destinations destinations = ReadDestinations(into, stream);
  FerryBatch* batch = nullptr;
  CheckWithoutGil([&] {
    return FerryStagingUpload(get(), fields.data(), fields.size(), stream,
                              destinations.list.data(),
                              destinations.list.size(), &batch);
  });
  return ToTuple(BatchHandle(batch).get());
}

Slot::Slot(py::object staging) : staging_(std::move(staging)) {
  FerryStaging* ring = this->staging().get();
  FerrySlot* slot = nullptr;
  CheckWithoutGil(
      [&] { return FerryStagingAcquire(ring, FERRY_NO_TIMEOUT, &slot); });
  slot_.reset(slot, GilFreeDeleter<FerrySlotDestroy>());
}

Slot::Slot(py::object staging, FerrySlot* lent)
    : staging_(std::move(staging)), slot_(lent, [](FerrySlot*) {}) {}

void Slot::Resize(const std::string& field, py::handle dtype,
                  py::handle shape) {
  const std::vector<int64_t> extents = UnpackShape(shape);
  void* data = nullptr;
  Check(FerrySlotResize(Get(), CString(field), ToFerryDType(UnpackDType(dtype)),
                        extents.data(), extents.size(), &data));
}

py::tuple Slot::Host() {
  return handed_out_.emplace_back(
      staging().ToTuple(BatchHandle(FerrySlotHost(Get())).get()));
}

py::tuple Slot::Submit(py::handle into) {
  Staging& ring = staging();
  FerryStream* stream = ring.runtime().CurrentStream();
  const Destinations destinations = ring.ReadDestinations(into, stream);
  FerrySlot* slot = Get();
  for (const py::tuple& fields : handed_out_) {
    for (const py::handle field : fields) {
      for (FerryStream* writer : ring.runtime().StreamsUsing(Unpack(field))) {
        Check(FerryStreamWait(stream, writer));
      }
    }
  }
  // Out of other threads' reach while the GIL is released.
  std::shared_ptr<FerrySlot> held = std::move(slot_);
  FerryBatch* batch = nullptr;
  try {
    CheckWithoutGil([&] {
      return FerryStagingSubmit(ring.get(), slot, stream,
                                destinations.list.data(),
                                destinations.list.size(), &batch);
    });
  } catch (const Error&) {
    slot_ = std::move(held);
    throw;
  }
  handed_out_.clear();
  return ring.ToTuple(BatchHandle(batch).get());
}

void Slot::Release() {
  handed_out_.clear();
  slot_.reset();
}

FerrySlot* Slot::Get() const {
  if (slot_ == nullptr) {
    throw Error(FERRY_FAILED_PRECONDITION,
                "the slot has been submitted or released; acquire another");
  }
  return slot_.get();
}

void BindStaging(py::module_& module) {
  py::class_<Staging>(module, "Staging")
      .def(py::init<std::shared_ptr<TorchRuntime>, const py::list&, int>())
      .def("fields", &Staging::fields)
      .def("upload", &Staging::Upload);
  py::class_<Slot, std::shared_ptr<Slot>>(module, "Slot")
      .def(py::init<py::object>())
      .def("resize", &Slot::Resize)
      .def("host", &Slot::Host)
      .def("submit", &Slot::Submit)
      .def("release", &Slot::Release);
  BindBatches(module);
}

}  // namespace ferry::pytorch
