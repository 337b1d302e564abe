#include "ferry/tools/trainer/optimizer.h"

#include <cstddef>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::trainer {

absl::StatusOr<Optimizer> Optimizer::WithoutState(Ops& ops, const Model& model,
                                                  float learning_rate) {
  Optimizer optimizer(ops, learning_rate);
  optimizer.all_gradients_ = model.all_gradients();
  FERRY_ASSIGN_OR_RETURN(optimizer.gradient_norm_,
                         ops.Empty(DType::kFloat32, {}));
  FERRY_ASSIGN_OR_RETURN(optimizer.step_, ops.Zeros(DType::kInt32, {}));
  for (const Parameter& parameter : model.parameters()) {
    optimizer.parameters_.push_back({parameter.weights, parameter.gradient});
  }
  return optimizer;
}

absl::StatusOr<Optimizer> Optimizer::Create(BufferRegistry& buffers, Ops& ops,
                                            const Model& model,
                                            float learning_rate) {
  FERRY_ASSIGN_OR_RETURN(Optimizer optimizer,
                         WithoutState(ops, model, learning_rate));
  FERRY_ASSIGN_OR_RETURN(
      const std::shared_ptr<MemoryBuffer> buffer,
      buffers.Allocate({.name = "optimizer",
                        .numel = 3 * model.all_gradients().numel(),
                        .dtype = DType::kFloat32},
                       ops.stream()));
  FERRY_RETURN_IF_ERROR(
      ops.stream().Fill(buffer->data().data(), 0, buffer->data().nbytes()));
  for (Ops::AdamWTensors& tensors : optimizer.parameters_) {
    for (Tensor* state : {&tensors.master, &tensors.mean, &tensors.variance}) {
      FERRY_ASSIGN_OR_RETURN(
          const BufferView view,
          buffer->Allocate(tensors.weights.shape(), ops.stream()));
      FERRY_ASSIGN_OR_RETURN(*state, view.tensor());
    }
  }
  return optimizer;
}

absl::StatusOr<Optimizer> Optimizer::CreateOffloaded(TransferEngine& engine,
                                                     Ops& ops,
                                                     const Model& model,
                                                     float learning_rate) {
  FERRY_ASSIGN_OR_RETURN(Optimizer optimizer,
                         WithoutState(ops, model, learning_rate));
  FERRY_ASSIGN_OR_RETURN(
      optimizer.offloaded_,
      OptimizerState::Create(
          engine, {.expected_bytes = 3 * model.all_gradients().nbytes()}));
  for (const Ops::AdamWTensors& tensors : optimizer.parameters_) {
    FERRY_RETURN_IF_ERROR(
        optimizer.offloaded_->Add(3 * tensors.gradient.nbytes()).status());
  }
  return optimizer;
}

absl::Status Optimizer::ForEach(absl::Span<const size_t> indices, Work work) {
  if (offloaded_ == nullptr) {
    for (const size_t index : indices)
      FERRY_RETURN_IF_ERROR(work(parameters_[index]));
    return absl::OkStatus();
  }
  return offloaded_->Update(
      indices, ops_->stream(),
      [&](size_t index, const Tensor& bytes) -> absl::Status {
        Ops::AdamWTensors tensors = parameters_[index];
        size_t offset = bytes.offset();
        for (Tensor* state :
             {&tensors.master, &tensors.mean, &tensors.variance}) {
          FERRY_ASSIGN_OR_RETURN(
              *state,
              Tensor::View(bytes.storage(), tensors.gradient.layout(), offset));
          offset += state->nbytes();
        }
        return work(tensors);
      });
}

absl::Status Optimizer::SetWeights(TransferEngine& engine, size_t index,
                                   absl::Span<const float> values) {
  return ForEach({index}, [&](const Ops::AdamWTensors& tensors) {
    FERRY_RETURN_IF_ERROR(engine.CopyFromHost(tensors.master, values.data(),
                                              values.size() * sizeof(float),
                                              ops_->stream()));
    return ops_->Round(tensors.weights, tensors.master);
  });
}

absl::Status Optimizer::Update() {
  FERRY_RETURN_IF_ERROR(ops_->Increment(step_));
  FERRY_RETURN_IF_ERROR(ops_->Magnitude(gradient_norm_, all_gradients_));
  std::vector<size_t> all(parameters_.size());
  std::iota(all.begin(), all.end(), 0);
  return ForEach(all, [&](const Ops::AdamWTensors& tensors) {
    // Gains and biases do not decay.
    const float decay = tensors.weights.shape().size() == 2 ? 0.1F : 0;
    return ops_->AdamW(tensors, gradient_norm_, step_, learning_rate_, decay);
  });
}

}  // namespace ferry::trainer
