// What Policy tells of itself: statistics, the profile and the trace.

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/autograd_hooks/policy.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

// Every trainer holds its batch, and the tensors of the layer that it is in.
constexpr size_t kNotableHeldEntries = 8;
constexpr size_t kNotableHeldBytes = 32 * kMiB;

}  // namespace

absl::StatusOr<StepProfile> Policy::Profile() {
  FERRY_RETURN_IF_ERROR(engine_->device().health());
  std::unique_lock lock(mutex_);
  const FenceSet outstanding = observer_.Outstanding();
  if (learner_.tracker().last() == nullptr) {
    return absl::FailedPreconditionError(
        "there is no profile yet; run a forward and a backward pass that save "
        "tensors first");
  }
  lock.unlock();
  FERRY_RETURN_IF_ERROR(outstanding.Synchronize());
  FERRY_RETURN_IF_ERROR(MeasureLink(*engine_));
  lock.lock();
  FERRY_RETURN_IF_ERROR(observer_.Collect());
  return learner_.tracker().last()->Profile(learner_.Rates());
}

SavedTensors::Stats Policy::stats() {
  const std::scoped_lock lock(mutex_);
  // What cannot be read now stays pending, and fails the next step's first
  // save.
  observer_.Collect().IgnoreError();
  const Scheduler::Ledger& ledger = scheduler_.ledger();
  Timeline& timeline = engine_->timeline();
  return {.saves = saves_.value(),
          .resident_hits = resident_hits_.value(),
          .passed_through = passed_through_.value(),
          .live_bytes = ledger.live,
          .retained_bytes = ledger.device_plain,
          .device_coded_bytes = ledger.device_coded,
          .host_bytes = ledger.host_plain,
          .host_coded_bytes = ledger.host_coded,
          .peak_live_bytes = ledger.peak_live,
          .peak_device_bytes = ledger.peak_managed,
          .peak_excess_bytes = ledger.peak_excess,
          .peak_held_bytes = ledger.peak_held,
          .peak_host_bytes = ledger.peak_host,
          .cpu_copies = ledger.offloads,
          .offloaded_bytes = ledger.offloaded_bytes,
          .restored_bytes = ledger.restored_bytes,
          .prefetches = ledger.prefetches,
          .demand_fetches = ledger.demand_fetches,
          .postponed_moves = ledger.postponed,
          .codec_input_bytes = ledger.codec_input_bytes,
          .codec_output_bytes = ledger.codec_output_bytes,
          .spilled_bytes = observer_.spilled_bytes(),
          .recomputed_bytes = recomputed_bytes_,
          .steps = learner_.tracker().steps_ended(),
          .planned_steps = learner_.tracker().steps_recognised(),
          .offload_wait_ns = timeline.totals(kOffloadWaitTrack).nanos,
          .restore_wait_ns = timeline.totals(kRestoreWaitTrack).nanos};
}

void Policy::ResetPeaks() {
  const std::scoped_lock lock(mutex_);
  scheduler_.ResetPeaks();
}

std::string Policy::TakeWarning() {
  const std::scoped_lock lock(mutex_);
  const Scheduler::Shortfall worst = scheduler_.TakeShortfall();
  const size_t live = worst.live_bytes;
  const size_t excess = live - std::min(live, options_.device_budget);
  if (warned_ || worst.held_entries < kNotableHeldEntries ||
      worst.held_bytes < std::max({kNotableHeldBytes, excess / 2, live / 4})) {
    return "";
  }
  warned_ = true;
  return absl::StrCat(
      "saved_tensors.device_budget is ", FormatBytes(options_.device_budget),
      ", so ", FormatBytes(excess), " of the ", FormatBytes(live),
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

void Policy::TraceLevels() {
  TraceSink* trace = engine_->trace();
  if (trace == nullptr) return;
  const Scheduler::Ledger& now = scheduler_.ledger();
  const auto trace_if_changed = [&](const char* name, auto level) {
    if (now.*level != traced_.*level) trace->SetLevel(name, now.*level);
  };
  trace_if_changed("device: saved", &Scheduler::Ledger::device_plain);
  trace_if_changed("device: saved, coded", &Scheduler::Ledger::device_coded);
  trace_if_changed("pinned: saved", &Scheduler::Ledger::host_plain);
  trace_if_changed("pinned: saved, coded", &Scheduler::Ledger::host_coded);
  traced_ = now;
}

}  // namespace ferry::internal
