// The store's entries that recipes make: when they may be dropped, what becomes
// of them if the trainer writes, and how they are brought back.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/lineage.h"
#include "ferry/autograd_hooks/planning/replay_order.h"
#include "ferry/autograd_hooks/store.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

// A result whose proof is unfinished is offloaded, up to this much on the host.
// Beyond that, pinning more would stall the host for longer than waiting for
// the device does. An input that the trainer still holds is then taken on
// trust: if it does change unseen, the check of the recomputed result raises.
constexpr size_t kMaxOffloadedAheadOfProof = kGiB;

Layout BytesLayout(size_t size) {
  return *Layout::Contiguous(DType::kBytes, {static_cast<int64_t>(size)});
}

}  // namespace

absl::Status Store::Declare(StoredRecipe& recipe,
                            absl::Span<const Savable> inputs) {
  Call call(*recipe.stream);
  {
    const MutexLock lock(&mutex_);
    const Scopes::Scope& scope = scopes_.Current();
    FERRY_RETURN_IF_ERROR(FollowCapture(call));
    // Pack will hold the results as they are.
    if (call.may_be_capturing && GraphOf(call) == 0 &&
        std::ranges::any_of(inputs, &Savable::may_change)) {
      return absl::OkStatus();
    }
    const StepProfile::Item first =
        inputs.empty() ? StepProfile::Item()
                       : Source::Of(inputs.front()).AsItem(scope.placement);
    FERRY_RETURN_IF_ERROR(EnterStep(call, &first));
    std::vector<uint32_t> items;
    size_t size = 0;
    for (const Savable& savable : inputs) {
      const Source input = Source::Of(savable);
      if (!IsManaged(input, scope.placement)) continue;
      const Identity& identity = input.identity;
      items.push_back(FindItem(identity, input.AsItem(scope.placement)));
      size += input.size;
      const auto saved = stored_.find(identity);
      const RecipeState* maker = saved != stored_.end()
                                     ? saved->second->recipe.get()
                                     : recomputer_.ActiveMaker(identity).get();
      if (maker != nullptr && !maker->is_operation()) {
        recipe.depth = std::max(recipe.depth, maker->depth + 1);
      }
    }
    FERRY_RETURN_IF_ERROR(BeginTiming(call, size));
    if (recomputer_.Declare(recipe, items)) {
      auto item = items.begin();
      for (const Savable& savable : inputs) {
        const Source input = Source::Of(savable);
        SavedView& view = NewView(input, SavedView::For::kFunction,
                                  recipe.inputs.emplace_back());
        if (IsManaged(input, scope.placement)) {
          FERRY_RETURN_IF_ERROR(Save(call, view, input, *item++, scope));
        } else {
          view.HoldDirectly(input, call.stream);
        }
      }
      recipe.active = true;
    }
  }
  return EndCall(call);
}

absl::Status Store::Produces(const std::shared_ptr<StoredRecipe>& recipe,
                             size_t index, Savable output) {
  const Identity identity = Source::Of(output).identity;
  FERRY_ASSIGN_OR_RETURN(
      RecipeOutput described,
      RecipeOutput::Describe(index, identity, *output.tensor,
                             options_.verify_recompute && recipe->active,
                             *engine_, *recipe->stream));
  const MutexLock lock(&mutex_);
  if (!stored_.contains(identity)) {
    recomputer_.AddOutput(recipe, std::move(described));
  }
  return absl::OkStatus();
}

void Store::Forget(const StoredRecipe& recipe) {
  if (device_.InForkedChild()) return;
  const MutexLock lock(&mutex_);
  recomputer_.Forget(recipe);
}

absl::Status Store::CheckRecomputed() {
  FenceSet outstanding;
  {
    const MutexLock lock(&mutex_);
    outstanding = recomputer_.checks().Outstanding();
  }
  FERRY_RETURN_IF_ERROR(outstanding.Synchronize());
  const MutexLock lock(&mutex_);
  return recomputer_.CollectChecks();
}

