#ifndef FERRY_TOOLS_TRAINER_OPTIMIZER_H_
#define FERRY_TOOLS_TRAINER_OPTIMIZER_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/buffers/buffer_registry.h"
#include "ferry/memory/residency/optimizer_state.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/tools/trainer/model.h"
#include "ferry/tools/trainer/ops.h"

namespace ferry::trainer {

// AdamW on float32 master weights, with gradient clipping and a warm-up; see
// kernels/formulas.h. Its state lies in the registry's buffer "optimizer", or
// is offloaded, as one group for each parameter.
class Optimizer {
 public:
  // `ops` must outlive the optimizer.
  static absl::StatusOr<Optimizer> Create(BufferRegistry& buffers, Ops& ops,
                                          const Model& model,
                                          float learning_rate);
  static absl::StatusOr<Optimizer> CreateOffloaded(TransferEngine& engine,
                                                   Ops& ops, const Model& model,
                                                   float learning_rate);

  // Sets the weights of parameter `index`. Blocks until `values` has been read.
  absl::Status SetWeights(TransferEngine& engine, size_t index,
                          absl::Span<const float> values);

  // Queues an update from the model's gradients. Does not block.
  absl::Status Update();

  // The gradient norm of the last update, before clipping.
  const Tensor& gradient_norm() const { return gradient_norm_; }

 private:
  Optimizer(Ops& ops, float learning_rate)
      : ops_(&ops), learning_rate_(learning_rate) {}

  static absl::StatusOr<Optimizer> WithoutState(Ops& ops, const Model& model,
                                                float learning_rate);

  // Calls `work` for each of the parameters, with its state on the device.
  using Work = absl::FunctionRef<absl::Status(const Ops::AdamWTensors&)>;
  absl::Status ForEach(absl::Span<const size_t> indices, Work work);

  Ops* ops_;
  float learning_rate_;
  std::vector<Ops::AdamWTensors> parameters_;
  std::unique_ptr<OptimizerState> offloaded_;  // Null if the state is resident.
  Tensor all_gradients_;
  Tensor gradient_norm_;
  Tensor step_;
};

}  // namespace ferry::trainer

#endif  // FERRY_TOOLS_TRAINER_OPTIMIZER_H_
