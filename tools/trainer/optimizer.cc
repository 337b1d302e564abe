#include "ferry/tools/trainer/optimizer.h"

#include <cstddef>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::trainer {

absl::StatusOr<Optimizer> Optimizer::Create(BufferRegistry& buffers, Ops& ops,
                                            const Model& model,
                                            float learning_rate) {
  Optimizer optimizer(ops, learning_rate);
  optimizer.all_gradients_ = model.all_gradients();
  FERRY_ASSIGN_OR_RETURN(optimizer.gradient_norm_,
                         ops.Empty(DType::kFloat32, {}));
  FERRY_ASSIGN_OR_RETURN(optimizer.step_, ops.Zeros(DType::kInt32, {}));

  FERRY_ASSIGN_OR_RETURN(
      const std::shared_ptr<MemoryBuffer> buffer,
      buffers.Allocate({.name = "optimizer",
                        .numel = 3 * model.all_gradients().numel(),
                        .dtype = DType::kFloat32},
                       ops.stream()));
  FERRY_RETURN_IF_ERROR(
      ops.stream().Fill(buffer->data().data(), 0, buffer->data().nbytes()));
  for (const Parameter& parameter : model.parameters()) {
    Ops::AdamWTensors tensors{parameter.weights, parameter.gradient};
    for (Tensor* state : {&tensors.master, &tensors.mean, &tensors.variance}) {
      FERRY_ASSIGN_OR_RETURN(
          const BufferView view,
          buffer->Allocate(parameter.weights.shape(), ops.stream()));
      FERRY_ASSIGN_OR_RETURN(*state, view.tensor());
    }
    optimizer.parameters_.push_back(std::move(tensors));
  }
  return optimizer;
}

absl::Status Optimizer::SetWeights(TransferEngine& engine, size_t index,
                                   absl::Span<const float> values) {
  const Ops::AdamWTensors& tensors = parameters_[index];
  FERRY_RETURN_IF_ERROR(engine.CopyFromHost(tensors.master, values.data(),
                                            values.size() * sizeof(float),
                                            ops_->stream()));
  return ops_->Round(tensors.weights, tensors.master);
}

absl::Status Optimizer::Update() {
  FERRY_RETURN_IF_ERROR(ops_->Increment(step_));
  FERRY_RETURN_IF_ERROR(ops_->Magnitude(gradient_norm_, all_gradients_));
  for (const Ops::AdamWTensors& tensors : parameters_) {
    // Gains and biases do not decay.
    const float decay = tensors.weights.shape().size() == 2 ? 0.1F : 0;
    FERRY_RETURN_IF_ERROR(
        ops_->AdamW(tensors, gradient_norm_, step_, learning_rate_, decay));
  }
  return absl::OkStatus();
}

}  // namespace ferry::trainer
