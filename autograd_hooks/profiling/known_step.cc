#include "ferry/autograd_hooks/profiling/known_step.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "ferry/autograd_hooks/planning/planner.h"
#include "ferry/autograd_hooks/planning/sizing.h"

namespace ferry::internal {
namespace {

// The first step's times are mostly those of loading kernels and growing pools,
// so all recompute functions are used until this many steps have been timed.
constexpr uint64_t kStepsToLearnRecipes = 2;

// Every so many steps a step is timed, and raw data is given another try.
constexpr uint64_t kRefreshPeriod = 512;

// A compressed size may exceed the plan's by this share of the original size,
// or fall short of it by five times that, before the plan is made again.
constexpr double kFractionTolerance = 0.004;

int64_t TotalNanos(const std::vector<std::pair<uint32_t, int64_t>>& calls) {
  int64_t total = 0;
  for (const auto& [call, nanos] : calls) total += nanos;
  return total;
}

}  // namespace

KnownStep::KnownStep(StepProfile seen)
    : recipe_nanos_(seen.recipes.size()), coded_fractions_(seen.items.size()) {
  Adopt(seen);
}

void KnownStep::Adopt(StepProfile& seen) {
  std::swap(outline_, seen);
  total_bytes_ = 0;
  for (const StepProfile::Item& item : outline_.items)
    total_bytes_ += item.size;
  plan_ = nullptr;
}

void KnownStep::Repeat(StepProfile& seen, bool timed) {
  if (++count_ % kRefreshPeriod == 0) {
    for (double& fraction : coded_fractions_) {
      if (fraction > kWorstUsefulFraction) fraction = 0;
    }
    plan_ = nullptr;
  }
  bool same_sizes = true;
  bool same_details = true;
  for (size_t i = 0; i < seen.items.size(); ++i) {
    const StepProfile::Item& now = seen.items[i];
    const StepProfile::Item& before = outline_.items[i];
    same_sizes &= now.size == before.size;
    same_details &= now.held == before.held &&
                    now.placement == before.placement &&
                    now.span_size == before.span_size;
  }
  if (!same_sizes) {
    if (settled()) plan_ = nullptr;  // What to recompute is chosen again.
    count_at_resize_ = count_;
  }
  if (same_sizes ? !same_details : timed) Adopt(seen);
}

void KnownStep::Learn(const Measurements& measurements) {
  if (!measurements.call_nanos.empty()) {
    const auto before = static_cast<double>(TotalNanos(call_nanos_));
    const auto now = static_cast<double>(TotalNanos(measurements.call_nanos));
    if (++timed_count_ <= kStepsToLearnRecipes ||
        std::abs(now - before) > 0.05 * now) {
      plan_ = nullptr;
    }
    call_nanos_ = measurements.call_nanos;
  }
  for (const auto& [recipe, nanos] : measurements.recipe_nanos) {
    recipe_nanos_[recipe] = std::max<int64_t>(nanos, 1);
  }
  for (const auto& [item, fraction] : measurements.coded_fractions) {
    double& known = coded_fractions_[item];
    if (known == 0 || fraction > known + kFractionTolerance ||
        fraction < known - 5 * kFractionTolerance) {
      known = fraction;
      plan_ = nullptr;
    }
  }
}

bool KnownStep::WantsTiming() const {
  return count_ <= kStepsToLearnRecipes || timed_count_ == 0 ||
         count_ % kRefreshPeriod == 0 ||
         (count_ >= 16 && std::has_single_bit(count_));
}

std::shared_ptr<const Plan> KnownStep::PlanFor(
    double scale, const StepProfile::Rates& rates,
    const SavedTensorOptions& options) {
  const bool all_recipes = count_ < kStepsToLearnRecipes;
  PlannerHints hints;
  if (all_recipes) hints.recipes.assign(recipe_nanos_.size(), true);
  if (settled()) hints.recipes = active_recipes_;
  if (plan_ == nullptr || (planned_with_all_recipes_ && !all_recipes)) {
    plan_ = MakePlan(Profile(rates), options, hints);
    active_recipes_ = plan_->active_recipes;
    fixed_recipes_ = hints.recipes;
    planned_with_all_recipes_ = all_recipes && !recipe_nanos_.empty();
  }
  if (scale == 1) return plan_;
  // An effort is a share of the choices that its plan had.
  hints.recipes = fixed_recipes_;
  // With nothing taken at the profile's sizes there is no effort to go by.
  if (plan_->effort > 0) hints.effort = plan_->effort;
  return MakePlan(Profile(rates, scale), options, hints);
}

StepProfile KnownStep::Profile(const StepProfile::Rates& rates,
                               double scale) const {
  const auto scaled = [scale](auto value) {
    return static_cast<decltype(value)>(static_cast<double>(value) * scale);
  };
  StepProfile profile = outline_;
  profile.rates = rates;
  for (size_t i = 0; i < profile.items.size(); ++i) {
    StepProfile::Item& item = profile.items[i];
    if (scale != 1) {
      item.size = scaled(item.size);
      item.span_offset = 0;
      item.span_size = scaled(item.span_size);
    }
    item.coded_size = static_cast<size_t>(
        std::ceil(coded_fractions_[i] * static_cast<double>(item.span_size)));
  }
  for (size_t i = 0; i < profile.recipes.size(); ++i) {
    profile.recipes[i].nanos = scaled(recipe_nanos_[i]);
  }
  auto timed = call_nanos_.begin();
  uint32_t call = 0;
  for (StepProfile::Event& event : profile.events) {
    if (timed == call_nanos_.end()) break;
    if (IsCall(event.kind) && call++ == timed->first) {
      event.compute_nanos = scaled((timed++)->second);
    }
  }
  return profile;
}

}  // namespace ferry::internal