std::shared_ptr<StoredRecipe> Store::MakerOf(const Identity& identity) {
  const auto found = lineage_.values.find(identity);
  if (found == lineage_.values.end()) return nullptr;
  return lineage_.MakerFor(found->second, learner_.operations().recording());
}

bool Store::TakeMaker(Stored& stored,
                      const std::shared_ptr<StoredRecipe>& maker) const {
  if (stored.recipe != nullptr || !stored.unfinished ||
      stored.placement != Placement::kAuto || stored.size < options_.min_size) {
    return false;
  }
  stored.views = {};
  if (maker->checked) stored.views.Add(BytesLayout(stored.size), 0);
  stored.recipe = maker;
  return true;
}

void Store::AllowRecompute(Stored& stored,
                           const std::shared_ptr<StoredRecipe>& maker) {
  if (!TakeMaker(stored, maker)) return;
  scheduler_.AllowRecompute(stored, /*certain=*/!maker->stands_by);
}

bool Store::MayRecompute(const Stored& stored, bool wait) {
  const Scheduler::Ledger& ledger = scheduler_.ledger();
  Prover& prover = recomputer_.prover();
  prover.Collect().IgnoreError();
  const size_t may_pin =
      std::min<size_t>(kMaxOffloadedAheadOfProof,
                       engine_->pinned_pool().stats().limit_bytes / 4);
  const bool pressed =
      ledger.host_plain + ledger.host_coded + stored.size > may_pin;
  while (true) {
    const Verdict verdict =
        JudgeReplay(*stored.recipe, learner_.operations().sites());
    if (verdict != Verdict::kPending) {
      return verdict <= (pressed ? Verdict::kProvenSoFar : Verdict::kProven);
    }
    if (!(wait || pressed) || !prover.Await().value_or(false)) return false;
  }
}

absl::Status Store::CheckProofs(Call& call) {
  Prover& prover = recomputer_.prover();
  if (prover.is_watching()) {
    FERRY_RETURN_IF_ERROR(prover.CloseReleased(call.discarded));
  }
  return prover.Collect();
}

absl::StatusOr<Storage> Store::Duplicate(Call& call,
                                         const Storage& storage) const {
  const Layout layout = BytesLayout(storage.size());
  FERRY_ASSIGN_OR_RETURN(
      Storage copy, engine_->allocator().Allocate(storage.size(), call.stream));
  FERRY_ASSIGN_OR_RETURN(const Tensor to, Tensor::View(copy, layout));
  FERRY_ASSIGN_OR_RETURN(const Tensor from, Tensor::View(storage, layout));
  FERRY_RETURN_IF_ERROR(engine_->Copy(to, from, call.stream).status());
  return copy;
}

absl::Status Store::Retire(Call& call, const Identity& identity,
                           const Identity& old) {
  uint32_t item = kNoIndex;
  if (auto node = lineage_.values.extract(identity)) {
    Lineage::Value& value = node.mapped();
    if (value.maker != nullptr) RenameOutput(*value.maker, identity, old);
    item = value.item;
    lineage_.values.emplace(old, std::move(value));
  }
  const auto found = stored_.find(identity);
  if (found == stored_.end()) return absl::OkStatus();
  return DetachReaders(call, *found->second, old, item);
}

