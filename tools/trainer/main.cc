// Ferry's reference trainer. Read on in train.cc, model.cc and layers.cc.

#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/open.h"
#include "ferry/runtime/runtime.h"
#include "ferry/tools/trainer/data.h"
#include "ferry/tools/trainer/flags.h"
#include "ferry/tools/trainer/interrupt.h"
#include "ferry/tools/trainer/model.h"
#include "ferry/tools/trainer/report.h"
#include "ferry/tools/trainer/train.h"

namespace ferry::trainer {
namespace {

// `bazel run` starts programs in a folder of its own.
absl::Status ReturnToUsersFolder() {
  const char* folder = std::getenv("BUILD_WORKING_DIRECTORY");
  if (folder == nullptr || chdir(folder) == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, absl::StrCat("cannot enter ", folder));
}

// A GPU allocation fails cleanly, but Linux overcommits host memory and then
// kills the process, so check up front that the model fits.
absl::Status CheckFitsOnHost(const Device& device, const ModelOptions& model) {
  if (device.kind() != DeviceKind::kHost) return absl::OkStatus();
  // This lower bound counts each weight, its gradient and three optimizer
  // values, plus each token's logits and the activations that cannot be
  // recomputed.
  const size_t per_token =
      model.vocabulary +
      model.layers * (10 * model.width + model.heads * model.length);
  const size_t per_step =
      CheckedMul(per_token, model.batch * model.length).value_or(kMaxBytes);
  const size_t needed =
      sizeof(float) * (5 * CountWeights(ParameterSpecs(model)) + per_step);
  FERRY_ASSIGN_OR_RETURN(const DeviceMemoryInfo memory, device.QueryMemory());
  if (needed <= memory.total_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the model needs at least ", FormatBytes(needed), ", but the host has ",
      FormatBytes(memory.total_bytes),
      "; lower --layers, --width, --batch_size or --sequence_length"));
}

absl::StatusOr<std::unique_ptr<Runtime>> StartRuntime(const Flags& flags) {
  FERRY_ASSIGN_OR_RETURN(
      const RuntimeOptions config,
      flags.config.empty() ? ParseConfig("") : LoadConfig(flags.config));
  std::string why_host;
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         OpenDevice(flags.device, &why_host));
  absl::PrintF("Device: %s%s\n", device->name(),
               why_host.empty() ? "" : absl::StrCat(" (", why_host, ")"));
  FERRY_RETURN_IF_ERROR(CheckFitsOnHost(*device, flags.train.model));
  return CreateRuntime(config, flags.train.model, device);
}

// Ferry plans a graph's moves from earlier steps. With six, it has also seen
// how well each tensor compresses.
int64_t WarmupSteps(Runtime& runtime) {
  const SavedTensors::Options& saved = runtime.saved_tensors().options();
  const bool may_move = saved.device_budget != kUnlimited ||
                        saved.memory_limit.is_set() || !saved.rules.empty();
  return may_move && runtime.device().kind() == DeviceKind::kCuda ? 6 : 0;
}

absl::Status Run(int argc, char** argv) {
  FERRY_RETURN_IF_ERROR(ReturnToUsersFolder());
  FERRY_ASSIGN_OR_RETURN(Flags flags, ParseFlags(argc, argv));
  CatchInterrupts();
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<const TokenSource> data,
                         OpenData(flags.data));
  ModelOptions& model = flags.train.model;
  model.vocabulary = data->vocab_size();
  if (!flags.report.empty()) {
    FERRY_RETURN_IF_ERROR(Report::CheckWritable(flags.report));
  }
  FERRY_ASSIGN_OR_RETURN(const std::unique_ptr<Runtime> runtime,
                         StartRuntime(flags));
  flags.train.warmup_steps = WarmupSteps(*runtime);

  const size_t weights = CountWeights(ParameterSpecs(model));
  absl::PrintF(
      "Data:   %s, %d tokens\n"
      "Model:  %d layers of width %d, vocabulary %d, %.2fM parameters; "
      "%d x %d tokens a step\n\n",
      flags.data.patterns.empty() ? "the repository's text" : data->name(),
      data->tokens(), model.layers, model.width, model.vocabulary,
      static_cast<double>(weights) / 1e6, model.batch, model.length);
  std::fflush(stdout);

  Report report(*runtime, flags.train);
  absl::Status divergence;
  absl::Status status =
      Train(*runtime, data, flags.train, [&](const StepMetrics& metrics) {
        report.Add(metrics);
        if (!std::isfinite(metrics.loss)) {
          divergence.Update(absl::AbortedError(
              absl::StrCat("the loss of step ", metrics.step,
                           " is not finite; lower --learning_rate")));
        }
        return divergence.ok() && CaughtSignal() == 0;
      });
  status.Update(divergence);

  // A run that failed or was stopped still reports the steps that it made.
  if (report.empty()) return status;
  report.PrintSummary();
  if (!flags.report.empty()) status.Update(report.Write(flags.report));
  return status;
}

}  // namespace
}  // namespace ferry::trainer

int main(int argc, char** argv) {
  const absl::Status status = ferry::trainer::Run(argc, argv);
  std::fflush(stdout);
  if (!status.ok()) {
    absl::FPrintF(stderr, "trainer: %s\n", status.message());
    return 1;
  }
  if (const int signal = ferry::trainer::CaughtSignal(); signal != 0) {
    absl::FPrintF(stderr, "trainer: interrupted\n");
    return 128 + signal;
  }
  return 0;
}
