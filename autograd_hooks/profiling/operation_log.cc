#include "ferry/autograd_hooks/profiling/operation_log.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

namespace ferry::internal {
namespace {

// A kind of step that has not come for this long is not waited for.
constexpr uint64_t kRecentSteps = 16;

}  // namespace

void OperationLog::BeginStep(const StepTracker& tracker, bool captured) {
  captured_ = captured;
  step_ = tracker.step();
  blocks_.clear();
  sites_.BeginStep(step_);
  departed_ = varied_ = met_stale_ = false;
  unmatched_ = 0;
  const auto wants = [&](const std::shared_ptr<KnownStep>& kind) {
    return kind->WantsGraph() && step_ - kind->last_seen <= kRecentSteps;
  };
  if (captured) return;
  if (tracker.kinds().empty() || std::ranges::any_of(tracker.kinds(), wants)) {
    recording_.emplace();
  }
}

std::optional<OperationGraph> OperationLog::TakeGraph(const StepProfile& seen) {
  if (recording_) recording_->Seal(seen);
  return std::exchange(recording_, std::nullopt);
}

void OperationLog::EndStep(KnownStep* kind,
                           std::optional<OperationGraph> graph) {
  if (kind != nullptr) {
    const bool changed = kind->WantsGraph();
    if (graph && kind->WantsGraph()) {
      kind->SetGraph(*std::move(graph));
    } else {
      const bool fits_badly =
          graph_ != nullptr && unmatched_ > graph_->operations.size() / 16;
      kind->NoteOperations(departed_ || fits_badly, plan_ != nullptr);
    }
    if (changed) ProveAgainIfDue();
  }
  Follow(nullptr, nullptr);
}

// A new operation might write to the results of the old ones. Steps that never
// repeat are proven again ever less often.
void OperationLog::ProveAgainIfDue() {
  if (std::cmp_greater(rounds_of_proofs_, std::bit_width(step_))) return;
  ++rounds_of_proofs_;
  sites_.ProveAgain();
}

void OperationLog::Follow(const KnownStep* kind,
                          std::shared_ptr<const Plan> plan) {
  plan_ = std::move(plan);
  if (plan_ == nullptr || graph_ != kind->graph()) next_ = 0;
  graph_ = plan_ != nullptr ? kind->graph() : nullptr;
  roomy_ = plan_ != nullptr && kind->IsRoomy(plan_.get());
  plan_replays_ =
      graph_ != nullptr && !roomy_ &&
      std::find(plan_->active_recipes.begin() + graph_->first_recipe,
                plan_->active_recipes.end(),
                true) != plan_->active_recipes.end();
}

uint32_t OperationLog::FindSite(uint64_t site) const {
  const auto& operations = graph_->operations;
  if (next_ < operations.size() && operations[next_].site == site) return next_;
  const auto found = graph_->by_site.find(site);
  return found == graph_->by_site.end() ? kNoIndex : found->second;
}

uint32_t OperationLog::FindLike(uint64_t signature, uint32_t call) const {
  using Operation = OperationGraph::Operation;
  const auto& operations = graph_->operations;
  const auto between_same_calls = std::ranges::equal_range(
      operations.begin() + next_, operations.end(), call, {}, &Operation::call);
  const auto found =
      std::ranges::find(between_same_calls, signature, &Operation::signature);
  return found == between_same_calls.end() ? kNoIndex
                                           : found - operations.begin();
}

OperationLog::Advice OperationLog::Advise(uint64_t site, uint64_t signature,
                                          uint32_t call,
                                          const PinnedPool& pool) {
  if (roomy_) return {};
  const Sites::Site* known = sites_.Meet(site);
  if (known != nullptr && known->refuted) return {};
  met_stale_ |= known != nullptr && known->stale;
  Advice advice = FindRole(known, site, signature, call, pool);
  const bool follows_plan = graph_ != nullptr && !departed_;
  if (!captured_) {
    // Plans are not made from the operations of a variation.
    advice.prove = sites_.NeedsProof(
        known, /*timed=*/!follows_plan ||
                   (advice.planned != nullptr && advice.planned->site == site));
  } else if (!follows_plan || known == nullptr || known->stale ||
             !known->is_replayable()) {
    advice.role = Role::kUnused;
  }
  return advice;
}

OperationLog::Advice OperationLog::FindRole(const Sites::Site* known,
                                            uint64_t site, uint64_t signature,
                                            uint32_t call,
                                            const PinnedPool& pool) {
  Advice advice = {.role = Role::kStandby, .unforeseen = true};
  if (graph_ == nullptr || departed_) return advice;

  uint32_t index = FindSite(site);
  advice.unforeseen = index == kNoIndex && !std::exchange(varied_, true);
  if (index == kNoIndex) {
    // See Note [Variations of a step].
    const bool is_new = known == nullptr || !known->proven_with_others;
    const PinnedPool::Stats pinned = pool.stats();
    const bool is_scarce = pinned.live_bytes > pinned.limit_bytes / 4 ||
                           pinned.limit_bytes < graph_->saved_bytes / 4;
    if (is_new || met_stale_ || is_scarce) {
      if (is_new) ProveAgainIfDue();
      departed_ = advice.departs = advice.unforeseen = true;
      return advice;
    }
    index = FindLike(signature, call);
    advice.is_extra = index == kNoIndex;
    unmatched_ += advice.is_extra ? 1 : 0;
    if (advice.is_extra) return advice;
  }
  next_ = index + 1;
  const bool active = plan_->active_recipes[graph_->first_recipe + index] &&
                      known != nullptr && known->is_replayable();
  advice.role = active ? Role::kPlanned : Role::kUnused;
  advice.planned = &graph_->operations[index];
  return advice;
}

}  // namespace ferry::internal
