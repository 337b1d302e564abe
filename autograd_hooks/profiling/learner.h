#ifndef FERRY_AUTOGRAD_HOOKS_PROFILING_LEARNER_H_
#define FERRY_AUTOGRAD_HOOKS_PROFILING_LEARNER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/pinning.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/planning/scheduler.h"
#include "ferry/autograd_hooks/profiling/memory_meter.h"
#include "ferry/autograd_hooks/profiling/observer.h"
#include "ferry/autograd_hooks/profiling/operation_log.h"
#include "ferry/autograd_hooks/profiling/step_tracker.h"
#include "ferry/autograd_hooks/step_profile.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// Cuts the trainer's calls into steps, and keeps the
// scheduler on the plan for the kind of step that seems to be under way.
// Thread-compatible.
class Learner {
 public:
  Learner(TransferEngine& engine, const SavedTensorOptions& options,
          Observer& observer, PinningPolicy& pinning, Scheduler& scheduler)
      : engine_(engine),
        options_(options),
        observer_(observer),
        pinning_(pinning),
        scheduler_(scheduler),
        meter_(engine, options.memory_limit, scheduler) {}

  // Makes sure of a step in progress before `next` is saved in it, or if that
  // is null before an operation runs.
  absl::Status EnterStep(const StepProfile::Item* next);

  // Whether a capture that begins now would hold a step from its start, with an
  // earlier one to plan from.
  bool MayFreeze() const;

  // Ends the step in progress. Those that follow are being captured in a CUDA
  // graph, or no longer are. Freeze blocks until earlier steps have been timed.
  absl::Status Freeze();
  void Thaw();
  bool frozen() const { return frozen_; }

  // Whether anything limits the memory.
  bool is_bounded() const {
    return options_.device_budget != kUnlimited || meter_.enabled();
  }
  bool has_plan() const { return plan_ != nullptr; }

  // Ends a forward pass, and starts on the next step's plan if it can.
  absl::Status EndPass();

  // Sets the ceiling for the call that tracker() has just recorded.
  void MeterCall(bool is_use) {
    if (is_use && !other_uploads_at_turn_) NoteTurn();
    if (meter_.enabled()) SetCeiling(is_use);
  }

  // Records that a save of `item` was dropped, and ends the step if it is over.
  void Release(uint32_t item);

  // Switches plans if the calls recorded in tracker() ask for it.
  void FollowPlan();

  // Whether `step` is the one in progress.
  bool IsCurrent(uint64_t step) const {
    return tracker_.in_step() && tracker_.step() == step;
  }

  // Widens a new entry's span to all that its views covered last time.
  void AdviseSpan(Entry& entry) const;

  // The capacity to compress a new entry into, or 0 not to.
  size_t AdviseCompression(const Entry& entry) const;

  bool AdviseRecipe(uint32_t recipe) const;

  // What the memory limit leaves for saved tensors where forward turns into
  // backward. Until a step has been measured, it is what the limit leaves now.
  absl::StatusOr<size_t> Room();

  // As measured so far.
  StepProfile::Rates Rates() const;

  // The last complete step's kind, which must exist, once its plan is ready.
  StepProfile Profile();

  // Whether recompute is automatic, and anything limits the memory.
  bool records_operations() const {
    return options_.recompute == RecomputeMode::kAuto && is_bounded();
  }

  MemoryMeter& meter() { return meter_; }
  const MemoryMeter& meter() const { return meter_; }
  OperationLog& operations() { return operations_; }
  const OperationLog& operations() const { return operations_; }
  StepTracker& tracker() { return tracker_; }
  const StepTracker& tracker() const { return tracker_; }

 private:
  void EndStep();
  void SetCeiling(bool is_use);
  void NoteTurn();
  int64_t OtherUploads() const;
  Surroundings Around() const;
  std::shared_ptr<const Plan> PlanFor(KnownStep& kind, double scale);

  TransferEngine& engine_;
  const SavedTensorOptions& options_;
  Observer& observer_;
  PinningPolicy& pinning_;
  Scheduler& scheduler_;
  StepTracker tracker_;
  MemoryMeter meter_;
  OperationLog operations_;
  std::optional<int64_t> other_uploads_at_turn_;  // At the first use.
  bool timed_ = false;
  bool frozen_ = false;
  // What `plan_` was made for.
  const KnownStep* planned_kind_ = nullptr;
  double planned_scale_ = 1;
  std::shared_ptr<const Plan> plan_;
};

inline constexpr size_t kProbeSize = 16 * kMiB;

// Copies a block of that size to the device and back, if too little has been
// copied so far to give the PCIe bandwidth. Blocks.
absl::Status MeasureBandwidth(TransferEngine& engine);

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_LEARNER_H_
