#include "ferry/runtime/c_api/buffers.h"

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/torch/bindings/bridge.h"

namespace ferry::pytorch {
namespace {

using ViewHandle = Handle<FerryBufferView, FerryBufferViewDestroy>;

// Runs `call`, which gives a new tensor, and returns that as PyTorch's. The
// program may have resized its storage since; `owner` names it in that error.
template <typename Call>
py::object Fetch(const TorchRuntime& runtime, c10::ScalarType dtype,
                 const std::string& owner, const Call& call) {
  FerryTensor* tensor = nullptr;
  CheckWithoutGil([&] { return call(&tensor); });
  py::object result = ToPython(runtime, TensorHandle(tensor).get(), dtype);
  if (!FitsItsStorage(Unpack(result))) {
    throw Error(
        FERRY_FAILED_PRECONDITION,
        "the data of " + owner +
            " has been shrunk or freed; give its storage back its size");
  }
  return result;
}

// The tuple (name, numel, dtype, pinned, alignment, track_usage).
struct Spec {
  explicit Spec(const py::tuple& spec)
      : name(spec[0].cast<std::string>()),
        dtype(UnpackDType(spec[2])),
        options{CString(name),
                spec[1].cast<size_t>(),
                ToFerryDType(dtype),
                spec[3].cast<bool>() ? FERRY_PINNED : FERRY_DEVICE,
                spec[4].cast<size_t>(),
                spec[5].cast<bool>()} {}

  std::string name;
  c10::ScalarType dtype;
  FerryBufferOptions options;
};

struct Buffer {
  // Without `own_dtype`, that of the options.
  Buffer(RuntimePtr runtime, FerryBuffer* buffer,
         std::optional<c10::ScalarType> own_dtype)
      : runtime(std::move(runtime)),
        handle(buffer),
        dtype(own_dtype.value_or(
            ToTorchDType(FerryBufferGetOptions(buffer).dtype))),
        label(std::string("buffer \"") + FerryBufferGetOptions(buffer).name +
              '"') {}

  static Buffer Create(const RuntimePtr& runtime, const py::tuple& tuple,
                       bool registered) {
    const Spec spec(tuple);
    FerryStream* stream = runtime->CurrentStream();
    FerryBuffer* buffer = nullptr;
    CheckWithoutGil([&] {
      return FerryBufferCreate(runtime->get(), &spec.options, registered,
                               stream, &buffer);
    });
    return {runtime, buffer, spec.dtype};
  }

  static Buffer Find(const RuntimePtr& runtime, const std::string& name) {
    FerryBuffer* buffer = nullptr;
    Check(FerryBufferFind(runtime->get(), CString(name), &buffer));
    return {runtime, buffer, std::nullopt};
  }

  py::tuple Describe() const {
    const FerryBufferOptions options = FerryBufferGetOptions(handle.get());
    const TensorHandle data(FerryBufferData(handle.get()));
    return py::make_tuple(options.name, options.track_usage,
                          ToPython(*runtime, data.get(), dtype));
  }

  template <typename Call>
  py::object View(const Call& call) const {
    return Fetch(*runtime, dtype, label, [&](FerryTensor** out) {
      FerryBufferView* view = nullptr;
      if (FerryError* error = call(&view)) return error;
      return FerryBufferViewTensor(ViewHandle(view).get(), out);
    });
  }

  py::object Allocate(py::handle extents) const {
    const std::vector<int64_t> shape = UnpackShape(extents);
    FerryStream* stream = runtime->CurrentStream();
    return View([&](FerryBufferView** out) {
      return FerryBufferAllocate(handle.get(), shape.data(), shape.size(),
                                 stream, out);
    });
  }

  // The same, with the version counter of `whole`, which is the buffer's data.
  py::object AllocateWithin(py::handle whole, py::handle extents) const {
    py::object view = Allocate(extents);
    if (!ShareVersion(Unpack(view), Unpack(whole))) {
      throw Error(
          FERRY_FAILED_PRECONDITION,
          "the data of " + label + " has been replaced; make a new buffer");
    }
    return view;
  }

