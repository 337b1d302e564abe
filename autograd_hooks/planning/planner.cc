#include "ferry/autograd_hooks/planning/planner.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "ferry/autograd_hooks/planning/simulator.h"
#include "ferry/autograd_hooks/planning/sizing.h"
#include "ferry/memory/base/byte_size.h"

namespace ferry::internal {
namespace {

using Kind = StepProfile::EventKind;

// Copies that fall behind cost several times what compressing a little more
// does, so the search counts on somewhat less than the measured PCIe bandwidth.
constexpr double kLinkMargin = 0.96;

// The host's time to compress or offload a storage and restore it. It is hidden
// only if the device is the bottleneck, so few large moves beat many small
// ones.
constexpr double kHostNanosPerCoding = 30'000;
constexpr double kHostNanosPerOffload = 60'000;

// One way to save bytes with no copy: compressing an item, or recomputing some.
struct Saving {
  bool recipe = false;
  uint32_t index = 0;
  double bytes = 0;
  double fraction = 0;
  // The time for each byte, in steps of a fifth. Within a step, items that
  // were saved earlier come first: they are idle for longer.
  int64_t price = 0;
};

int64_t Price(double nanos, double bytes) {
  return std::lround(std::log(nanos / bytes) / std::log(1.2));
}

class Planner {
 public:
  Planner(const StepProfile& profile, const SavedTensorOptions& options,
          const std::vector<bool>& recipes)
      : profile_(profile), options_(options) {
    profile_.rates.upload *= kLinkMargin;
    profile_.rates.download *= kLinkMargin;
    base_.items.resize(profile.items.size());
    base_.active_recipes = recipes;
    base_.active_recipes.resize(profile.recipes.size());
    ListUses();
    if (recipes.empty()) ListRecipes();
    if (options.compression == Compression::kLossless) ListCodings();
    std::ranges::stable_sort(savings_, {}, &Saving::price);
    running_bytes_.push_back(0);
    for (const Saving& saving : savings_) {
      running_bytes_.push_back(running_bytes_.back() + saving.bytes);
    }
  }

  std::shared_ptr<const Plan> WithEffort(double effort) {
    return Build(CountFor(effort));
  }

  // Time falls with effort while PCIe is the limit, and then rises. So a
  // coarse grid, refined around its best point, finds the least.
  std::shared_ptr<const Plan> Search() {
    if (savings_.empty()) return Build(0);
    for (const double effort : {0.0, 0.25, 0.5, 0.75, 1.0}) {
      Try(effort);
      if (effort == 0 && !best_offloads_) return best_;
    }
    for (const double step : {0.125, 0.0625, 0.03125}) {
      const double centre = best_effort_;
      Try(centre - step);
      Try(centre + step);
    }
    // Where the moves themselves weigh, offloading only large items may pay.
    if (best_host_nanos_ > 0.025 * best_nanos_) {
      for (const StepProfile::Item& item : profile_.items) {
        base_.small_size = std::max(base_.small_size, item.size / 2);
      }
      tried_.clear();
      const double centre = best_effort_;
      for (const double step : {0.0, -0.0625, 0.0625}) Try(centre + step);
    }
    return best_;
  }

 private:
  // Fills in each item's own uses, and what the saves after each use will add.
  void ListUses() {
    std::vector<size_t> handles(profile_.items.size());
    std::vector<size_t> live_at_use;
    std::vector<size_t> peak_before_use = {0};  // 0 where nothing is saved.
    saved_directly_.resize(profile_.items.size());
    size_t live = 0;
    for (const auto [kind, index, nanos] : profile_.events) {
      if (kind == Kind::kSave) {
        saved_directly_[index] = true;
        if (handles[index]++ == 0) live += profile_.items[index].size;
        peak_before_use.back() = std::max(peak_before_use.back(), live);
      } else if (kind == Kind::kRelease) {
        if (--handles[index] == 0) live -= profile_.items[index].size;
      } else if (kind == Kind::kUse) {
        base_.items[index].uses.push_back(live_at_use.size());
        live_at_use.push_back(live);
        peak_before_use.push_back(0);
      }
    }
    base_.coming_saves.resize(live_at_use.size());
    uint32_t next_run = kNoIndex;
    for (size_t use = live_at_use.size(); use-- > 0;) {
      if (peak_before_use[use + 1] > 0) next_run = use + 1;
      if (next_run == kNoIndex) continue;
      const size_t peak = std::max(peak_before_use[next_run], live_at_use[use]);
      base_.coming_saves[use] = {next_run, peak - live_at_use[use]};
    }
    for (size_t i = 0; i < profile_.items.size(); ++i) {
      base_.items[i].held = profile_.items[i].held;
    }
  }

