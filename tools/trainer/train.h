#ifndef FERRY_TOOLS_TRAINER_TRAIN_H_
#define FERRY_TOOLS_TRAINER_TRAIN_H_

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/loader/token_source.h"
#include "ferry/runtime/runtime.h"
#include "ferry/tools/trainer/graph.h"
#include "ferry/tools/trainer/model.h"

namespace ferry::trainer {

struct TrainOptions {
  ModelOptions model;
  int64_t steps = 300;
  float learning_rate = 3e-3F;
  uint64_t seed = 1;  // Seeds the weights and the shuffle.
  bool shuffle = true;
  bool offload_optimizer = false;
  // If set, for example to CaptureCudaGraph, the step is captured once and
  // replayed.
  std::function<absl::StatusOr<Work>(Stream&, const Work&)> capture;
  // The steps that run before the capture, for Ferry to plan from.
  int64_t warmup_steps = 0;
};

struct StepMetrics {
  int64_t step = 0;  // From 1.
  double loss = 0;
  double gradient_norm = 0;
};

// Adds a token batch's staging fields, unless `config` already has fields.
absl::StatusOr<std::unique_ptr<Runtime>> CreateRuntime(
    RuntimeOptions config, const ModelOptions& model,
    std::shared_ptr<Device> device);

// Trains a new model on `data`. `on_step` gets each step's metrics in order,
// `readback.lag` steps late. Once it returns false no further step starts; the
// metrics of those already queued still arrive. Blocks until all have.
absl::Status Train(Runtime& runtime, std::shared_ptr<const TokenSource> data,
                   const TrainOptions& options,
                   absl::FunctionRef<bool(const StepMetrics&)> on_step);

}  // namespace ferry::trainer

#endif  // FERRY_TOOLS_TRAINER_TRAIN_H_
