// The training loop. The host only queues work: it never waits for the step
// that it has just queued, so the GPU always has work queued.

#include "ferry/tools/trainer/train.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/loader/pinned_staging.h"
#include "ferry/loader/token_loader.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/runtime/readback/delayed_handler.h"
#include "ferry/tools/trainer/ops.h"
#include "ferry/tools/trainer/optimizer.h"

namespace ferry::trainer {
namespace {

absl::StatusOr<std::unique_ptr<TokenLoader>> StartLoader(
    Runtime& runtime, std::shared_ptr<const TokenSource> data,
    const TrainOptions& options) {
  TokenLoader::Options loading = runtime.options().token_loader;
  loading.batch_size.tokens = options.model.batch * options.model.length;
  loading.batch_size.sequence_length = options.model.length;
  if (options.shuffle) {
    loading.plan.shuffle_seed = options.seed;
    loading.plan.shuffle_block = options.model.length;
  }
  FERRY_ASSIGN_OR_RETURN(PinnedStaging* const staging, runtime.staging());
  return TokenLoader::Create(*staging, std::move(data), std::move(loading));
}

absl::StatusOr<Work> Capture(const TrainOptions& options, Stream& stream,
                             const Work& step) {
  // A graph has memory of its own, so what the earlier steps used goes back.
  FERRY_RETURN_IF_ERROR(stream.Synchronize());
  FERRY_RETURN_IF_ERROR(stream.device().TrimMemory());
  absl::StatusOr<Work> replay = options.capture(stream, step);
  FERRY_RETURN_IF_ERROR(
      Annotate(replay.status(), "cannot run the step as a graph"));
  return replay;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Runtime>> CreateRuntime(
    RuntimeOptions config, const ModelOptions& model,
    std::shared_ptr<Device> device) {
  if (config.staging.fields.empty()) {
    config.staging.fields = TokenFields(model.batch * model.length);
  }
  return Runtime::Create(config, {.device = std::move(device)});
}

absl::Status Train(Runtime& runtime, std::shared_ptr<const TokenSource> data,
                   const TrainOptions& options,
                   absl::FunctionRef<bool(const StepMetrics&)> on_step) {
  TransferEngine& engine = runtime.engine();
  FERRY_ASSIGN_OR_RETURN(const std::unique_ptr<TokenLoader> loader,
                         StartLoader(runtime, std::move(data), options));
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Stream> stream,
                         runtime.device().CreateStream({.name = "compute"}));
  FERRY_ASSIGN_OR_RETURN(Ops ops, Ops::Create(engine.allocator(), *stream));
  FERRY_ASSIGN_OR_RETURN(
      Model model,
      Model::Create(engine, ops, runtime.saved_tensors(), options.model));
  FERRY_ASSIGN_OR_RETURN(Optimizer optimizer,
                         options.offload_optimizer
                             ? Optimizer::CreateOffloaded(engine, ops, model,
                                                          options.learning_rate)
                             : Optimizer::Create(runtime.buffers(), ops, model,
                                                 options.learning_rate));
  for (size_t i = 0; i < model.parameters().size(); ++i) {
    FERRY_RETURN_IF_ERROR(optimizer.SetWeights(
        engine, i, InitialValues(options.model, i, options.seed)));
  }

  // Every batch lands at the same addresses, which is what a graph needs.
  const Dims shape = {options.model.batch, options.model.length};
  FERRY_ASSIGN_OR_RETURN(const Tensor inputs, ops.Empty(DType::kInt32, shape));
  FERRY_ASSIGN_OR_RETURN(const Tensor targets, ops.Empty(DType::kInt64, shape));
  const std::vector<Destination> addresses = {{kInputsField, inputs},
                                              {kTargetsField, targets}};

  Work compute = [&]() -> absl::Status {
    FERRY_RETURN_IF_ERROR(model.ComputeGradients(inputs, targets));
    return optimizer.Update();
  };

  bool go_on = true;
  const auto deliver = [&](StepResult& result) -> absl::Status {
    StepMetrics metrics{.step = result.tag};
    FERRY_ASSIGN_OR_RETURN(metrics.loss, result.values.GetScalar("loss"));
    FERRY_ASSIGN_OR_RETURN(metrics.gradient_norm,
                           result.values.GetScalar("gradient_norm"));
    if (!on_step(metrics)) go_on = false;
    return absl::OkStatus();
  };

  for (int64_t step = 1; step <= options.steps && go_on; ++step) {
    if (options.capture && step == options.warmup_steps + 1) {
      FERRY_ASSIGN_OR_RETURN(compute, Capture(options, *stream, compute));
    }
    FERRY_RETURN_IF_ERROR(loader->Next(*stream, addresses).status());
    FERRY_RETURN_IF_ERROR(compute());
    NamedValues values;
    values.Add("loss", model.loss());
    values.Add("gradient_norm", optimizer.gradient_norm());
    FERRY_RETURN_IF_ERROR(
        runtime.readback().Step(*stream, std::move(values), deliver, step));
  }
  return runtime.readback().Flush(deliver);
}

}  // namespace ferry::trainer
