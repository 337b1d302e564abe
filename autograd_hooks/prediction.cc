#include "ferry/autograd_hooks/prediction.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/planning/planner.h"
#include "ferry/autograd_hooks/planning/simulator.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry {
namespace {

int64_t WholeNanos(double nanos) { return std::llround(std::min(nanos, 9e18)); }

// The step with everything kept as it is.
internal::Simulation SimulateUntouched(StepProfile profile) {
  for (StepProfile::Item& item : profile.items) {
    item.placement = Placement::kKeep;
  }
  const auto plan = std::make_shared<internal::Plan>();
  plan->items.resize(profile.items.size());
  plan->active_recipes.resize(profile.recipes.size());
  return internal::Simulate(profile, plan, SavedTensorOptions());
}

}  // namespace

absl::StatusOr<StepPrediction> PredictStep(const StepProfile& profile,
                                           const SavedTensorOptions& options) {
  FERRY_RETURN_IF_ERROR(profile.Validate());
  const internal::Simulation untouched = SimulateUntouched(profile);
  const internal::Simulation planned = internal::Simulate(
      profile, internal::MakePlan(profile, options), options);
  return StepPrediction{.step_nanos = WholeNanos(planned.nanos),
                        .compute_nanos = WholeNanos(untouched.nanos),
                        .needed_bytes = untouched.ledger.peak_live,
                        .peak_device_bytes = planned.ledger.peak_managed,
                        .offloaded_bytes = planned.ledger.offloaded_bytes,
                        .coded_bytes = planned.ledger.codec_input_bytes,
                        .recomputed_bytes = planned.ledger.recomputed_bytes};
}

}  // namespace ferry
