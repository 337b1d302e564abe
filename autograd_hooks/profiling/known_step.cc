#include "ferry/autograd_hooks/profiling/known_step.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "ferry/autograd_hooks/planning/graph_profile.h"
#include "ferry/autograd_hooks/planning/planner.h"
#include "ferry/autograd_hooks/planning/sizing.h"
#include "ferry/autograd_hooks/planning/transfers.h"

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

constexpr uint64_t kStepsUntilStallsArrive = 2;
constexpr uint64_t kStepsToJudgeStalls = 4;
constexpr double kLeastLinkShare = 0.5;

constexpr uint64_t kStepsToForgetUploads = 64;
// Others' uploads are not spread evenly over backward.
constexpr double kBurstiness = 1.15;

// Pressures within this share of each other count as equal.
constexpr double kSameSize = 0.002;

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
  plans_.Outdate();
}

void KnownStep::Repeat(StepProfile& seen, bool timed) {
  if (++count_ % kRefreshPeriod == 0) {
    for (double& fraction : coded_fractions_) {
      if (fraction > kWorstUsefulFraction) fraction = 0;
    }
    plans_.Outdate();
  }
  bool same_sizes = true;
  bool same_details = true;
  size_t bytes = 0;
  for (size_t i = 0; i < seen.items.size(); ++i) {
    const StepProfile::Item& now = seen.items[i];
    const StepProfile::Item& before = outline_.items[i];
    bytes += now.size;
    same_sizes &= now.size == before.size;
    same_details &= now.held == before.held &&
                    now.placement == before.placement &&
                    now.span_size == before.span_size;
  }
  if (!same_sizes) {
    if (settled()) plans_.Outdate();  // What to recompute is chosen again.
    count_at_resize_ = count_;
  }
  if (same_sizes ? !same_details : timed) Adopt(seen);
  repeats_at_size_ =
      std::exchange(last_bytes_, bytes) == bytes ? repeats_at_size_ + 1 : 0;
  resized_for_good_ = bytes != total_bytes_ && repeats_at_size_ >= 3;
}

void KnownStep::LearnTimes(std::vector<std::pair<uint32_t, int64_t>> nanos) {
  // The host stalls in timed steps, to pin memory or to grow the allocator's
  // pool, and a plan that took those pauses for compute would copy too much.
  if (has_operations() && timed_bytes_ == total_bytes_ &&
      nanos.size() == call_nanos_.size()) {
    for (size_t i = 0; i < nanos.size(); ++i) {
      const int64_t before = call_nanos_[i].second;
      nanos[i].second = std::min(nanos[i].second, before + before / 32);
    }
  }
  const auto before = static_cast<double>(TotalNanos(call_nanos_));
  const auto now = static_cast<double>(TotalNanos(nanos));
  if (++timed_count_ <= kStepsToLearnRecipes ||
      std::abs(now - before) > (has_operations() ? 0.02 : 0.05) * now) {
    plans_.Outdate();
  }
  call_nanos_ = std::move(nanos);
  timed_bytes_ = total_bytes_;
}

void KnownStep::Learn(const Measurements& measurements) {
  if (!measurements.call_nanos.empty()) LearnTimes(measurements.call_nanos);
  for (const auto& [recipe, nanos] : measurements.recipe_nanos) {
    recipe_nanos_[recipe] = std::max<int64_t>(nanos, 1);
  }
  for (const auto& [item, fraction] : measurements.coded_fractions) {
    if (item >= coded_fractions_.size()) continue;
    double& known = coded_fractions_[item];
    if (known == 0 || fraction > known + kFractionTolerance ||
        fraction < known - 5 * kFractionTolerance) {
      known = fraction;
      plans_.Outdate();
    }
  }
}

void KnownStep::LearnStalls(const std::shared_ptr<const Plan>& plan,
                            int64_t total_nanos) {
  if (plan == nullptr || !plans_.IsCurrent(*plan)) {
    steps_watched_ = 0;
    return;
  }
  // The waits of a step arrive during the next ones.
  if (++steps_watched_ <= kStepsUntilStallsArrive) {
    stalls_before_ = total_nanos;
    expected_stalls_ = 0;
    return;
  }
  expected_stalls_ += plan->stall_nanos;
  const uint64_t steps = steps_watched_ - kStepsUntilStallsArrive;
  if (steps < kStepsToJudgeStalls) return;
  const double excess =
      (static_cast<double>(total_nanos - stalls_before_) - expected_stalls_) /
      static_cast<double>(steps);
  steps_watched_ = kStepsUntilStallsArrive;
  stalls_before_ = total_nanos;
  expected_stalls_ = 0;
  const auto [forward, whole] = ForwardAndStepNanos();
  if (excess <= 0.01 * whole || link_share_ <= kLeastLinkShare) return;
  link_share_ *= std::clamp(forward / (forward + excess), 0.8, 0.97);
  plans_.Outdate();
}