  bool Movable(const StepProfile::Item& item) const {
    return !item.held &&
           PlacementForSize(item.placement, item.size, options_.min_size) !=
               Placement::kKeep;
  }

  void ListRecipes() {
    for (uint32_t i = 0; i < profile_.recipes.size(); ++i) {
      const StepProfile::Recipe& recipe = profile_.recipes[i];
      double bytes = 0;
      for (const uint32_t output : recipe.outputs) {
        const StepProfile::Item& item = profile_.items[output];
        if (Movable(item)) bytes += static_cast<double>(item.size);
      }
      for (const uint32_t input : recipe.inputs) {
        if (saved_directly_[input]) continue;
        bytes -= static_cast<double>(profile_.items[input].size);
      }
      if (bytes <= 0) continue;
      savings_.push_back(
          {.recipe = true,
           .index = i,
           .bytes = bytes,
           .price = Price(RecipeNanos(profile_, recipe), bytes)});
    }
  }

  void ListCodings() {
    for (uint32_t i = 0; i < profile_.items.size(); ++i) {
      const StepProfile::Item& item = profile_.items[i];
      if (!Movable(item) ||
          !MayBeCoded(item.dtype, item.span_size, item.placement)) {
        continue;
      }
      const auto span = static_cast<double>(item.span_size);
      const double fraction = item.coded_size > 0
                                  ? static_cast<double>(item.coded_size) / span
                                  : GuessedFraction(item.dtype, item.span_size);
      if (fraction > kWorstUsefulFraction) continue;
      const double bytes = span * (1 - fraction);
      savings_.push_back(
          {.index = i,
           .bytes = bytes,
           .fraction = fraction,
           .price = Price(
               CodecNanos(profile_.rates, item.span_size) + kHostNanosPerCoding,
               bytes)});
    }
  }

  size_t CountFor(double effort) const {
    const double bytes = std::clamp(effort, 0.0, 1.0) * running_bytes_.back();
    return std::ranges::lower_bound(running_bytes_, bytes) -
           running_bytes_.begin();
  }

  // A recompute function needs its inputs when its first output is needed.
  void AddRecipeUses(Plan& plan) const {
    for (size_t i = profile_.recipes.size(); i-- > 0;) {
      if (!plan.active_recipes[i]) continue;
      uint32_t first = kNoIndex;
      size_t size = 0;
      for (const uint32_t output : profile_.recipes[i].outputs) {
        const auto& uses = plan.items[output].uses;
        if (!uses.empty()) first = std::min(first, uses.front());
        size += profile_.items[output].size;
      }
      if (first == kNoIndex) continue;
      plan.headroom = std::max(plan.headroom, size);
      for (const uint32_t input : profile_.recipes[i].inputs) {
        auto& uses = plan.items[input].uses;
        uses.insert(std::ranges::lower_bound(uses, first), first);
      }
    }
  }

