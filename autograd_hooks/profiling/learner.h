#ifndef FERRY_AUTOGRAD_HOOKS_PROFILING_LEARNER_H_
#define FERRY_AUTOGRAD_HOOKS_PROFILING_LEARNER_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "ferry/autograd_hooks/offload/device_mover.h"
#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/planning/scheduler.h"
#include "ferry/autograd_hooks/profiling/observer.h"
#include "ferry/autograd_hooks/profiling/step_tracker.h"
#include "ferry/autograd_hooks/step_profile.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// Closes the loop: it cuts the trainer's calls into steps, and keeps the
// scheduler on the plan for the kind of step that seems to be under way.
// Thread-compatible.
class Learner {
 public:
  Learner(TransferEngine& engine, const SavedTensorOptions& options,
          Observer& observer, DeviceMover& mover, Scheduler& scheduler)
      : engine_(engine),
        options_(options),
        observer_(observer),
        mover_(mover),
        scheduler_(scheduler) {}

  // Makes sure of a step in progress before `next` is saved in it.
  absl::Status EnterStep(const StepProfile::Item& next);

  // Ends the step if it is over.
  void AfterRelease();

  // Switches plans if the calls recorded in tracker() ask for it.
  void FollowPlan();

  // Whether `step` is the one in progress.
  bool IsCurrent(uint64_t step) const {
    return tracker_.in_step() && tracker_.step() == step;
  }

  // Widens a new entry's span to all that its views covered last time.
  void AdviseSpan(Payload& entry) const;

  // The capacity to code a new entry into; 0 to leave it plain.
  size_t AdviseCoding(const Entry& entry) const;

  bool AdviseRecipe(uint32_t recipe) const;

  // As measured so far.
  StepProfile::Rates Rates() const;

  StepTracker& tracker() { return tracker_; }
  const StepTracker& tracker() const { return tracker_; }

 private:
  void EndStep();

  TransferEngine& engine_;
  const SavedTensorOptions& options_;
  Observer& observer_;
  DeviceMover& mover_;
  Scheduler& scheduler_;
  StepTracker tracker_;
  bool timed_ = false;
  // What `plan_` was made for.
  const KnownStep* planned_kind_ = nullptr;
  double planned_scale_ = 1;
  std::shared_ptr<const Plan> plan_;
};

// Sends a block across the link and back, if too little has crossed it to give
// a rate. Blocks.
absl::Status MeasureLink(TransferEngine& engine);

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_LEARNER_H_
