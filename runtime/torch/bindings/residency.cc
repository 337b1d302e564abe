#include "ferry/runtime/c_api/residency.h"

#include <pybind11/pybind11.h>

#include <cstddef>
#include <memory>
#include <string>

#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/bindings/weights.h"

namespace ferry::pytorch {
namespace {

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
  module.def("load_safetensors", &LoadSafetensors);
  module.def("is_plain", &IsPlainTensor);
  module.def("is_pooled", &IsPooled);
  module.def("record_pooled", &RecordPooled);
  module.def("record_allocation", [](py::handle tensor, py::handle stream) {
    RecordAllocation(Unpack(tensor), PyLong_AsVoidPtr(stream.ptr()));
  });
  module.def("return_unused_memory", &ReturnUnusedMemory, without_gil);
}

}  // namespace ferry::pytorch
