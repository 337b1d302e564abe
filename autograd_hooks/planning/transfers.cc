#include "ferry/autograd_hooks/planning/transfers.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "ferry/autograd_hooks/planning/simulator.h"

namespace ferry::internal {
namespace {

using Kind = StepProfile::EventKind;

// A fetch is never started more than this many uses early.
constexpr uint32_t kMaxLead = 1024;

// Fetches start this much faster than PCIe serves them, so that it never idles.
constexpr double kPace = 1.1;

void SetUses(const Simulation& simulation, Plan& plan) {
  for (Plan::Item& item : plan.items) item.uses.clear();
  for (const Simulation::Read& read : simulation.reads) {
    auto& uses = plan.items[read.item].uses;
    if (uses.empty() || uses.back() != read.use) uses.push_back(read.use);
  }
}

// Leaves room for the largest thing that a use has to make.
void SetHeadroom(const StepProfile& profile, size_t budget, Plan& plan) {
  for (size_t i = 0; i < profile.items.size(); ++i) {
    if (plan.items[i].coded_fraction == 0) continue;
    plan.headroom = std::max(plan.headroom, profile.items[i].span_size);
  }
  for (size_t i = 0; i < profile.recipes.size(); ++i) {
    if (!plan.active_recipes[i]) continue;
    size_t size = 0;
    for (const uint32_t output : profile.recipes[i].outputs) {
      size += profile.items[output].size;
    }
    plan.headroom = std::max(plan.headroom, size);
  }
  plan.headroom = std::min(plan.headroom, budget / 4);
}

// Moves each fetch of a run with no prefetching to the earliest use from which
// it has room until it is needed. The fetches keep their order. One that
// would only queue behind the others waits its turn, because uploads of weights
// and batches would queue behind it.
void ScheduleFetches(Simulation on_demand, double rate, int64_t margin,
                     Plan& plan) {
  const std::vector<double>& nanos = on_demand.use_nanos;
  uint32_t earliest = 0;
  double link_free = 0;
  for (const auto [index, use, size] : on_demand.reads) {
    if (size == 0) continue;
    while (earliest + 1 < use && nanos[earliest + 1] <= link_free) ++earliest;
    uint32_t from = use;
    while (from > earliest && use - from < kMaxLead &&
           std::cmp_greater_equal(on_demand.room[from - 1] - margin, size)) {
      on_demand.room[--from] -= static_cast<int64_t>(size);
    }
    earliest = from;
    link_free = std::max(link_free, nanos[from]) +
                1e9 * static_cast<double>(size) / (kPace * rate);
    Plan::Item& item = plan.items[index];
    item.fetch_from.resize(item.uses.size(), kNoIndex);
    item.fetch_from[std::ranges::lower_bound(item.uses, use) -
                    item.uses.begin()] = from;
  }
}

// The last eviction may have freed more than was needed. Smaller items that
// left before can stay in that room.
std::shared_ptr<const Plan> Trimmed(std::shared_ptr<const Plan> plan,
                                    const Simulation& forced,
                                    const StepProfile& profile,
                                    const SavedTensorOptions& options) {
  size_t room = options.device_budget -
                std::min(options.device_budget, forced.peak_after_leaving);
  const auto trimmed = std::make_shared<Plan>(*plan);
  bool any_stays = false;
  for (size_t i = plan->items.size(); i-- > 0;) {
    const size_t size = forced.offloaded[i];
    if (size == 0 || size > room) continue;
    room -= size;
    any_stays = true;
    trimmed->items[i].offload = false;
  }
  if (!any_stays) return plan;
  const Simulation result = Simulate(profile, trimmed, options);
  for (size_t i = 0; i < plan->items.size(); ++i) {
    if (!trimmed->items[i].offload && result.offloaded[i] > 0) return plan;
  }
  return trimmed;
}

// A fetch that takes the last of the room is undone by the smallest surprise.
std::shared_ptr<const Plan> WithMargin(const Plan& tight, StepProfile profile,
                                       const SavedTensorOptions& options) {
  auto best = std::make_shared<Plan>(tight);
  best->stall_nanos = Simulate(profile, best, options).stall_nanos;
  const double rate = profile.rates.upload;
  profile.rates.upload *= 0.85;
  const double nanos = Simulate(profile, best, options).nanos;
  const auto unfetched = std::make_shared<Plan>(*best);
  unfetched->prefetches = false;
  const Simulation on_demand = Simulate(profile, unfetched, options);
  size_t largest = 0;
  for (const Simulation::Read& read : on_demand.reads) {
    largest = std::max(largest, read.fetched);
  }
  SetUses(on_demand, *unfetched);
  unfetched->prefetches = true;
  for (size_t margin = 2 * largest; margin > largest / 16; margin /= 2) {
    auto wider = std::make_shared<Plan>(*unfetched);
    for (Plan::Item& item : wider->items) item.fetch_from.clear();
    ScheduleFetches(on_demand, rate, static_cast<int64_t>(margin), *wider);
    if (Simulate(profile, wider, options).nanos <= 1.001 * nanos) return wider;
  }
  return best;
}

}  // namespace

Plan EmptyPlan(const StepProfile& profile) {
  Plan plan;
  plan.items.resize(profile.items.size());
  plan.active_recipes.resize(profile.recipes.size());
  std::vector<size_t> handles(profile.items.size());
  std::vector<size_t> live_at_use;
  std::vector<size_t> peak_before_use = {0};  // 0 where nothing is saved.
  size_t live = 0;
  for (const StepProfile::Event& event : profile.events) {
    const uint32_t index = event.index;
    if (event.kind == Kind::kSave) {
      if (handles[index]++ == 0) live += profile.items[index].size;
      peak_before_use.back() = std::max(peak_before_use.back(), live);
    } else if (event.kind == Kind::kRelease) {
      if (--handles[index] == 0) live -= profile.items[index].size;
    } else if (event.kind == Kind::kUse) {
      plan.items[index].uses.push_back(live_at_use.size());
      live_at_use.push_back(live);
      peak_before_use.push_back(0);
    }
  }
  plan.coming_saves.resize(live_at_use.size());
  uint32_t next_run = kNoIndex;
  for (size_t use = live_at_use.size(); use-- > 0;) {
    if (peak_before_use[use + 1] > 0) next_run = use + 1;
    if (next_run == kNoIndex) continue;
    const size_t peak = std::max(peak_before_use[next_run], live_at_use[use]);
    plan.coming_saves[use] = {next_run, peak - live_at_use[use]};
  }
  for (size_t i = 0; i < profile.items.size(); ++i) {
    plan.items[i].held = profile.items[i].held;
  }
  return plan;
}

std::shared_ptr<const Plan> PlanTransfers(const StepProfile& profile,
                                          const SavedTensorOptions& options,
                                          Plan choice) {
  const auto plan = std::make_shared<Plan>(std::move(choice));
  SetHeadroom(profile, options.device_budget, *plan);
  if (absl::c_linear_search(plan->active_recipes, true)) {
    // A run with room for everything shows when the recipes read their inputs.
    SavedTensorOptions roomy = options;
    roomy.device_budget = kUnlimited;
    roomy.memory_limit = {};
    SetUses(Simulate(profile, plan, roomy), *plan);
  }
  // With no copy started early, the scheduler moves only what it must.
  const bool scheduled = SchedulesFetches(options);
  plan->prefetches = !scheduled;
  Simulation forced = Simulate(profile, plan, options);
  plan->prefetches = true;
  for (size_t i = 0; i < plan->items.size(); ++i) {
    plan->items[i].offload = forced.offloaded[i] > 0;
  }
  if (!scheduled) return Trimmed(plan, forced, profile, options);
  SetUses(forced, *plan);
  ScheduleFetches(std::move(forced), profile.rates.upload, 0, *plan);
  return plan;
}

std::shared_ptr<const Plan> WithSlack(std::shared_ptr<const Plan> plan,
                                      StepProfile profile,
                                      const SavedTensorOptions& options) {
  if (std::ranges::none_of(plan->items, &Plan::Item::offload)) return plan;
  if (SchedulesFetches(options)) {
    return WithMargin(*plan, std::move(profile), options);
  }
  profile.rates.upload *= 0.8;
  const double nanos = Simulate(profile, plan, options).nanos;
  for (const size_t share : {4, 8}) {
    const auto wider = std::make_shared<Plan>(*plan);
    wider->headroom = std::max(plan->headroom, options.device_budget / share);
    if (Simulate(profile, wider, options).nanos <= nanos) return wider;
  }
  return plan;
}

}  // namespace ferry::internal
