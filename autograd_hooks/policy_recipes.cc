// Policy's part in recomputation: declaring recipes, and running them.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/policy.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {

RecipeHandle::~RecipeHandle() { policy->Forget(*state); }

absl::StatusOr<std::shared_ptr<RecipeHandle>> Policy::Declare(
    absl::Span<const Savable> inputs, RecomputeFunction function,
    Stream& stream) {
  FERRY_RETURN_IF_ERROR(CheckStream(stream));
  const HostScope host(engine_->host_clock(), HostWork::kPack);
  if (!function) return absl::InvalidArgumentError("a recipe needs a function");
  // Made before the call, so that a failure releases it after the lock.
  auto handle = std::make_shared<RecipeHandle>();
  handle->policy = shared_from_this();
  handle->state = std::make_shared<RecipeState>();
  RecipeState& recipe = *handle->state;
  recipe.function = std::move(function);
  recipe.stream = stream.shared_from_this();

  Call call(*this, stream);
  const Placement placement = scopes_.Current().placement;
  FERRY_RETURN_IF_ERROR(learner_.EnterStep(
      inputs.empty() ? StepProfile::Item()
                     : ItemOf(*inputs.front().tensor, placement)));
  std::vector<uint32_t> items;
  size_t size = 0;
  for (const Savable& input : inputs) {
    if (!IsManaged(*input.tensor, placement)) continue;
    const Identity identity = IdentityOf(input);
    items.push_back(FindItem(identity, ItemOf(*input.tensor, placement)));
    size += input.tensor->storage().size();
    const auto saved = stored_.find(identity);
    const RecipeState* maker = saved != stored_.end()
                                   ? saved->second->recipe.get()
                                   : ActiveMaker(identity).get();
    if (maker != nullptr)
      recipe.depth = std::max(recipe.depth, maker->depth + 1);
  }
  FERRY_RETURN_IF_ERROR(call.BeginTiming(size));
  recipe.step = learner_.tracker().step();
  recipe.index = learner_.tracker().Declare(items);
  learner_.FollowPlan();

  if (recipe.depth <= kMaxRecipeDepth && learner_.AdviseRecipe(recipe.index)) {
    auto item = items.begin();
    for (const Savable& input : inputs) {
      SavedView& view = *recipe.inputs.emplace_back(NewView(*input.tensor));
      if (IsManaged(*input.tensor, placement)) {
        FERRY_RETURN_IF_ERROR(Store(call, view, input, *item++));
      } else {
        HoldDirectly(view, *input.tensor, stream);
      }
    }
    recipe.active = true;
  }
  FERRY_RETURN_IF_ERROR(call.EndTiming());
  return handle;
}

absl::Status Policy::Produces(const std::shared_ptr<RecipeState>& recipe,
                              size_t index, Savable output) {
  FERRY_RETURN_IF_ERROR(engine_->device().health());
  const Tensor& tensor = *output.tensor;
  if (tensor.space() != MemorySpace::kDevice || tensor.numel() == 0) {
    return absl::OkStatus();
  }
  const Identity identity = IdentityOf(output);
  FERRY_ASSIGN_OR_RETURN(
      RecipeOutput described,
      RecipeOutput::Describe(index, identity, tensor,
                             options_.verify_recompute && recipe->active,
                             *engine_, *recipe->stream));
  const std::scoped_lock lock(mutex_);
  // A storage that the step already knows, an input for one, is not this
  // recipe's to make.
  if (!learner_.IsCurrent(recipe->step) || learner_.tracker().Knows(identity) ||
      stored_.contains(identity)) {
    return absl::OkStatus();
  }
  if (makers_.try_emplace(identity, recipe).second) {
    recipe->outputs.push_back(std::move(described));
  }
  return absl::OkStatus();
}

void Policy::Forget(const RecipeState& recipe) {
  if (engine_->device().InForkedChild()) return;
  const std::scoped_lock lock(mutex_);
  for (const RecipeOutput& output : recipe.outputs) {
    makers_.erase(output.identity);
  }
  if (learner_.IsCurrent(recipe.step)) learner_.tracker().Forget(recipe.index);
}

absl::Status Policy::NoteRecomputable(Stored& stored, const Tensor& view,
                                      Stream& stream) {
  stored.views.Add(view);
  // An unfinished entry is sealed when it is dropped.
  if (stored.unfinished) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream.IsCapturing());
  if (capturing) return absl::OkStatus();
  return stored.views.Seal(view.storage(), *engine_, stream);
}

