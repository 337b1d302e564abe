#include "ferry/runtime/c_api/residency.h"

#include <pybind11/pybind11.h>

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/torch/bindings/bridge.h"

namespace ferry::pytorch {
namespace {

// Tensors in a weight tree, each named by its position.
class Weights {
 public:
  // With `cpu_is_device` false, CPU tensors are host memory even to a runtime
  // on the CPU.
  Weights(RuntimePtr runtime, const py::list& tensors, bool cpu_is_device)
      : runtime_(std::move(runtime)),
        tree_(FerryWeightTreeCreate(runtime_->get())) {
    std::map<std::pair<void*, size_t>, TensorHandle> storages;
    for (const py::handle tensor : tensors) {
      TensorHandle view = Lender(Unpack(tensor));
      if (view == nullptr) {
        const FerryTensorInfo info = Describe(Unpack(tensor));
        TensorHandle& storage = storages[{info.base, info.size}];
        if (storage == nullptr) storage = Wrap(tensor, cpu_is_device);
        FerryTensor* made = nullptr;
        Check(FerryTensorView(storage.get(), &info.layout, info.offset, &made));
        view.reset(made);
      }
      const FerryWeightPart part = {"", view.get()};
      Check(FerryWeightTreeAdd(tree_.get(), Name(dtypes_.size()).c_str(), &part,
                               1, /*is_buffer=*/false));
      dtypes_.push_back(DTypeOf(Unpack(tensor)));
    }
  }

  static std::string Name(size_t index) { return std::to_string(index); }

  void Move(int space, bool blocking) const {
    Check(FerryWeightTreeMove(tree_.get(), "", static_cast<FerrySpace>(space),
                              runtime_->CurrentStream(), blocking));
  }

  void Pin() const { Check(FerryWeightTreePin(tree_.get(), "")); }

  py::object Get(size_t index) const {
    FerryTensor* tensor = nullptr;
    Check(FerryWeightTreeGet(tree_.get(), Name(index).c_str(), "", &tensor));
    return Adopt(tensor, index);
  }

  // Takes over `tensor`, a place of the tensor at `index`.
  py::object Adopt(FerryTensor* tensor, size_t index) const {
    return ToPython(*runtime_, TensorHandle(tensor).get(), dtypes_.at(index));
  }

  TorchRuntime& runtime() const { return *runtime_; }
  FerryWeightTree* get() const { return tree_.get(); }

 private:
  TensorHandle Wrap(py::handle object, bool cpu_is_device) const {
    const at::TensorBase& tensor = Unpack(object);
    const bool on_cpu = runtime_->device().is_cpu();
    if (Describe(tensor).space == FERRY_DEVICE || (on_cpu && cpu_is_device)) {
      return runtime_->WrapDevice(tensor, runtime_->CurrentStream());
    }
    const bool pinned = runtime_->IsPinned(tensor);
    return runtime_->WrapHost(tensor, pinned ? FERRY_PINNED : FERRY_PAGEABLE);
  }

  RuntimePtr runtime_;
  Component<FerryWeightTree, FerryWeightTreeDestroy> tree_;
  std::vector<c10::ScalarType> dtypes_;
};

// Holds one group at a time.
class Streamer {
 public:
  // `groups` lists positions in `weights`. An empty budget is the config's.
  Streamer(std::shared_ptr<Weights> weights, const py::list& groups,
           const std::string& budget)
      : weights_(std::move(weights)) {
    std::vector<std::vector<std::string>> names(groups.size());
    std::vector<std::vector<const char*>> paths(groups.size());
    std::vector<FerryWeightGroup> specs;
    for (size_t g = 0; g < names.size(); ++g) {
      for (const py::handle index : groups[g]) {
        names[g].push_back(Weights::Name(index.cast<size_t>()));
      }
      for (const std::string& name : names[g]) paths[g].push_back(name.c_str());
      specs.push_back({paths[g].data(), paths[g].size()});
    }
    TorchRuntime& runtime = weights_->runtime();
    FerryStream* stream = runtime.CurrentStream();
    FerryWeightStreamer* streamer = nullptr;
    CheckWithoutGil([&] {
      return FerryWeightStreamerCreate(
          runtime.get(), weights_->get(), specs.data(), specs.size(),
          budget.empty() ? nullptr : CString(budget), stream, &streamer);
    });
    streamer_.reset(streamer);
  }

  std::pair<size_t, size_t> Sizes() const {
    return {FerryWeightStreamerSlots(get()),
            FerryWeightStreamerDeviceBytes(get())};
  }

