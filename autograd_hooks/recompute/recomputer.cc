#include "ferry/autograd_hooks/recompute/recomputer.h"

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {

absl::Status Replay::Run() {
  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream_.IsCapturing());
  timed_ = timed_ && !capturing;
  if (timed_) {
    FERRY_ASSIGN_OR_RETURN(interval_.begin, stream_.RecordTimed());
  }
  {
    const HostScope host(engine_.host_clock(), HostWork::kRecompute);
    FERRY_ASSIGN_OR_RETURN(results, recipe_.function(inputs, stream_));
  }
  // In most steps an operation is not checked.
  if (timed_ && recipe_.is_operation()) {
    FERRY_ASSIGN_OR_RETURN(interval_.end, stream_.RecordTimed());
  }
  for (const auto& [output, views] : wanted) {
    FERRY_RETURN_IF_ERROR(output.Check(results, engine_, stream_));
    if (capturing) continue;
    FERRY_RETURN_IF_ERROR(views.Check(results[output.index].storage(), engine_,
                                      stream_, checks_));
  }
  if (timed_ && !recipe_.is_operation()) {
    FERRY_ASSIGN_OR_RETURN(interval_.end, stream_.RecordTimed());
  }
  return absl::OkStatus();
}

bool Recomputer::Declare(RecipeState& recipe,
                         const std::vector<uint32_t>& inputs) {
  recipe.step = learner_.tracker().step();
  recipe.index = learner_.tracker().Declare(inputs);
  recipe.serial = NextSerial();
  learner_.FollowPlan();
  learner_.MeterCall(/*is_use=*/false);
  return recipe.depth <= max_depth_ && learner_.AdviseRecipe(recipe.index);
}

void Recomputer::AddOutput(const std::shared_ptr<RecipeState>& recipe,
                           RecipeOutput output) {
  // A storage that the step already knows, such as an input, existed before.
  if (learner_.IsCurrent(recipe->step) &&
      !learner_.tracker().Knows(output.identity) &&
      makers_.try_emplace(output.identity, recipe).second) {
    recipe->outputs.push_back(std::move(output));
  }
}

void Recomputer::Forget(const RecipeState& recipe) {
  for (const RecipeOutput& output : recipe.outputs) {
    makers_.erase(output.identity);
  }
  if (learner_.IsCurrent(recipe.step)) learner_.tracker().Forget(recipe.index);
}

void Recomputer::NoteItem(const Identity& identity, uint32_t item) {
  if (makers_.empty()) return;
  const auto maker = makers_.find(identity);
  if (maker != makers_.end() && learner_.IsCurrent(maker->second->step)) {
    learner_.tracker().AddOutput(maker->second->index, item);
  }
}

std::shared_ptr<RecipeState> Recomputer::ActiveMaker(
    const Identity& identity) const {
  if (makers_.empty()) return nullptr;
  const auto maker = makers_.find(identity);
  if (maker == makers_.end() || !maker->second->active) return nullptr;
  return maker->second;
}

absl::Status Recomputer::Prepare(Replay& replay) {
  for (const Replay::Wanted& wanted : replay.wanted) {
    replay.size_ += wanted.output.storage_size;
  }
  if (replay.recipe_.is_operation()) {
    learner_.operations().sites().CountReplay(replay.recipe_.site,
                                              replay.size_);
  }
  replay.timed_ = engine_.trace() != nullptr ||
                  observer_.ShouldTime(replay.size_, replay.stream_);
  return CollectChecks();
}

void Recomputer::Finish(Replay& replay, absl::string_view name) {
  for (RecipeCheck& check : replay.checks_) {
    check.site = replay.recipe_.site;
    checks_.Add(std::move(check));
  }
  if (!replay.timed_) return;
  Observer::Interval& run = replay.interval_;
  run.index = replay.recipe_.index;
  engine_.timeline().Add(kRecomputeTrack, name, replay.size_, run.begin,
                         run.end);
  if (replay.recipe_.is_operation()) {
    prover_.AddRun(replay.recipe_.site, replay.size_, std::move(run.begin),
                   std::move(run.end));
  } else if (learner_.IsCurrent(replay.recipe_.step)) {
    observer_.AddRecipeRun(std::move(run));
  }
}

}  // namespace ferry::internal
