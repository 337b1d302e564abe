#include "ferry/runtime/torch/bindings/weights.h"

#include <cstddef>
#include <map>
#include <string>
#include <utility>

#include "ferry/runtime/c_api/tensor.h"

namespace ferry::pytorch {

Weights::Weights(RuntimePtr runtime, const py::list& tensors,
                 bool cpu_is_device)
    : runtime_(std::move(runtime)),
      tree_(FerryWeightTreeCreate(runtime_->get())) {
  std::map<std::pair<void*, size_t>, TensorHandle> storages;
  for (const py::handle object : tensors) {
    const at::TensorBase& tensor = Unpack(object);
    TensorHandle view = Lender(tensor);
    if (view == nullptr) {
      const FerryTensorInfo info = Describe(tensor);
      TensorHandle& storage = storages[{info.base, info.size}];
      if (storage == nullptr) storage = Wrap(tensor, cpu_is_device);
      FerryTensor* made = nullptr;
      Check(FerryTensorView(storage.get(), &info.layout, info.offset, &made));
      view.reset(made);
    }
    // A non_blocking copy may still be filling it.
    for (FerryStream* stream : runtime_->StreamsUsing(tensor)) {
      FerryTensorRecordStream(view.get(), stream);
    }
    const FerryWeightPart part = {"", view.get()};
    Check(FerryWeightTreeAdd(tree_.get(),
                             std::to_string(dtypes_.size()).c_str(), &part, 1,
                             /*is_buffer=*/false));
    dtypes_.push_back(DTypeOf(tensor));
  }
}

void Weights::Move(int space, bool blocking) {
  Check(FerryWeightTreeMove(tree_.get(), "", static_cast<FerrySpace>(space),
                            runtime_->CurrentStream(), blocking));
  in_flight_ = !blocking;
}

void Weights::Pin() const { Check(FerryWeightTreePin(tree_.get(), "")); }

py::object Weights::Get(size_t index) const {
  FerryTensor* tensor = nullptr;
  Check(FerryWeightTreeGet(tree_.get(), std::to_string(index).c_str(), "",
                           &tensor));
  py::object result =
      ToPython(*runtime_, TensorHandle(tensor).get(), dtypes_.at(index));
  if (in_flight_) runtime_->RecordCopy(Unpack(result));
  return result;
}

TensorHandle Weights::Wrap(const at::TensorBase& tensor,
                           bool cpu_is_device) const {
  if (Describe(tensor).space == FERRY_DEVICE ||
      (runtime_->device().is_cpu() && cpu_is_device)) {
    return runtime_->WrapDevice(tensor, runtime_->CurrentStream());
  }
  return runtime_->WrapHost(
      tensor, runtime_->IsPinned(tensor) ? FERRY_PINNED : FERRY_PAGEABLE);
}

}  // namespace ferry::pytorch
