#include "ferry/autograd_hooks/profiling/operation_log.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

namespace ferry::internal {
namespace {

// A kind of step that has not come for this long is not waited for.
constexpr uint64_t kRecentSteps = 16;

}  // namespace

void OperationLog::BeginStep(const StepTracker& tracker) {
  step_ = tracker.step();
  blocks_.clear();
  departed_ = false;
  const auto wants = [&](const std::shared_ptr<KnownStep>& kind) {
    return kind->WantsGraph() && step_ - kind->last_seen <= kRecentSteps;
  };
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
      kind->NoteOperations(departed_, plan_ != nullptr);
    }
    if (changed) ProveAgainIfDue();
  }
  Follow(nullptr, nullptr);
}

// A new operation might write to the results of the old ones. Steps that never
// repeat are proven again ever less often.
void OperationLog::ProveAgainIfDue() {
  if (step_ < next_round_) return;
  sites_.ProveAgain();
  next_round_ = 2 * step_;
}

void OperationLog::Follow(const KnownStep* kind,
                          std::shared_ptr<const Plan> plan) {
  plan_ = std::move(plan);
  graph_ = plan_ != nullptr ? kind->graph() : nullptr;
  roomy_ = plan_ != nullptr && kind->IsRoomy(plan_.get());
  plan_replays_ =
      graph_ != nullptr && !roomy_ &&
      std::find(plan_->active_recipes.begin() + graph_->first_recipe,
                plan_->active_recipes.end(),
                true) != plan_->active_recipes.end();
}

OperationLog::Advice OperationLog::Advise(uint64_t site) {
  if (roomy_) return {};
  const Sites::Site* known = sites_.Find(site);
  if (known != nullptr && known->refuted) return {};
  Advice advice = {Role::kStandby, sites_.NeedsProof(site)};
  if (graph_ == nullptr || departed_) return advice;
  const auto found = graph_->by_site.find(site);
  if (found == graph_->by_site.end()) {
    departed_ = advice.departs = true;
    ProveAgainIfDue();

    return advice;
  }
  const bool active =
      plan_->active_recipes[graph_->first_recipe + found->second] &&
      known != nullptr && known->is_replayable();
  advice.role = active ? Role::kPlanned : Role::kUnused;
  advice.planned = &graph_->operations[found->second];
  return advice;
}

}  // namespace ferry::internal