absl::Status Store::DetachReaders(Call& call, Stored& stored,
                                  const Identity& old, uint32_t item) {
  const bool made_by_operation = stored.recipe && stored.recipe->is_operation();
  if (!made_by_operation && stored.readers.empty()) return absl::OkStatus();
  // A large copy might not fit, so then it is better to rely on the fallback.
  const bool dropped =
      made_by_operation &&
      (stored.recomputable ||
       (stored.has_fallback && !stored.readers.empty() &&
        stored.size >= kSmallSize && MayRecompute(stored, /*wait=*/true)));
  if (made_by_operation) RenameOutput(*stored.recipe, stored.identity, old);
  if (dropped && stored.recomputable && !stored.unfinished &&
      stored.handles == stored.readers.size()) {
    stored_.erase(std::exchange(stored.identity, old));
    stored_[old] = &stored;
    return absl::OkStatus();
  }

  Storage copy;
  if (!dropped && !stored.readers.empty()) {
    ++stored.busy;
    const absl::Cleanup done = [&] { --stored.busy; };
    FERRY_RETURN_IF_ERROR(mover_.Acquire(stored));
    stored.WrapLoan();
    FERRY_ASSIGN_OR_RETURN(copy, Duplicate(call, stored.bytes));
  }
  std::shared_ptr<StoredRecipe> recipe;
  if (made_by_operation) {
    recipe = call.recipes.emplace_back(std::move(stored.recipe));
    scheduler_.Reopen(stored);
  }
  if (stored.readers.empty()) return absl::OkStatus();

  Stored& twin = *(stored_[old] = &entries_.New());
  twin.identity = old;
  twin.item = item;
  twin.capture = stored.capture;
  twin.is_intermediate = true;
  twin.size = twin.span_size = stored.size;
  twin.dtype = stored.dtype;
  twin.recomputable = dropped;
  twin.has_fallback = made_by_operation && !dropped;
  twin.recipe = std::move(recipe);
  if (!dropped) {
    twin.Hold(std::move(copy), call.stream);
    twin.span_at = stored.span_at;
  }
  twin.readers.swap(stored.readers);
  twin.handles = twin.readers.size();
  for (SavedView* reader : twin.readers) {
    reader->stored = &twin;
    twin.unread += reader->unread ? 1 : 0;
  }
  stored.unread -= twin.unread;
  stored.handles -= twin.handles;
  if (stored.handles == 0) {
    scheduler_.Remove(stored);
    DeviceMover::Abandon(stored);
    stored.WrapLoan();
    call.discarded.push_back(std::move(stored.bytes));
    call.recipes.push_back(std::move(stored.recipe));
    Remove(stored);
  }
  // The copy must stay whole, as the span of a restored entry is.
  const bool may_compress = twin.span_at == 0 && !twin.has_fallback;
  return scheduler_.Add(twin,
                        may_compress ? learner_.AdviseCompression(twin) : 0);
}

absl::Status Store::EndLineage(Call& call) {
  mover_.Bind(call);
  absl::Status status = recomputer_.prover().CloseAll(call.discarded);
  OperationGraph* graph = learner_.IsCurrent(lineage_.step)
                              ? learner_.operations().recording()
                              : nullptr;
  for (auto& [identity, value] : lineage_.values) {
    const auto found = stored_.find(identity);
    Stored* stored = found != stored_.end() ? found->second : nullptr;
    const bool held = stored != nullptr && stored->unfinished &&
                      mover_.HeldElsewhere(*stored);
    if (graph != nullptr && value.node != kNoIndex && !held) {
      graph->values[value.node].item = learner_.tracker().Find(identity);
    }
    // With no bytes, nothing shows whether the trainer still has the storage.
    const bool unseen = stored != nullptr && stored->recomputable &&
                        stored->recipe->is_operation() && !stored->unfinished &&
                        stored->handles == stored->readers.size();
    if (held || unseen) {
      status.Update(DetachReaders(call, *stored, FreshIdentity(), value.item));
    }
    if (value.maker) call.recipes.push_back(std::move(value.maker));
  }
  lineage_.values.erase(lineage_.values.begin(), lineage_.values.end());
  lineage_.has_recipes = false;
  ++lineage_.block;
  return status;
}

Stored* Store::Missing(const StoredRecipe& recipe,
                       const RecipeOutput& output) const {
  const auto it = stored_.find(output.identity);
  const bool missing = it != stored_.end() && it->second->recomputable &&
                       it->second->recipe.get() == &recipe &&
                       it->second->device == Form::kNone;
  return missing ? it->second : nullptr;
}

