#include "ferry/autograd_hooks/reporter.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"

namespace ferry::internal {
namespace {

// Every trainer holds its batch, and the tensors of the layer that it is in.
constexpr size_t kNotableHeldEntries = 8;
constexpr size_t kNotableHeldBytes = 32 * kMiB;

}  // namespace

SavedTensors::Stats Reporter::Stats(const SaveCounts& counts,
                                    Observer& observer,
                                    const Learner& learner) const {
  // What cannot be read now stays pending, and fails the next step's first
  // save.
  observer.Collect().IgnoreError();
  const uint64_t resident = counts.resident.value();
  const uint64_t passed_through = counts.passed_through.value();
  const StepTracker& tracker = learner.tracker();
  const MemoryMeter& meter = learner.meter();
  const auto [forward_ns, step_ns] = tracker.last() != nullptr
                                         ? tracker.last()->ForwardAndStepNanos()
                                         : std::pair<int64_t, int64_t>();
  size_t need = 0;
  for (const std::shared_ptr<KnownStep>& kind : tracker.kinds()) {
    if (kind->memory().empty()) continue;
    const size_t saved = kind->total_bytes();
    need = std::max(need, saved + kind->memory().Bound(saved, {}));
  }
  Timeline& timeline = engine_.timeline();
  return {.saves = managed_saves_ + resident + passed_through,
          .resident_hits = resident,
          .passed_through = passed_through,
          .live_bytes = ledger_.live,
          .retained_bytes = ledger_.device_plain,
          .device_coded_bytes = ledger_.device_coded,
          .host_bytes = ledger_.host_plain,
          .host_coded_bytes = ledger_.host_coded,
          .peak_live_bytes = ledger_.peak_live,
          .peak_device_bytes = ledger_.peak_managed,
          .peak_excess_bytes = ledger_.peak_excess,
          .peak_held_bytes = ledger_.peak_held,
          .peak_host_bytes = ledger_.peak_host,
          .cpu_copies = ledger_.offloads,
          .offloaded_bytes = ledger_.offloaded_bytes,
          .restored_bytes = ledger_.restored_bytes,
          .prefetches = ledger_.prefetches,
          .demand_fetches = ledger_.demand_fetches,
          .postponed_moves = ledger_.postponed,
          .codec_input_bytes = ledger_.codec_input_bytes,
          .codec_output_bytes = ledger_.codec_output_bytes,
          .spilled_bytes = observer.spilled_bytes(),
          .recomputed_bytes = ledger_.recomputed_bytes,
          .steps = tracker.steps_ended(),
          .planned_steps = tracker.steps_recognised(),
          .offload_wait_ns = timeline.totals(kOffloadWaitTrack).nanos,
          .restore_wait_ns = timeline.totals(kRestoreWaitTrack).nanos,
          .recomputed = learner.operations().sites().Totals(),
          .not_recomputed = learner.operations().sites().refusals(),
          .memory_limit_bytes = meter.limit() == kUnlimited ? 0 : meter.limit(),
          .steps_over_limit = meter.steps_over(),
          .step_need_bytes = need,
          .forward_ns = forward_ns,
          .step_ns = step_ns};
}

std::string Reporter::Warning(const MemoryMeter& meter) {
  if (warned_ || meter.steps_over() == 0) return "";
  warned_ = true;
  return absl::StrCat(
      "a step went over device.memory_limit, which is ",
      FormatBytes(meter.limit()),
      ", because it allocated more between two saved tensors than earlier "
      "steps "
      "foretold. Ferry measures the next step, and plans again.");
}

std::string Reporter::Warning(const Scheduler::Shortfall& worst,
                              size_t budget) {
  const size_t live = worst.live_bytes;
  const size_t excess = live - std::min(live, budget);
  if (warned_ || worst.held_entries < kNotableHeldEntries ||
      worst.held_bytes < std::max({kNotableHeldBytes, excess / 2, live / 4})) {
    return "";
  }
  warned_ = true;
  return absl::StrCat(
      "saved_tensors.device_budget is ", FormatBytes(budget), ", so ",
      FormatBytes(excess), " of the ", FormatBytes(live),
      " saved should have left the device. But ", FormatBytes(worst.held_bytes),
      " of that could not go back to the allocator, because something else "
      "held ",
      worst.held_entries,
      " saved tensors at once. The likely cause is a list, a cache or a hook "
      "that keeps activations; a model that is compiled as one graph, which "
      "holds them all until it returns; or CUDA graphs, which own their "
      "memory. "
      "Let go of them, or compile each block by itself, without CUDA graphs.");
}

std::string Reporter::CaptureWarning() {
  if (capture_ == Capture::kFine || std::exchange(warned_of_capture_, true)) {
    return "";
  }
  if (capture_ == Capture::kUnmanaged) {
    return "what this CUDA graph saves for backward stays on the device, "
           "whatever "
           "the memory limit or budget, because Ferry has no plan for it. Run "
           "three steps under Ferry first, and capture a whole step.";
  }
  return "the step in this CUDA graph differs from the steps before it, so it "
         "offloads with no plan and its replays will be slow. Make it run the "
         "same operations as its warm-up. The models of transformers, for "
         "example, build an attention mask only under capture, unless they are "
         "given one with four dimensions.";
}

void Reporter::SendLevels() {
  const auto trace_if_changed = [&](const char* name, auto level) {
    if (ledger_.*level != traced_.*level)
      trace_->SetLevel(name, ledger_.*level);
  };
  trace_if_changed("device: saved", &Scheduler::Ledger::device_plain);
  trace_if_changed("device: saved, compressed",
                   &Scheduler::Ledger::device_coded);
  trace_if_changed("pinned: saved", &Scheduler::Ledger::host_plain);
  trace_if_changed("pinned: saved, compressed", &Scheduler::Ledger::host_coded);
  traced_ = ledger_;
}

}  // namespace ferry::internal
