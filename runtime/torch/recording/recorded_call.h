#ifndef FERRY_RUNTIME_TORCH_RECORDING_RECORDED_CALL_H_
#define FERRY_RUNTIME_TORCH_RECORDING_RECORDED_CALL_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "ferry/runtime/torch/recording/operators.h"
#include "ferry/runtime/torch/recording/pass.h"
#include "ferry/runtime/torch/recording/replay.h"

namespace ferry::pytorch {

using Arguments = c10::ArrayRef<const c10::IValue>;

// The device whose kernel a call runs, as far as its tensors tell.
c10::DeviceType DeviceOf(Arguments arguments);

// Visits the tensors with a storage that a call may write to.
void ForEachWritten(const Operator& op, Arguments arguments,
                    c10::function_ref<void(const at::TensorBase&)> visit);

// A call of a pure operator that is running, and is to be reported.
class RecordedCall {
 public:
  // Tells the tape of any call. Returns null unless it is to be reported.
  static std::unique_ptr<RecordedCall> Begin(Pass& pass, const Operator& op,
                                             Arguments arguments);

  // Whether it has told its pass of the one write that it makes.
  bool overwrites() const { return !replay_->op->written.empty(); }

  // `results` is empty if the call has thrown. This does not throw.
  void End(const std::vector<c10::IValue>& results);

 private:
  bool Capture(Arguments arguments);
  bool CaptureTensor(const at::Tensor& tensor, size_t argument, size_t element,
                     bool is_scratch, c10::IValue& kept);
  void Report(const std::vector<c10::IValue>& results);

  std::unique_ptr<Replay> replay_ = std::make_unique<Replay>();
  c10::SmallVector<at::TensorBase, 4> inputs_;  // One for each storage.
  bool in_place_ = false;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_RECORDING_RECORDED_CALL_H_