  py::object GetData() const {
    return View([&](FerryBufferView** out) {
      return FerryBufferGetData(handle.get(), out);
    });
  }

  void RecordStream(py::handle stream) const {
    Check(FerryBufferRecordStream(
        handle.get(), runtime->BorrowStream(PyLong_AsVoidPtr(stream.ptr()))));
  }

  void Reset() const { Check(FerryBufferReset(handle.get())); }

  std::pair<size_t, size_t> Stats() const {
    const FerryBufferStats stats = FerryBufferGetStats(handle.get());
    return {stats.numel_in_use, stats.high_water_bytes};
  }

  double AverageUsage() const {
    double usage = 0;
    Check(FerryBufferAverageUsage(handle.get(), &usage));
    return usage;
  }

  RuntimePtr runtime;
  Component<FerryBuffer, FerryBufferDestroy> handle;
  c10::ScalarType dtype;
  std::string label;  // For errors.
};

struct Ring {
  static Ring Create(const RuntimePtr& runtime, const py::tuple& tuple,
                     size_t num_buffers, bool registered) {
    const Spec spec(tuple);
    FerryStream* stream = runtime->CurrentStream();
    FerryRing* ring = nullptr;
    CheckWithoutGil([&] {
      return FerryRingCreate(runtime->get(), &spec.options, num_buffers,
                             registered, stream, &ring);
    });
    return {runtime, {ring, {}}, spec.dtype};
  }

  static Ring Find(const RuntimePtr& runtime, const std::string& name) {
    FerryRing* ring = nullptr;
    Check(FerryRingFind(runtime->get(), CString(name), &ring));
    return {runtime, {ring, {}}, std::nullopt};
  }

  py::list Buffers() const {
    py::list buffers;
    for (size_t i = 0; i < FerryRingSize(handle.get()); ++i) {
      FerryBuffer* buffer = nullptr;
      Check(FerryRingBuffer(handle.get(), i, &buffer));
      buffers.append(Buffer(runtime, buffer, dtype));
    }
    return buffers;
  }

  size_t Next() const {
    size_t index = 0;
    Check(FerryRingNext(handle.get(), &index));
    return index;
  }

  RuntimePtr runtime;
  Component<FerryRing, FerryRingDestroy> handle;
  std::optional<c10::ScalarType> dtype;
};

class Flat {
 public:
  // Each of `params` is (name, shape, shared_embedding).
  Flat(RuntimePtr runtime, py::handle dtype, const py::list& params,
       size_t data_parallel_size, size_t bucket_size, bool distributed,
       bool pad_for_bandwidth)
      : runtime_(std::move(runtime)), dtype_(UnpackDType(dtype)) {
    std::vector<std::pair<std::string, std::vector<int64_t>>> held;
    std::vector<FerryParamSpec> specs;
    held.reserve(params.size());
    for (const py::handle item : params) {
      const auto param = item.cast<py::tuple>();
      const auto& [name, shape] = held.emplace_back(
          param[0].cast<std::string>(), UnpackShape(param[1]));
      specs.push_back(
          {CString(name), shape.size(), shape.data(), param[2].cast<bool>()});
    }
    const FerryBucketOptions options = {data_parallel_size, bucket_size,
                                        distributed, pad_for_bandwidth};
    FerryStream* stream = runtime_->CurrentStream();
    FerryFlatBuffer* flat = nullptr;
    CheckWithoutGil([&] {
      return FerryFlatBufferCreate(runtime_->get(), ToFerryDType(dtype_),
                                   specs.data(), specs.size(), &options, stream,
                                   &flat);
    });
    flat_.reset(flat);
  }

  py::object Data() const {
    return Part([&](FerryTensor** out) -> FerryError* {
      *out = FerryFlatBufferData(flat_.get());
      return nullptr;
    });
  }

  py::tuple View(size_t param) const {
    size_t bucket = 0;
    const py::object view = Part([&](FerryTensor** out) {
      return FerryFlatBufferView(flat_.get(), param, out, &bucket);
    });
    return py::make_tuple(view, bucket);
  }

