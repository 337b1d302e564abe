#ifndef FERRY_RUNTIME_TORCH_BINDINGS_STAGING_H_
#define FERRY_RUNTIME_TORCH_BINDINGS_STAGING_H_

#include <pybind11/pybind11.h>

#include <memory>
#include <string>
#include <vector>

#include "ferry/runtime/c_api/slots.h"
#include "ferry/runtime/c_api/staging.h"
#include "ferry/runtime/torch/bindings/bridge.h"

namespace ferry::pytorch {

using BatchHandle = Handle<FerryBatch, FerryBatchDestroy>;

// Blocks until the host may read a CPU tensor that a non_blocking copy fills.
void AwaitWriters(const TorchRuntime& runtime, py::handle tensor);

// Defined in batches.cc.
void BindBatches(py::module_& module);

// Fixed addresses for one upload.
struct Destinations {
  std::vector<TensorHandle> tensors;
  std::vector<FerryDestination> list;
};

// ferry._C.Staging.
class Staging {
 public:
  // `fields` holds (name, dtype, max_elements). No fields, or no slots, means
  // the config's.
  Staging(std::shared_ptr<TorchRuntime> runtime, const py::list& fields,
          int slots);

  FerryStaging* get() const { return staging_.get(); }
  TorchRuntime& runtime() const { return *runtime_; }
  py::list fields() const;

  // Takes a CPU tensor or None for each field, and returns a tensor for each.
  py::tuple Upload(const py::tuple& tensors, py::handle into);

  // `into` is None or a dict of tensors by field, and outlives the result.
  Destinations ReadDestinations(py::handle into, FerryStream* stream);

  py::tuple ToTuple(const FerryBatch* batch) const;

 private:
  std::shared_ptr<TorchRuntime> runtime_;
  std::vector<std::string> names_;
  std::vector<c10::ScalarType> dtypes_;
  Component<FerryStaging, FerryStagingDestroy> staging_;
};

// ferry._C.Slot.
class Slot {
 public:
  // Acquires the next slot of `staging`, a ferry._C.Staging.
  explicit Slot(py::object staging);

  // Refers to a slot that is lent to a hook, until Release.
  Slot(py::object staging, FerrySlot* lent);

  void Resize(const std::string& field, py::handle dtype, py::handle shape);

  // Each gives a tensor for every field.
  py::tuple Host();
  py::tuple Submit(py::handle into);

  void Release();

 private:
  FerrySlot* Get() const;
  Staging& staging() const { return staging_.cast<Staging&>(); }

  py::object staging_;
  std::shared_ptr<FerrySlot> slot_;
  // What Host has returned. A non_blocking copy may still be filling it.
  std::vector<py::tuple> handed_out_;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_BINDINGS_STAGING_H_