  py::tuple Locate(size_t index) const {
    FerryTensor* host = nullptr;
    FerryTensor* device = nullptr;
    Check(FerryWeightStreamerLocate(get(), Weights::Name(index).c_str(), "",
                                    &host, &device));
    return py::make_tuple(weights_->Adopt(host, index),
                          weights_->Adopt(device, index));
  }

  void Acquire(size_t group, bool backward) {
    stream_ = weights_->runtime().CurrentStream();
    Check(FerryWeightStreamerAcquire(get(), group, backward, stream_));
  }

  void MarkChanged(size_t index) const {
    Check(FerryWeightStreamerMarkChanged(get(), Weights::Name(index).c_str()));
  }

  void Release(size_t group) const {
    Check(FerryWeightStreamerRelease(
        get(), group,
        stream_ != nullptr ? stream_ : weights_->runtime().CurrentStream()));
  }

  template <auto kCall>
  void Call() const {
    Check(kCall(get()));
  }

 private:
  FerryWeightStreamer* get() const { return streamer_.get(); }

  std::shared_ptr<Weights> weights_;
  Component<FerryWeightStreamer, FerryWeightStreamerDestroy> streamer_;
  FerryStream* stream_ = nullptr;  // Of the last Acquire.
};

py::str ToStr(const FerryText& text) { return {text.data, text.size}; }

// Returns [(name, the file's dtype, tensor)] and the metadata.
py::tuple LoadSafetensors(TorchRuntime& runtime, const std::string& path) {
  FerryCheckpoint* loaded = nullptr;
  CheckWithoutGil([&] {
    return FerrySafetensorsLoad(runtime.get(), CString(path), &loaded);
  });
  const Handle<FerryCheckpoint, FerryCheckpointDestroy> owner(loaded);
  size_t count = 0;
  py::list tensors;
  const FerryCheckpointEntry* entries = FerryCheckpointTensors(loaded, &count);
  for (size_t i = 0; i < count; ++i) {
    tensors.append(py::make_tuple(ToStr(entries[i].name), entries[i].dtype,
                                  ToPython(runtime, entries[i].tensor)));
  }
  const py::dict metadata;
  const FerryMetadataEntry* pairs = FerryCheckpointMetadata(loaded, &count);
  for (size_t i = 0; i < count; ++i) {
    metadata[ToStr(pairs[i].key)] = ToStr(pairs[i].value);
  }
  return py::make_tuple(tensors, metadata);
}

bool IsPlainTensor(py::handle tensor) { return IsPlain(Unpack(tensor)); }

// Whether the tensor lies in a runtime's pinned pool.
bool IsPooled(py::handle tensor) {
  const TensorHandle lender = Lender(Unpack(tensor));
  if (lender == nullptr) return false;
  FerryTensorInfo info;
  FerryTensorDescribe(lender.get(), &info);
  return info.space == FERRY_PINNED;
}

void RecordPooled(TorchRuntime& runtime, py::handle tensor, py::handle stream) {
  if (!IsPooled(tensor)) return;
  FerryTensorRecordStream(Lender(Unpack(tensor)).get(),
                          runtime.BorrowStream(PyLong_AsVoidPtr(stream.ptr())));
}

void ReturnUnusedMemory(TorchRuntime& runtime) {
  Check(FerryReturnUnusedMemory(runtime.get()));
}

}  // namespace

void BindResidency(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Weights, std::shared_ptr<Weights>>(module, "Weights")
      .def(py::init<RuntimePtr, const py::list&, bool>())
      .def("move", &Weights::Move, without_gil)
      .def("pin", &Weights::Pin, without_gil)
      .def("get", &Weights::Get);
  py::class_<Streamer>(module, "Streamer")
      .def(py::init<std::shared_ptr<Weights>, const py::list&,
                    const std::string&>())
      .def("sizes", &Streamer::Sizes)
      .def("locate", &Streamer::Locate)
      .def("acquire", &Streamer::Acquire, without_gil)
      .def("mark_changed", &Streamer::MarkChanged, without_gil)
      .def("release", &Streamer::Release, without_gil)
      .def("flush", &Streamer::Call<FerryWeightStreamerFlush>, without_gil)
      .def("evict", &Streamer::Call<FerryWeightStreamerEvict>, without_gil)
      .def("close", &Streamer::Call<FerryWeightStreamerClose>, without_gil);
  module.def("load_safetensors", &LoadSafetensors);
  module.def("is_plain", &IsPlainTensor);
  module.def("is_pooled", &IsPooled);
  module.def("record_pooled", &RecordPooled);
  module.def("return_unused_memory", &ReturnUnusedMemory, without_gil);
}

}  // namespace ferry::pytorch
