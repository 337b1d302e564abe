#include "ferry/autograd_hooks/planning/planner.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "ferry/autograd_hooks/planning/recompute_graph.h"
#include "ferry/autograd_hooks/planning/savings.h"
#include "ferry/autograd_hooks/planning/simulator.h"
#include "ferry/autograd_hooks/planning/transfers.h"
#include "ferry/memory/base/byte_size.h"

namespace ferry::internal {
namespace {

using Kind = StepProfile::EventKind;

// Copies that fall behind cost several times what compressing a little more
// does, so the search counts on somewhat less than the measured PCIe bandwidth.
constexpr double kLinkMargin = 0.96;

// The rest of the pinned limit is for steps that go a little differently.
constexpr double kPinnedShare = 0.9;

// A gigabyte of pinned memory is worth this much time, which settles ties. A
// byte beyond a limit costs more than any way to save it.
constexpr double kNanosPerPinnedByte = 1e-4;
constexpr double kNanosPerExcessByte = 10;

// A step that needs more than the pinned limit fails.
constexpr double kNanosOfFailure = 1e15;

struct Candidate {
  std::shared_ptr<const Plan> plan;
  double cost = std::numeric_limits<double>::infinity();
  double host_nanos = 0;
  bool moves = false;  // Whether anything leaves the device.
  bool pins_much = false;
  double effort = 0;
  double spared = 0;  // The last share of the saved bytes, which is left alone.
};

// Searches one list of savings.
class Planner {
 public:
  Planner(const StepProfile& profile, const SavedTensorOptions& options,
          const std::vector<bool>& fixed, size_t segment_bytes, bool compress,
          HostNanos host)
      : profile_(profile),
        options_(options),
        host_(host),
        graph_(profile, options, segment_bytes),
        savings_(ListSavings(profile, graph_, compress, fixed, host)),
        fixed_(!fixed.empty()),
        base_(EmptyPlan(profile)) {
    std::copy(fixed.begin(), fixed.end(), base_.active_recipes.begin());
  }

  bool is_cut() const { return graph_.is_cut(); }

  std::shared_ptr<const Plan> WithEffort(double effort) const {
    return Build(CountFor(effort), kNoIndex);
  }

  // Time falls with effort while PCIe is the limit, and then rises. So a
  // coarse grid, refined around its best point, finds the least.
  Candidate Search() && {
    Try(0, 0);
    if (!best_.moves || savings_.empty()) return best_;
    const bool finely = SchedulesFetches(options_);
    const int parts = finely ? 8 : 4;
    for (int i = 1; i <= parts; ++i) Try(static_cast<double>(i) / parts, 0);
    Refine(0.5 / parts, 1.0 / 32);
    if (finely) {
      // What backward needs first is back by the time of the peak.
      const double centre = best_.effort;
      for (const double spared : {1.0 / 32, 1.0 / 16, 1.0 / 8, 1.0 / 4}) {
        Try(centre, spared);
        Try(centre + spared / 2, spared);
      }
      Refine(1.0 / 32, 1.0 / 256);
    }
    // Where the moves themselves weigh, offloading only large items may pay.
    if (best_.host_nanos > 0.025 * best_.cost) {
      for (const StepProfile::Item& item : profile_.items) {
        base_.small_size = std::max(base_.small_size, item.size / 2);
      }
      tried_.clear();
      const double centre = best_.effort;
      for (const double step : {0.0, -0.0625, 0.0625}) {
        Try(centre + step, best_.spared);
      }
    }
    return best_;
  }

 private:
  void Refine(double widest, double narrowest) {
    for (int i = 1; widest / i >= narrowest; i *= 2) {
      const double centre = best_.effort;
      Try(centre - widest / i, best_.spared);
      Try(centre + widest / i, best_.spared);
    }
  }

  size_t CountFor(double effort) const {
    if (effort <= 0 || savings_.empty()) return 0;
    const double bytes = std::min(effort, 1.0) * savings_.back().running_bytes;
    return std::ranges::lower_bound(savings_, bytes, {},
                                    &Saving::running_bytes) -
           savings_.begin() + 1;
  }

  // The event from which the last `share` of the saved bytes is saved.
  uint32_t TailFor(double share) const {
    if (share == 0) return kNoIndex;
    std::vector<std::pair<uint32_t, double>> running = {{0, 0}};
    for (uint32_t i = 0; i < profile_.events.size(); ++i) {
      const StepProfile::Event& event = profile_.events[i];
      if (event.kind != Kind::kSave) continue;
      const size_t size = profile_.items[event.index].size;
      running.emplace_back(i, running.back().second + size);
    }
    return std::ranges::lower_bound(running,
                                    (1 - share) * running.back().second, {},
                                    &std::pair<uint32_t, double>::second)
        ->first;
  }

