#ifndef FERRY_AUTOGRAD_HOOKS_PROFILING_PLAN_CACHE_H_
#define FERRY_AUTOGRAD_HOOKS_PROFILING_PLAN_CACHE_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/planning/plan_worker.h"
#include "ferry/autograd_hooks/planning/planner.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::internal {

// The plans of one kind of step, by pressure: the bytes that the step saves
// over the room that they have. A plan also serves lower pressures, at some
// cost in time. Thread-compatible.
class PlanCache {
 public:
  struct Entry {
    std::shared_ptr<const Plan> plan;
    double pressure = 0;
    PlannerHints hints;
    uint64_t version = 0;
  };

  // Plans so far serve only until they have been replaced.
  void Outdate() { ++version_; }

  // Plans so far are of no use at all.
  void Clear();

  // Whether there is an up-to-date plan for a pressure from `least` to `most`.
  bool Has(double least, double most);

  // Starts making a plan, unless one is being made.
  bool is_busy() const { return worker_ != nullptr; }
  void Start(double pressure, StepProfile profile,
             const SavedTensorOptions& options, PlannerHints hints);
  void Wait();

  // The plan with the lowest pressure from `least` up, or null.
  const Entry* AtLeast(double least) const;
  const Entry* Highest() const;

  bool IsCurrent(const Plan& plan) const;

  // The latest up-to-date plan that came of a full search, or null.
  const Entry* Searched() const;

 private:
  void Collect();

  std::vector<Entry> entries_;  // The oldest first.
  uint64_t version_ = 0;
  uint64_t cleared_at_ = 0;
  std::unique_ptr<PlanWorker> worker_;
  Entry started_;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_PLAN_CACHE_H_