  py::list Buckets() const {
    py::list buckets;
    for (size_t i = 0; i < FerryFlatBufferBucketCount(flat_.get()); ++i) {
      buckets.append(Part([&](FerryTensor** out) {
        return FerryFlatBufferBucket(flat_.get(), i, out);
      }));
    }
    return buckets;
  }

  py::object Shard(size_t bucket, size_t rank) const {
    return Part([&](FerryTensor** out) {
      return FerryFlatBufferShard(flat_.get(), bucket, rank, out);
    });
  }

  void Zero() const {
    const py::object data = Data();
    FerryTensorInfo info;
    FerryTensorDescribe(TensorHandle(FerryFlatBufferData(flat_.get())).get(),
                        &info);
    if (data.attr("data_ptr")().cast<uintptr_t>() ==
        reinterpret_cast<uintptr_t>(info.base) + info.offset) {
      Check(FerryFlatBufferZero(flat_.get(), runtime_->CurrentStream()));
    } else {
      // The storage has been resized, and only PyTorch knows where it is now.
      data.attr("zero_")();
    }
  }

 private:
  template <typename Call>
  py::object Part(const Call& call) const {
    return Fetch(*runtime_, dtype_, "a flat buffer", call);
  }

  RuntimePtr runtime_;
  c10::ScalarType dtype_;
  Component<FerryFlatBuffer, FerryFlatBufferDestroy> flat_;
};

py::object Workspace(TorchRuntime& runtime, const std::string& name,
                     py::handle dtype_object, py::handle extents) {
  const c10::ScalarType dtype = UnpackDType(dtype_object);
  const std::vector<int64_t> shape = UnpackShape(extents);
  FerryStream* stream = runtime.CurrentStream();
  const std::string label = "workspace \"" + name + '"';
  return Fetch(runtime, dtype, label, [&](FerryTensor** out) {
    return FerryWorkspaceGet(runtime.get(), CString(name), ToFerryDType(dtype),
                             shape.data(), shape.size(), stream, out);
  });
}

void FreezeWorkspaces(TorchRuntime& runtime, bool frozen) {
  FerryWorkspacesSetFrozen(runtime.get(), frozen);
}

void RemoveBuffer(TorchRuntime& runtime, const std::string& name) {
  Check(FerryBufferRemove(runtime.get(), CString(name)));
}

}  // namespace

// No lock of the buffers is held while memory is allocated or freed, so calls
// that do neither keep the GIL.
void BindBuffers(py::module_& module) {
  py::class_<Buffer>(module, "Buffer")
      .def(py::init(&Buffer::Create))
      .def_static("find", &Buffer::Find)
      .def("describe", &Buffer::Describe)
      .def("allocate", &Buffer::Allocate)
      .def("allocate_within", &Buffer::AllocateWithin)
      .def_static("share_version",
                  [](py::handle part, py::handle whole) {
                    return ShareVersion(Unpack(part), Unpack(whole));
                  })
      .def("get_data", &Buffer::GetData)
      .def("record_stream", &Buffer::RecordStream)
      .def("reset", &Buffer::Reset)
      .def("stats", &Buffer::Stats)
      .def("average_usage", &Buffer::AverageUsage);
  py::class_<Ring>(module, "Ring")
      .def(py::init(&Ring::Create))
      .def_static("find", &Ring::Find)
      .def("buffers", &Ring::Buffers)
      .def("next", &Ring::Next);
  py::class_<Flat>(module, "FlatBuffer")
      .def(py::init<RuntimePtr, py::handle, const py::list&, size_t, size_t,
                    bool, bool>())
      .def("data", &Flat::Data)
      .def("view", &Flat::View)
      .def("buckets", &Flat::Buckets)
      .def("shard", &Flat::Shard)
      .def("zero", &Flat::Zero);
  module.def("workspace", &Workspace);
  module.def("freeze_workspaces", &FreezeWorkspaces);
  module.def("remove_buffer", &RemoveBuffer,
             py::call_guard<py::gil_scoped_release>());
}

}  // namespace ferry::pytorch
