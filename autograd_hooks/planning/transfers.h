// Completes a plan whose recipes and compression have been chosen: when each
// item is needed, which items are offloaded, and when they are fetched.

#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_TRANSFERS_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_TRANSFERS_H_

#include <memory>

#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::internal {

// Whether the room for fetches changes so much from use to use that each is
// given its own time. A memory limit and long chains of recipes do that.
inline bool SchedulesFetches(const SavedTensorOptions& options) {
  return options.memory_limit.is_set() ||
         options.recompute == RecomputeMode::kAuto;
}

// The plan that moves nothing.
Plan EmptyPlan(const StepProfile& profile);

// `choice` is an EmptyPlan with its recipes and compression filled in.
std::shared_ptr<const Plan> PlanTransfers(const StepProfile& profile,
                                          const SavedTensorOptions& options,
                                          Plan choice);

// Holds fetches back further, if even slower copies would still be in time. A
// budget that is refilled the moment it has room, with blocks of other sizes
// than were freed, makes a caching allocator reserve more.
std::shared_ptr<const Plan> WithSlack(std::shared_ptr<const Plan> plan,
                                      StepProfile profile,
                                      const SavedTensorOptions& options);

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_TRANSFERS_H_