absl::Status Policy::CheckRecomputed() {
  FERRY_RETURN_IF_ERROR(engine_->device().health());
  const HostScope host(engine_->host_clock(), HostWork::kUnpack);
  std::unique_lock lock(mutex_);
  const FenceSet outstanding = checks_.Outstanding();
  lock.unlock();
  FERRY_RETURN_IF_ERROR(outstanding.Synchronize());
  lock.lock();
  return checks_.Collect();
}

uint32_t Policy::FindItem(const Identity& identity,
                          const StepProfile::Item& item) {
  const auto [index, is_new] = learner_.tracker().FindOrAdd(identity, item);
  if (const auto maker = makers_.find(identity);
      is_new && maker != makers_.end() &&
      learner_.IsCurrent(maker->second->step)) {
    learner_.tracker().AddOutput(maker->second->index, index);
  }
  return index;
}

std::shared_ptr<RecipeState> Policy::ActiveMaker(
    const Identity& identity) const {
  const auto maker = makers_.find(identity);
  if (maker == makers_.end() || !maker->second->active) return nullptr;
  return maker->second;
}

absl::Status Policy::Recompute(Call& call, Stored& stored) {
  FERRY_RETURN_IF_ERROR(checks_.Collect());
  const RecipeState& recipe = *stored.recipe;
  Stream& stream = call.stream();
  std::vector<Tensor> inputs;
  std::vector<Tensor> results;
  const absl::Cleanup discard = [&] {
    for (const Tensor& tensor : inputs) call.Discard(tensor.storage());
    for (const Tensor& tensor : results) call.Discard(tensor.storage());
  };
  for (const std::shared_ptr<SavedView>& input : recipe.inputs) {
    FERRY_ASSIGN_OR_RETURN(inputs.emplace_back(), Restore(call, *input));
  }

  // The outputs that are saved, and that only this run can bring back.
  const auto wanted = [&](const RecipeOutput& output) -> Stored* {
    const auto it = stored_.find(output.identity);
    const bool missing = it != stored_.end() && it->second->recomputable &&
                         it->second->recipe.get() == &recipe &&
                         it->second->device == Form::kNone;
    return missing ? it->second.get() : nullptr;
  };
  std::vector<RecipeOutput> outputs;
  std::vector<CheckedViews> views;
  std::vector<RecipeCheck> checks;
  size_t size = 0;
  for (const RecipeOutput& output : recipe.outputs) {
    const Stored* missing = wanted(output);
    if (missing == nullptr) continue;
    outputs.push_back(output);
    views.push_back(missing->views);
    size += output.storage_size;
  }

  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream.IsCapturing());
  const bool timed = call.ShouldTime(size) || (engine_->trace() && !capturing);
  Observer::Interval run{.index = recipe.index, .begin = {}, .end = {}};
  const auto compute = [&]() -> absl::Status {
    if (timed) {
      FERRY_ASSIGN_OR_RETURN(run.begin, stream.RecordTimed());
    }
    {
      const HostScope host(engine_->host_clock(), HostWork::kRecompute);
      FERRY_ASSIGN_OR_RETURN(results, recipe.function(inputs, stream));
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      FERRY_RETURN_IF_ERROR(outputs[i].Check(results, *engine_, stream));
      if (capturing) continue;
      FERRY_RETURN_IF_ERROR(views[i].Check(results[outputs[i].index].storage(),
                                           *engine_, stream, checks));
    }
    if (timed) {
      FERRY_ASSIGN_OR_RETURN(run.end, stream.RecordTimed());
    }
    return absl::OkStatus();
  };
  {
    call.Unlock();
    const absl::Cleanup relock = [&] { call.Lock(); };
    FERRY_RETURN_IF_ERROR(Annotate(compute(), "recomputing a saved tensor"));
  }

  for (RecipeCheck& check : checks) checks_.Add(std::move(check));
  if (timed) {
    engine_->timeline().Add(kRecomputeTrack, stored.name, size, run.begin,
                            run.end);
    if (learner_.IsCurrent(recipe.step)) observer_.AddRecipeRun(std::move(run));
  }
  for (const RecipeOutput& output : outputs) {
    Stored* made = wanted(output);
    if (made == nullptr) continue;
    made->Hold(results[output.index].storage(), stream);
    scheduler_.Recomputed(*made);
    recomputed_bytes_ += made->size;
  }
  return absl::OkStatus();
}

}  // namespace ferry::internal
