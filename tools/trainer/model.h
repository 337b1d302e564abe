#ifndef FERRY_TOOLS_TRAINER_MODEL_H_
#define FERRY_TOOLS_TRAINER_MODEL_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/memory/buffers/param_and_grad_buffer.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/tools/trainer/layers.h"
#include "ferry/tools/trainer/ops.h"

namespace ferry::trainer {

struct ModelOptions {
  int64_t layers = 2;
  int64_t width = 96;  // A multiple of `heads`.
  int64_t heads = 4;
  int64_t vocabulary = 256;
  int64_t length = 64;  // Tokens in a sequence.
  int64_t batch = 8;    // Sequences in a step.
  // Whether Ferry may recompute the results of norms, GELU and softmax.
  bool recompute = false;
};

// The name and shape of each parameter, and their total number of elements.
std::vector<ParamSpec> ParameterSpecs(const ModelOptions& options);
size_t CountWeights(absl::Span<const ParamSpec> specs);

// GPT-2's starting values for parameter `index`. The same on every machine.
std::vector<float> InitialValues(const ModelOptions& options, size_t index,
                                 uint64_t seed);

// GPT-2's architecture, with its weights and gradients in two flat buffers.
class Model {
 public:
  // The weights start as zeros. `ops` and `policy` must outlive the model.
  static absl::StatusOr<Model> Create(TransferEngine& engine, Ops& ops,
                                      SavedTensors& policy,
                                      const ModelOptions& options);

  // Queues forward and backward for int32 inputs and int64 targets, both
  // [batch, length]. Overwrites loss() and the gradients. Does not block.
  absl::Status ComputeGradients(const Tensor& inputs, const Tensor& targets);

  // In the order of ParameterSpecs.
  absl::Span<const Parameter> parameters() const { return parameters_; }
  const Tensor& all_gradients() const { return buffers_->grads().data(); }
  const Tensor& loss() const { return loss_; }

 private:
  Model(Ops& ops, SavedTensors& policy, const ModelOptions& options)
      : ops_(&ops), policy_(&policy), options_(options) {}

  Ops* ops_;
  SavedTensors* policy_;
  ModelOptions options_;
  std::unique_ptr<ParamAndGradBuffer> buffers_;
  std::vector<Parameter> parameters_;
  Tensor ones_;
  Tensor loss_;
};

}  // namespace ferry::trainer

#endif  // FERRY_TOOLS_TRAINER_MODEL_H_