// The passes of an accumulation differ, and are planned for as the busiest.
void KnownStep::LearnOtherUploads(size_t bytes) {
  const size_t tolerance = other_uploads_ / 8 + total_bytes_ / 64;
  if (bytes > other_uploads_ + tolerance ||
      count_ > count_at_other_uploads_ + kStepsToForgetUploads) {
    other_uploads_ = bytes;
    plans_.Outdate();
  }
  if (bytes + tolerance >= other_uploads_) count_at_other_uploads_ = count_;
}

void KnownStep::LearnMemory(MemoryTrace trace) {
  // A call that failed may have been measured and not recorded.
  const size_t calls =
      std::ranges::count_if(outline_.events, IsCall, &StepProfile::Event::kind);
  if (trace.calls.size() == calls && memory_.Learn(std::move(trace))) {
    plans_.Outdate();
  }
}

std::pair<int64_t, int64_t> KnownStep::ForwardAndStepNanos() const {
  uint32_t forward_calls = 0;
  for (const StepProfile::Event& event : outline_.events) {
    if (event.kind == StepProfile::EventKind::kUse) break;
    forward_calls += IsCall(event.kind) ? 1 : 0;
  }
  int64_t forward = 0;
  for (const auto& [call, nanos] : call_nanos_) {
    if (call <= forward_calls) forward += nanos;
  }
  return {forward, TotalNanos(call_nanos_)};
}

bool KnownStep::WantsGraph() const {
  return graph_ == nullptr || departures_ >= departures_to_record_;
}

void KnownStep::SetGraph(OperationGraph graph) {
  graph_ = std::make_shared<const OperationGraph>(std::move(graph));
  coded_fractions_.resize(outline_.items.size());
  coded_fractions_.resize(graph_->item_count);
  departures_ = planned_count_ = 0;
  departures_to_record_ *= 2;
  plans_.Clear();
}

void KnownStep::NoteOperations(bool departed, bool planned) {
  departures_ = departed ? departures_ + 1 : 0;
  planned_count_ += planned ? 1 : 0;
}

bool KnownStep::WantsTiming() const {
  // With operations a timed step takes half as long again, and gives less news.
  const uint64_t first_retimed = has_operations() ? 128 : 16;
  return count_ <= kStepsToLearnRecipes || timed_count_ == 0 ||
         count_ % kRefreshPeriod == 0 ||
         (count_ >= first_retimed && std::has_single_bit(count_)) ||
         resized_for_good_ ||
         // Proofs and late evictions blur the times of the steps with no plan.
         (has_operations() && planned_count_ == 0);
}

std::shared_ptr<const Plan> KnownStep::RoomyPlan() {
  if (!roomy_) roomy_ = std::make_shared<Plan>(EmptyPlan(outline_));
  return roomy_;
}

bool KnownStep::FitsEasily(double bytes, const SavedTensorOptions& options,
                           const Surroundings& surroundings) const {
  if (!SchedulesFetches(options) || bytes > 0.95 * options.device_budget) {
    return false;
  }
  return !options.memory_limit.is_set() ||
         1.05 * bytes + memory_.Bound(bytes, surroundings.level) <=
             options.memory_limit.bytes;
}

PlannerHints KnownStep::Hints(double scale,
                              const SavedTensorOptions& options) const {
  if (has_operations()) return {};
  const PlanCache::Entry* searched = plans_.Searched();
  // With nothing taken at other sizes there is no effort to go by.
  if (scale != 1 && searched != nullptr && searched->plan->effort > 0 &&
      !SchedulesFetches(options)) {
    // An effort is a share of the choices that its plan had.
    return {searched->plan->effort, searched->hints.recipes};
  }
  if (planned_with_all_recipes_) {
    return {.recipes = std::vector<bool>(recipe_nanos_.size(), true)};
  }
  return {.recipes = settled() ? active_recipes_ : std::vector<bool>()};
}