  // The plan that takes the first `count` savings.
  std::shared_ptr<const Plan> Build(size_t count) const {
    const auto plan = std::make_shared<Plan>(base_);
    if (count > 0) plan->effort = running_bytes_[count] / running_bytes_.back();
    for (size_t i = 0; i < count; ++i) {
      const Saving& saving = savings_[i];
      if (saving.recipe) {
        plan->active_recipes[saving.index] = true;
      } else {
        plan->items[saving.index].coded_fraction = saving.fraction;
        plan->headroom =
            std::max(plan->headroom, profile_.items[saving.index].span_size);
      }
    }
    AddRecipeUses(*plan);
    plan->headroom = std::min(plan->headroom, options_.device_budget / 4);
    // With no copy started early, the scheduler moves only what it must.
    const Simulation forced = Simulate(profile_, plan, options_);
    // Its last eviction may have freed more than was needed. Smaller items that
    // left before can stay in that room.
    size_t room = options_.device_budget -
                  std::min(options_.device_budget, forced.peak_after_leaving);
    const auto trimmed = std::make_shared<Plan>(*plan);
    bool any_stays = false;
    for (size_t i = plan->items.size(); i-- > 0;) {
      const size_t size = forced.offloaded[i];
      const bool stays = size > 0 && size <= room;
      if (stays) room -= size;
      any_stays |= stays;
      plan->items[i].offload = size > 0;
      trimmed->items[i].offload = size > 0 && !stays;
    }
    if (any_stays) {
      const Simulation result = Simulate(profile_, trimmed, options_);
      bool holds = true;
      for (size_t i = 0; i < plan->items.size(); ++i) {
        holds &= trimmed->items[i].offload || result.offloaded[i] == 0;
      }
      if (holds) return trimmed;
    }
    return plan;
  }

  void Try(double effort) {
    const size_t count = CountFor(effort);
    if (std::ranges::find(tried_, count) != tried_.end()) return;
    tried_.push_back(count);
    std::shared_ptr<const Plan> plan = Build(count);
    const Simulation result = Simulate(profile_, plan, options_);
    const double host_nanos =
        kHostNanosPerCoding * static_cast<double>(result.codings) +
        kHostNanosPerOffload * static_cast<double>(result.ledger.offloads);
    const double nanos = result.nanos + host_nanos;
    if (nanos >= best_nanos_) return;
    best_ = std::move(plan);
    best_nanos_ = nanos;
    best_host_nanos_ = host_nanos;
    best_effort_ = effort;
    best_offloads_ = result.ledger.offloads > 0;
  }

  StepProfile profile_;
  const SavedTensorOptions& options_;
  Plan base_;
  std::vector<bool> saved_directly_;
  std::vector<Saving> savings_;
  std::vector<double> running_bytes_;  // Of the first 0, 1, 2... savings.

  std::vector<size_t> tried_;
  std::shared_ptr<const Plan> best_;
  double best_nanos_ = std::numeric_limits<double>::infinity();
  double best_host_nanos_ = 0;
  double best_effort_ = 0;
  bool best_offloads_ = false;
};

// Holds fetches back further, if even slower copies would still be in time. A
// budget that is refilled the moment it has room, with blocks of other sizes
// than were freed, makes a caching allocator reserve more.
std::shared_ptr<const Plan> WithSlack(std::shared_ptr<const Plan> plan,
                                      StepProfile profile,
                                      const SavedTensorOptions& options) {
  if (std::ranges::none_of(plan->items, &Plan::Item::offload)) return plan;
  profile.rates.upload *= 0.8;
  const double nanos = Simulate(profile, plan, options).nanos;
  for (const size_t share : {4, 8}) {
    const auto wider = std::make_shared<Plan>(*plan);
    wider->headroom = std::max(plan->headroom, options.device_budget / share);
    if (Simulate(profile, wider, options).nanos <= nanos) return wider;
  }
  return plan;
}

}  // namespace

std::shared_ptr<const Plan> MakePlan(const StepProfile& profile,
                                     const SavedTensorOptions& options,
                                     const PlannerHints& hints) {
  Planner planner(profile, options,
                  options.device_budget == kUnlimited
                      ? std::vector<bool>(profile.recipes.size(), true)
                      : hints.recipes);
  return WithSlack(
      hints.effort ? planner.WithEffort(*hints.effort) : planner.Search(),
      profile, options);
}

}  // namespace ferry::internal
