#include "ferry/runtime/runtime.h"

#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/memory/device/open.h"
#include "ferry/runtime/io/files.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/profile.h"
#include "ferry/runtime/proto/stats.pb.h"
#include "ferry/runtime/rank.h"
#include "ferry/runtime/stats/explain.h"
#include "ferry/runtime/stats/recent_window.h"
#include "ferry/runtime/stats/stats_collection.h"
#include "ferry/runtime/trace/memory_sampler.h"
#include "ferry/runtime/trace/nvtx_sink.h"
#include "ferry/runtime/trace/trace_recorder.h"

namespace ferry {
namespace {

// A path that cannot be written fails now, and not at the end of the run.
absl::StatusOr<std::string> PrepareOutput(absl::string_view field,
                                          const std::string& path,
                                          std::optional<int> rank) {
  if (path.empty()) return path;
  absl::StatusOr<std::string> prepared =
      internal::PrepareToWrite(internal::PathForRank(path, rank));
  if (!prepared.ok()) return Annotate(prepared.status(), field);
  return prepared;
}

void ReportAtShutdown(absl::string_view what, const absl::Status& status) {
  if (status.ok()) return;
  absl::FPrintF(stderr, "ferry: no %s was written: %s\n", what,
                status.message());
}

internal::TimeSpent ReadTotals(TransferEngine& engine, int64_t elapsed_ns) {
  return {.elapsed_ns = elapsed_ns,
          .device = engine.timeline().AllTotals(),
          .host = engine.host_clock().totals()};
}

}  // namespace

struct Runtime::State {
  // The sink that the engine is to use; may be null.
  absl::StatusOr<std::shared_ptr<TraceSink>> StartTrace();

  RuntimeOptions options;
  std::optional<int> rank;
  int64_t start_ns = 0;
  // The engine samples into it, and may outlive the rest.
  std::shared_ptr<internal::RecentWindow> window =
      std::make_shared<internal::RecentWindow>();

  std::string trace_path;
  std::string profile_path;
  std::shared_ptr<internal::TraceRecorder> recorder;
  std::shared_ptr<internal::MemorySampler> sampler;  // Null without a sink.