std::shared_ptr<const Plan> KnownStep::PlanFor(
    double scale, const StepProfile::Rates& rates,
    const SavedTensorOptions& options, const Surroundings& surroundings) {
  const double bytes = scale * std::max<size_t>(total_bytes_, 1);
  const bool limited = options.memory_limit.is_set();
  if (limited && memory_.empty()) return nullptr;
  if (FitsEasily(bytes, options, surroundings)) return RoomyPlan();
  if (options.recompute == RecomputeMode::kAuto && graph_ == nullptr) {
    return nullptr;
  }
  if (has_operations()) {
    if (timed_count_ < kStepsToLearnRecipes) return nullptr;
    const uint64_t version = surroundings.sites->version();
    if (std::exchange(sites_version_, version) != version) plans_.Outdate();
  }
  const bool all = count_ < kStepsToLearnRecipes && !recipe_nanos_.empty();
  if (std::exchange(planned_with_all_recipes_, all) != all) plans_.Outdate();

  auto room = static_cast<double>(options.device_budget);
  if (limited) {
    const size_t limit = options.memory_limit.bytes;
    if (std::exchange(planned_limit_, limit) > limit + limit / 128)
      plans_.Outdate();
    room = std::min(room, static_cast<double>(options.memory_limit.bytes) -
                              surroundings.level.base);
    // See Note [Room on a full card].
    room = std::min<double>(room, memory_.Room(0, surroundings.level));
  }
  const double pressure = bytes / std::max(room, 1.0);
  // Where sizes vary, each plan is made for a little more and serves a range.
  const double range = scale == 1 ? kSameSize : has_operations() ? 0.05 : 0.02;
  const double least = pressure / (1 + kSameSize);
  if (!plans_.Has(least, pressure * (1 + range)) && !plans_.is_busy()) {
    const double more = scale == 1 ? 1 : 1 + range / 2;
    plans_.Start(pressure * more, Profile(rates, scale * more, surroundings),
                 options, Hints(scale, options));
  }
  // A longer batch than any so far should find a plan too.
  highest_pressure_ = std::max(highest_pressure_, pressure);
  if (scale != 1 && has_operations() && !plans_.is_busy() && plans_.Highest()) {
    const double next = 1.08 * plans_.Highest()->pressure;
    if (next < 1.25 * highest_pressure_) {
      plans_.Start(next, Profile(rates, scale * next / pressure, surroundings),
                   options, {});
    }
  }
  const PlanCache::Entry* best = plans_.AtLeast(least);
  // With too little to recompute, a step does better with no plan.
  if (best == nullptr) {
    best =
        has_operations() ? plans_.AtLeast(pressure / 1.02) : plans_.Highest();
  }
  if (best == nullptr ||
      (has_operations() && best->plan->exceeds_pinned_limit)) {
    return nullptr;
  }
  if (scale == 1) active_recipes_ = best->plan->active_recipes;
  return best->plan;
}

std::shared_ptr<const Plan> KnownStep::PlanForGraph(
    double scale, const StepProfile::Rates& rates,
    const SavedTensorOptions& options, const Surroundings& surroundings) {
  if (options.memory_limit.is_set() && memory_.empty()) return nullptr;
  if (FitsEasily(scale * total_bytes_, options, surroundings))
    return RoomyPlan();
  if (options.recompute == RecomputeMode::kAuto && graph_ == nullptr) {
    return nullptr;
  }
  return MakePlan(AsReplayed(Profile(rates, scale, surroundings)), options,
                  {.captured = true});
}

StepProfile KnownStep::Profile(const StepProfile::Rates& rates, double scale,
                               const Surroundings& surroundings) const {
  const auto scaled = [scale](auto value) {
    return static_cast<decltype(value)>(static_cast<double>(value) * scale);
  };
  StepProfile profile = outline_;
  profile.rates = rates;
  profile.rates.download = std::max(link_share_ * rates.download, 1e6);
  if (const auto [forward, whole] = ForwardAndStepNanos(); whole > forward) {
    const double others =
        kBurstiness * 1e9 * other_uploads_ / (scale * (whole - forward));
    profile.rates.upload =
        std::max({rates.upload - others, rates.upload / 8, 1e6});
  }
  profile.pinned_limit = surroundings.pinned_limit;
  for (StepProfile::Item& item : profile.items) {
    if (scale == 1) break;
    item.size = scaled(item.size);
    item.span_offset = 0;
    item.span_size = scaled(item.span_size);
  }
  for (size_t i = 0; i < profile.recipes.size(); ++i) {
    profile.recipes[i].nanos = scaled(recipe_nanos_[i]);
  }
  if (has_operations()) graph_->AddTo(profile, *surroundings.sites);
  for (size_t i = 0; i < profile.items.size(); ++i) {
    StepProfile::Item& item = profile.items[i];
    item.coded_size = static_cast<size_t>(
        std::ceil(coded_fractions_[i] * static_cast<double>(item.span_size)));
  }
  std::vector<uint32_t> call_events;
  if (!memory_.empty()) profile.memory.resize(profile.events.size());
  auto timed = call_nanos_.begin();
  uint32_t call = 0;
  for (size_t i = 0; i < profile.events.size(); ++i) {
    StepProfile::Event& event = profile.events[i];
    if (!IsCall(event.kind)) continue;
    if (timed != call_nanos_.end() && call == timed->first) {
      event.compute_nanos = scaled((timed++)->second);
    }
    if (!memory_.empty()) {
      profile.memory[i] =
          memory_.At(call, scale * total_bytes_, surroundings.level);
    }
    call_events.push_back(i);
    ++call;
  }
  for (size_t i = 0; i < memory_.last_held().size(); ++i) {
    profile.items[i].let_go = call_events[memory_.last_held()[i]] + 1;
  }
  return profile;
}

}  // namespace ferry::internal