absl::Status Store::Recompute(Call& call, const Stored& stored) {
  std::vector<const StoredRecipe*> order;
  std::shared_ptr<StoredRecipe> last;
  // Each recipe's inputs stay where they are until it has read them.
  absl::flat_hash_map<const StoredRecipe*, std::vector<Stored*>> held;
  {
    const MutexLock lock(&mutex_);
    last = stored.recipe;
    // Another thread may have been first.
    if (!stored.recomputable) return absl::OkStatus();
    const auto missing = [&](const StoredRecipe* reader, auto add) {
      std::vector<Stored*>& inputs = held[reader];
      for (const SavedTensor& input : reader->inputs) {
        Stored* read = input.view_->stored;
        if (read == nullptr) continue;
        ++inputs.emplace_back(read)->busy;
        if (read->recomputable && read->device == Form::kNone) {
          add(read->recipe.get());
        }
      }
    };
    order = ReplayOrder<const StoredRecipe*>(last.get(), missing,
                                             &StoredRecipe::serial);
    if (learner_.meter().enabled()) learner_.meter().SetReplaying(true);
  }
  const absl::Cleanup done = [&] {
    const MutexLock lock(&mutex_);
    for (const auto& [recipe, inputs] : held) {
      for (Stored* input : inputs) --input->busy;
    }
    if (learner_.meter().enabled()) learner_.meter().SetReplaying(false);
  };
  for (const StoredRecipe* recipe : order) {
    FERRY_RETURN_IF_ERROR(RunRecipe(call, *recipe, held[recipe]));
  }
  return absl::OkStatus();
}

absl::Status Store::RunRecipe(Call& call, const StoredRecipe& recipe,
                              std::vector<Stored*>& held) {
  call.discarded.clear();
  Replay replay(recipe, *engine_, call.stream);
  replay.inputs.reserve(recipe.inputs.size());
  for (const SavedTensor& input : recipe.inputs) {
    FERRY_ASSIGN_OR_RETURN(replay.inputs.emplace_back(),
                           Restore(call, *input.view_, {}));
  }
  {
    const MutexLock lock(&mutex_);
    mover_.Bind(call);
    size_t size = 0;
    for (const RecipeOutput& output : recipe.outputs) {
      if (!recipe.in_place) size += output.storage_size;
      if (const Stored* missing = Missing(recipe, output)) {
        replay.wanted.push_back({output, missing->views});
      }
    }
    FERRY_RETURN_IF_ERROR(scheduler_.PrepareReplay(size));
    FERRY_RETURN_IF_ERROR(recomputer_.Prepare(replay));
    for (const SavedTensor& input : recipe.inputs) {
      SavedView& view = *input.view_;
      if (std::exchange(view.unread, false)) --view.stored->unread;
    }
    while (!held.empty()) {
      Stored& read = *held.back();
      held.pop_back();
      --read.busy;
      FERRY_RETURN_IF_ERROR(scheduler_.DropIfSpent(read));
    }
  }
  call.discarded.clear();
  if (recipe.in_place && replay.inputs.front().storage().IsShared()) {
    Tensor& first = replay.inputs.front();
    FERRY_ASSIGN_OR_RETURN(Storage copy, Duplicate(call, first.storage()));
    FERRY_ASSIGN_OR_RETURN(
        first, Tensor::View(std::move(copy), first.layout(), first.offset()));
  }
  FERRY_RETURN_IF_ERROR(Annotate(replay.Run(), "recomputing a saved tensor"));

  const MutexLock lock(&mutex_);
  const Stored* named = nullptr;
  for (const Replay::Wanted& wanted : replay.wanted) {
    Stored* made = Missing(recipe, wanted.output);
    if (made == nullptr) continue;
    made->Hold(replay.results[wanted.output.index].storage(), call.stream);
    made->may_offload = recipe.is_operation();
    made->may_be_stale = made->is_replayed && capture_.id == 0;
    scheduler_.Recomputed(*made);
    named = made;
  }
  recomputer_.Finish(replay, named != nullptr ? named->name : "");
  // Held through this call, the function's other results are not evicted before
  // backward has had a chance to ask for them.
  for (const auto* tensors : {&replay.inputs, &replay.results}) {
    for (const Tensor& t : *tensors) call.discarded.push_back(t.storage());
  }
  return absl::OkStatus();
}

}  // namespace ferry::internal
