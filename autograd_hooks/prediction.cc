#include "ferry/autograd_hooks/prediction.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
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

std::vector<Recomputed> ListRecomputed(const StepProfile& profile,
                                       const internal::Simulation& planned) {
  std::map<std::string, Recomputed> by_name;
  for (size_t i = 0; i < profile.recipes.size(); ++i) {
    const StepProfile::Recipe& recipe = profile.recipes[i];
    const uint32_t runs = planned.runs[i];
    if (runs == 0) continue;
    Recomputed& total =
        by_name[recipe.is_operation ? Recomputed::Generalize(recipe.name)
                                    : "recompute functions"];
    total.runs += runs;
    total.nanos = WholeNanos(static_cast<double>(total.nanos) +
                             runs * internal::RecipeNanos(profile, recipe));
    for (const uint32_t output : recipe.outputs) {
      total.bytes += runs * profile.items[output].size;
    }
  }
  std::vector<Recomputed> list;
  list.reserve(by_name.size());
  for (const auto& [name, total] : by_name)
    list.emplace_back(total).name = name;
  return list;
}

}  // namespace

absl::StatusOr<StepPrediction> PredictStep(const StepProfile& profile,
                                           const SavedTensorOptions& options) {
  FERRY_RETURN_IF_ERROR(profile.Validate());
  SavedTensorOptions resolved = options;
  if (const MemoryLimit& limit = options.memory_limit; limit.is_set()) {
    if (profile.memory.empty() ||
        std::min(limit.bytes, profile.memory_limit) == kUnlimited) {
      return absl::InvalidArgumentError(
          "the profile does not say what else takes device memory; record one "
          "with device.memory_limit set");
    }
    resolved.memory_limit = {.bytes = limit.bytes != kUnlimited
                                          ? std::min(limit.bytes, kMaxBytes)
                                          : profile.memory_limit};
  }
  const internal::Simulation untouched = SimulateUntouched(profile);
  const internal::Simulation planned = internal::Simulate(
      profile, internal::MakePlan(profile, resolved), resolved);
  return StepPrediction{.step_nanos = WholeNanos(planned.nanos),
                        .compute_nanos = WholeNanos(untouched.nanos),
                        .needed_bytes = untouched.ledger.peak_live,
                        .peak_device_bytes = planned.ledger.peak_managed,
                        .offloaded_bytes = planned.ledger.offloaded_bytes,
                        .coded_bytes = planned.ledger.codec_input_bytes,
                        .recomputed_bytes = planned.ledger.recomputed_bytes,
                        .pinned_bytes = planned.peak_pinned,
                        .over_limit_bytes = planned.overshoot,
                        .recomputed = ListRecomputed(profile, planned)};
}

}  // namespace ferry