  std::shared_ptr<TransferEngine> engine;
  internal::ComponentSets sets;
  std::shared_ptr<PinnedStaging> staging;  // Null without fields.
  std::shared_ptr<DelayedDeviceHostHandler> readback;
  std::shared_ptr<SavedTensors> saved_tensors;
  std::unique_ptr<BufferRegistry> buffers;
  std::unique_ptr<Residency> residency;
  // Whether Create succeeded, so that there is a run to write about.
  bool started = false;
};

absl::StatusOr<std::shared_ptr<TraceSink>> Runtime::State::StartTrace() {
  const TraceOptions& trace = options.trace;
  std::shared_ptr<TraceSink> sink = options.engine.trace;
  if (sink != nullptr && !trace.path.empty()) {
    return absl::InvalidArgumentError(
        "both trace.path and the engine's own trace sink are set; choose one");
  }
  FERRY_ASSIGN_OR_RETURN(trace_path,
                         PrepareOutput("trace.path", trace.path, rank));
  FERRY_ASSIGN_OR_RETURN(profile_path, PrepareOutput("trace.profile_path",
                                                     trace.profile_path, rank));
  if (!trace_path.empty()) {
    if (!profile_path.empty() &&
        internal::WouldOverwrite(trace_path, profile_path)) {
      return absl::InvalidArgumentError(
          absl::StrCat("trace.path and trace.profile_path are both ",
                       trace_path, "; name another file for one of them"));
    }
    recorder = std::make_shared<internal::TraceRecorder>(trace.buffer_size);
    sink = recorder;
  }
  if (sink != nullptr) {
    sampler = std::make_shared<internal::MemorySampler>(std::move(sink));
    sink = sampler;
  }
  if (trace.nvtx) return internal::NewNvtxSink(std::move(sink));
  return sink;
}

absl::StatusOr<std::unique_ptr<Runtime>> Runtime::Create(
    absl::string_view config, const RuntimeEnvironment& environment) {
  FERRY_ASSIGN_OR_RETURN(const RuntimeOptions options, ParseConfig(config));
  return Create(options, environment);
}

absl::StatusOr<std::unique_ptr<Runtime>> Runtime::Create(
    const RuntimeConfig& config, const RuntimeEnvironment& environment) {
  FERRY_ASSIGN_OR_RETURN(const RuntimeOptions options,
                         OptionsFromConfig(config));
  return Create(options, environment);
}

absl::StatusOr<std::unique_ptr<Runtime>> Runtime::CreateFromFile(
    const std::string& path, const RuntimeEnvironment& environment) {
  FERRY_ASSIGN_OR_RETURN(const RuntimeOptions options, LoadConfig(path));
  return Create(options, environment);
}

absl::StatusOr<std::unique_ptr<Runtime>> Runtime::Create(
    const RuntimeOptions& options, const RuntimeEnvironment& environment) {
  std::unique_ptr<Runtime> runtime(new Runtime(std::make_unique<State>()));
  State& state = *runtime->state_;
  state.options = options;
  state.rank = environment.rank.has_value() ? environment.rank
                                            : internal::LauncherRank();
  if (state.rank.value_or(0) < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the rank is ", *state.rank, "; ranks count from 0"));
  }

  std::shared_ptr<Device> device = environment.device;
  if (device == nullptr) {
    FERRY_ASSIGN_OR_RETURN(device, OpenDevice("auto"));
  }
  if (environment.allocator != nullptr) {
    state.options.engine.allocator = environment.allocator;
  }
  TransferEngine::Options engine = state.options.engine;
  FERRY_ASSIGN_OR_RETURN(engine.trace, state.StartTrace());
  FERRY_ASSIGN_OR_RETURN(state.engine,
                         TransferEngine::Create(std::move(device), engine));

  if (!options.staging.fields.empty()) {
    FERRY_ASSIGN_OR_RETURN(state.staging, runtime->NewStaging(options.staging));
  }
  FERRY_ASSIGN_OR_RETURN(state.readback,
                         runtime->NewReadback(options.readback));
  FERRY_ASSIGN_OR_RETURN(state.saved_tensors,
                         runtime->NewSavedTensors(options.saved_tensors));
  FERRY_ASSIGN_OR_RETURN(
      state.buffers, BufferRegistry::Create(*state.engine, options.buffers));
  FERRY_ASSIGN_OR_RETURN(state.residency,
                         Residency::Create(*state.engine, options.residency));
  if (state.sampler != nullptr) {
    state.sampler->Start(*state.engine, *state.residency);
  }
  state.start_ns = MonotonicNanos();
  state.engine->host_clock().SampleEvery(
      internal::RecentWindow::kSampleEveryNanos,
      [&engine = *state.engine, window = state.window,
       start_ns = state.start_ns](int64_t now_ns) {
        // In a forked child the locks may never be released.
        if (engine.device().InForkedChild()) return;
        window->Sample(ReadTotals(engine, now_ns - start_ns));
      });
  state.started = true;
  return runtime;
}

Runtime::Runtime(std::unique_ptr<State> state) : state_(std::move(state)) {}

Runtime::~Runtime() {
  // A forked child's copy of the run would overwrite the parent's files.
  if (!state_->started || device().InForkedChild()) return;
  if (!state_->profile_path.empty()) {
    ReportAtShutdown("profile", WriteProfile());
  }
  if (!state_->trace_path.empty()) ReportAtShutdown("trace", WriteTrace());
  // The engine, and so its sink, may outlive the rest.
  if (state_->sampler != nullptr) state_->sampler->Stop();
}

Device& Runtime::device() const { return state_->engine->device(); }
TransferEngine& Runtime::engine() const { return *state_->engine; }
BufferRegistry& Runtime::buffers() const { return *state_->buffers; }
Residency& Runtime::residency() const { return *state_->residency; }
SavedTensors& Runtime::saved_tensors() const { return *state_->saved_tensors; }
const RuntimeOptions& Runtime::options() const { return state_->options; }

DelayedDeviceHostHandler& Runtime::readback() const {
  return *state_->readback;
}

absl::StatusOr<PinnedStaging*> Runtime::staging() const {
  if (state_->staging == nullptr) {
    return absl::FailedPreconditionError(
        "the config has no loader.fields; add them, or call NewStagingFor");
  }
  return state_->staging.get();
}

absl::StatusOr<std::shared_ptr<PinnedStaging>> Runtime::NewStaging(
    const PinnedStaging::Options& options) {
  FERRY_ASSIGN_OR_RETURN(auto made, PinnedStaging::Create(engine(), options));
  return state_->sets.stagings.Adopt(std::move(made));
}

std::shared_ptr<internal::BatchUploader> Runtime::NewUploader() {
  return state_->sets.uploaders.Adopt(
      std::make_unique<internal::BatchUploader>(engine()));
}

absl::StatusOr<std::shared_ptr<PinnedStaging>> Runtime::NewStagingFor(
    std::vector<FieldSpec> fields) {
  PinnedStaging::Options staging = options().staging;
  staging.fields = std::move(fields);
  return NewStaging(staging);
}

absl::StatusOr<std::shared_ptr<DelayedDeviceHostHandler>> Runtime::NewReadback(
    const DelayedDeviceHostHandler::Options& options) {
  FERRY_ASSIGN_OR_RETURN(auto made,
                         DelayedDeviceHostHandler::Create(engine(), options));
  return state_->sets.readbacks.Adopt(std::move(made));
}

absl::StatusOr<std::shared_ptr<SavedTensors>> Runtime::NewSavedTensors(
    const SavedTensors::Options& options) {
  FERRY_ASSIGN_OR_RETURN(auto made, SavedTensors::Create(engine(), options));
  return state_->sets.policies.Adopt(std::move(made));
}

RuntimeStats Runtime::stats() const {
  const int64_t start_ns = state_->start_ns;
  const internal::TimeSpent run =
      ReadTotals(engine(), MonotonicNanos() - start_ns);
  const internal::TimeSpent recent = state_->window->Recent(
      run, engine().host_clock().last_end_ns() - start_ns);
  return internal::CollectStats({.options = state_->options,
                                 .engine = *state_->engine,
                                 .sets = state_->sets,
                                 .buffers = *state_->buffers,
                                 .residency = *state_->residency,
                                 .recorder = state_->recorder.get(),
                                 .run = run,
                                 .recent = recent});
}

std::string Runtime::StatsJson() const {
  return internal::MessageToJson(stats());
}

std::string Runtime::Summary() const { return internal::Summarize(stats()); }

std::vector<std::string> Runtime::Advice() const {
  std::vector<std::string> advice;
  for (internal::Recommendation& entry : internal::Recommend(stats())) {
    advice.push_back(std::move(entry.text));
  }
  return advice;
}

void Runtime::ResetPeaks() {
  engine().pinned_pool().ResetPeaks();
  engine().allocator().ResetPeak();
  state_->sets.ResetPeaks();
  state_->residency->ResetPeaks();
}

absl::Status Runtime::WriteTrace(const std::string& path) const {
  if (state_->recorder == nullptr) {
    return absl::FailedPreconditionError(
        "no timeline was kept; set trace.path in the config");
  }
  if (device().InForkedChild()) return device().health();
  engine().timeline().Collect();
  state_->sampler->Sample();
  std::string process = "Ferry on " + device().name();
  if (state_->rank.has_value()) {
    absl::StrAppend(&process, ", rank ", *state_->rank);
  }
  return internal::WriteFile(path.empty()
                                 ? state_->trace_path
                                 : internal::PathForRank(path, state_->rank),
                             state_->recorder->ToJson(process));
}

absl::Status Runtime::WriteProfile(const std::string& path) const {
  if (path.empty() && state_->profile_path.empty()) {
    return absl::FailedPreconditionError(
        "the profile has no path; pass one, or set trace.profile_path");
  }
  FERRY_RETURN_IF_ERROR(device().health());
  FERRY_ASSIGN_OR_RETURN(StepProfile step, saved_tensors().Profile());
  return internal::WriteFile(
      path.empty() ? state_->profile_path
                   : internal::PathForRank(path, state_->rank),
      internal::SerializeProfile(
          {std::move(step), device().name(), options()}));
}

}  // namespace ferry
