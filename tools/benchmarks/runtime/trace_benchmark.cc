// What seeing a run costs the host: a small step with the trace off and on, the
// hook that remains when it is off, and one reading of the statistics.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/log/absl_check.h"
#include "absl/status/status.h"
#include "benchmark/benchmark.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/runtime/proto/stats.pb.h"
#include "ferry/runtime/runtime.h"

namespace ferry {
namespace {

constexpr char kConfig[] = R"pb(
  loader { fields { name: "tokens" max_elements: 1024 } }
  readback { lag: 4 }
  saved_tensors { device_budget: "0" }
)pb";

// Uploads 4 KiB, offloads it, restores it and reads it back.
absl::Status Step(Runtime& runtime, const std::vector<int32_t>& tokens,
                  Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(PinnedStaging * staging, runtime.staging());
  SavedTensor saved;
  {
    FERRY_ASSIGN_OR_RETURN(
        const Batch batch,
        staging->Upload({HostField::Of("tokens", tokens)}, stream));
    FERRY_ASSIGN_OR_RETURN(saved,
                           runtime.saved_tensors().Pack(batch[0], stream));
  }
  FERRY_RETURN_IF_ERROR(runtime.saved_tensors().Settle(stream));
  FERRY_ASSIGN_OR_RETURN(const Tensor restored,
                         SavedTensors::Unpack(saved, stream));
  return runtime.readback().Step(stream, restored,
                                 [](StepResult&) { return absl::OkStatus(); });
}

absl::Status RunSteps(benchmark::State& state, const char* trace) {
  FERRY_ASSIGN_OR_RETURN(const auto runtime,
                         Runtime::Create(std::string(kConfig) + trace));
  FERRY_ASSIGN_OR_RETURN(const auto stream, runtime->device().CreateStream());
  const std::vector<int32_t> tokens(1024);
  constexpr int kWarmUp = 32;
  for (int i = 0; i < kWarmUp; ++i) {
    FERRY_RETURN_IF_ERROR(Step(*runtime, tokens, *stream));
  }
  while (state.KeepRunning()) {
    FERRY_RETURN_IF_ERROR(Step(*runtime, tokens, *stream));
  }
  const TraceStats events = runtime->stats().trace();
  state.counters["events_a_step"] =
      static_cast<double>(events.events() + events.dropped_events()) /
      (kWarmUp + state.iterations());
  state.SetLabel(runtime->device().name());
  return absl::OkStatus();
}

void SmallStep(benchmark::State& state, const char* trace) {
  ABSL_CHECK_OK(RunSteps(state, trace));
}
BENCHMARK_CAPTURE(SmallStep, trace_off, "")->UseRealTime();
BENCHMARK_CAPTURE(SmallStep, trace_on,
                  "trace { path: '/dev/null' buffer_size: '1MiB' }")
    ->UseRealTime();

void HookWithTraceOff(benchmark::State& state) {
  TraceSink* sink = nullptr;
  for (auto _ : state) {
    benchmark::DoNotOptimize(sink);
    const TraceRange range(sink, "hook");
  }
}
BENCHMARK(HookWithTraceOff);

void Summary(benchmark::State& state) {
  const auto runtime = Runtime::Create(kConfig);
  ABSL_CHECK_OK(runtime.status());
  for (auto _ : state) benchmark::DoNotOptimize((*runtime)->Summary());
}
BENCHMARK(Summary);

}  // namespace
}  // namespace ferry
