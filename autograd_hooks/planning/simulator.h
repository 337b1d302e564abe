#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_SIMULATOR_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_SIMULATOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/planning/scheduler.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::internal {

struct Replayed {
  double nanos = 0;
  Scheduler::Ledger ledger;
  size_t recomputed_bytes = 0;
  size_t codings = 0;
  // For each item, what its leaving freed on the device; 0 if it stayed.
  std::vector<size_t> offloaded;
  // The most that was on the device after the last item had left it.
  size_t peak_after_leaving = 0;
};

// Runs the real scheduler through a valid profile's events, against a model of
// one compute stream and a link that carries one copy at a time each way.
// `plan` may be null. Takes O(n log n).
Replayed Replay(const StepProfile& profile, std::shared_ptr<const Plan> plan,
                const SavedTensorOptions& options);

// The modelled time to code `size` bytes and to decode them again.
double CodingNanos(const StepProfile::Rates& rates, size_t size);

// The time of one run of a recipe: as measured, or else as its traffic
// suggests.
double RecipeNanos(const StepProfile& profile,
                   const StepProfile::Recipe& recipe);

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_SIMULATOR_H_
