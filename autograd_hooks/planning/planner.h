#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_PLANNER_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_PLANNER_H_

#include <memory>
#include <optional>
#include <vector>

#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::internal {

struct PlannerHints {
  // Skips the search and takes this Plan::effort, as found for similar sizes.
  std::optional<double> effort = std::nullopt;
  // For each recompute function, whether to use it whatever it costs. If this
  // is empty, the planner uses those that save time.
  std::vector<bool> recipes = {};
  // The step will be replayed as a CUDA graph, at no cost to the host.
  bool captured = false;
};

// Chooses for each item of a valid profile whether it is kept, compressed,
// offloaded or recomputed, so as to meet the budget, the bytes of the memory
// limit and the pinned limit in the least modelled time.
//
// Note [Planning in one dimension]
// A byte saved by compression or recompute is worth the same wherever the item
// ends up: it frees either device memory or the PCIe time to offload it. Such
// savings are ranked by time spent for each byte, and the one open question is
// how far down that list to go. For each answer tried, eviction by furthest
// next use says what must still be offloaded, and the simulator gives a time.
std::shared_ptr<const Plan> MakePlan(const StepProfile& measured,
                                     const SavedTensorOptions& options,
                                     const PlannerHints& hints = {});

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_PLANNER_H_