  // The plan that takes the first `count` savings, up to the event `tail`.
  std::shared_ptr<const Plan> Build(size_t count, uint32_t tail) const {
    Plan plan = base_;
    std::vector<bool>& active = plan.active_recipes;
    for (size_t i = 0; i < count; ++i) {
      const Saving& saving = savings_[i];
      plan.effort = saving.running_bytes / savings_.back().running_bytes;
      for (const uint32_t recipe : saving.toggled) active[recipe].flip();
      if (saving.item != kNoIndex && saving.position < tail) {
        plan.items[saving.item].coded_fraction = saving.fraction;
      }
    }
    if (!fixed_) {
      for (uint32_t i = 0; i < active.size(); ++i) {
        if (graph_.RecipePosition(i) >= tail) active[i] = false;
      }
      graph_.Prune(active);
    }
    return PlanTransfers(profile_, options_, std::move(plan));
  }

  void Try(double effort, double spared) {
    const size_t count = CountFor(effort);
    const uint32_t tail = TailFor(spared);
    if (!tried_.emplace(count, tail).second) return;
    Candidate tried = {
        .plan = Build(count, tail), .effort = effort, .spared = spared};
    const Simulation result = Simulate(profile_, tried.plan, options_);
    tried.host_nanos = host_.per_coding * result.codings +
                       host_.per_offload * result.ledger.offloads;
    for (size_t i = 0; i < result.runs.size(); ++i) {
      if (!profile_.recipes[i].is_operation) continue;
      tried.host_nanos += host_.per_operation * result.runs[i];
    }
    const auto pinned = static_cast<double>(result.peak_pinned);
    const double pinnable = kPinnedShare * profile_.pinned_limit;
    const double excess = std::max(0.0, pinned - pinnable) + result.overshoot;
    tried.cost = result.nanos + tried.host_nanos +
                 kNanosPerPinnedByte * pinned + kNanosPerExcessByte * excess;
    if (pinned > pinnable) tried.cost += kNanosOfFailure;
    tried.moves = result.ledger.offloads > 0 || result.overshoot > 0;
    tried.pins_much = pinned > pinnable / 2;
    if (tried.cost < best_.cost) best_ = std::move(tried);
  }

  const StepProfile& profile_;
  const SavedTensorOptions& options_;
  const HostNanos host_;
  const RecomputeGraph graph_;
  const std::vector<Saving> savings_;
  const bool fixed_;
  Plan base_;
  absl::flat_hash_set<std::pair<size_t, uint32_t>> tried_;
  Candidate best_;
};

// Half of the room that saved tensors have, within reason. The rest is for the
// inputs of other segments.
size_t SegmentBytes(const StepProfile& profile,
                    const SavedTensorOptions& options) {
  size_t total = 0;
  size_t room = options.device_budget;
  const size_t limit = options.memory_limit.bytes;
  std::vector<bool> counted(profile.items.size());
  for (size_t i = 0; i < profile.events.size(); ++i) {
    const StepProfile::Event& event = profile.events[i];
    if (event.kind != Kind::kSave || counted[event.index]) continue;
    counted[event.index] = true;
    total += profile.items[event.index].size;
    const size_t other = profile.memory.empty() ? 0 : profile.memory[i].other;
    room = std::min(room, limit - std::min(limit, other));
  }
  return std::clamp(room / 2, total / 64, total / 6);
}

}  // namespace

std::shared_ptr<const Plan> MakePlan(const StepProfile& measured,
                                     const SavedTensorOptions& options,
                                     const PlannerHints& hints) {
  StepProfile profile = measured;
  profile.rates.upload *= kLinkMargin;
  profile.rates.download *= kLinkMargin;
  std::vector<bool> fixed = hints.recipes;
  if (options.device_budget == kUnlimited && !options.memory_limit.is_set()) {
    fixed.clear();
    for (const StepProfile::Recipe& recipe : profile.recipes) {
      fixed.push_back(!recipe.is_operation);
    }
  }
  const bool compress = options.compression == Compression::kLossless;
  const size_t segment = SegmentBytes(profile, options);
  const HostNanos host = hints.captured ? kGraphNanos : HostNanos();
  Planner planner(profile, options, fixed, segment, compress, host);
  if (hints.effort) {
    return WithSlack(planner.WithEffort(*hints.effort), measured, options);
  }
  const bool is_cut = planner.is_cut();
  Candidate best = std::move(planner).Search();
  const auto also_try = [&](size_t segment_bytes, bool compressing) {
    Candidate other =
        Planner(profile, options, fixed, segment_bytes, compressing, host)
            .Search();
    if (other.cost < best.cost) best = std::move(other);
  };
  // Longer segments keep less, and compression takes pinned memory.
  const bool pins_much = best.pins_much;
  if (best.plan->effort > 0 && is_cut) also_try(4 * segment, compress);
  if (pins_much && compress) also_try(segment, false);
  if (pins_much && compress && is_cut) also_try(4 * segment, false);
  if (best.cost >= kNanosOfFailure && is_cut) also_try(kMaxBytes, false);
  if (best.cost < kNanosOfFailure)
    return WithSlack(best.plan, measured, options);
  const auto failing = std::make_shared<Plan>(*best.plan);
  failing->exceeds_pinned_limit = true;
  return failing;
}

}  // namespace ferry::internal
