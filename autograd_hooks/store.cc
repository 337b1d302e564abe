#include "ferry/autograd_hooks/store.h"

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/planning/sizing.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

Identity IdentityOf(Savable tensor) {
  // No storage reaches this version, so the two kinds of identity never meet.
  if (tensor.identity != 0) return {tensor.identity, ~uint64_t{0}};
  const Storage& storage = tensor.tensor->storage();
  return {storage.id(), storage.version()};
}

StepProfile::Item ItemOf(const Tensor& tensor, Placement placement) {
  const size_t size = tensor.storage().size();
  return {.size = size,
          .span_size = size,
          .dtype = tensor.dtype(),
          .placement = placement};
}

void HoldDirectly(SavedView& view, const Tensor& tensor, Stream& stream) {
  view.direct = tensor.storage();
  if (tensor.storage().device() == &stream.device() &&
      tensor.space() == MemorySpace::kDevice) {
    view.direct_writer = stream.shared_from_this();
  }
}

absl::Status CheckVersion(const SavedView& view) {
  const uint64_t now = view.version->load();
  if (now == view.saved_version) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "a saved ", view.layout.ToString(),
      " was modified before backward used it (its storage is at version ", now,
      ", and was saved at ", view.saved_version,
      "); save a copy, or change it later"));
}

}  // namespace

Store::Store(TransferEngine& engine, SavedTensorOptions options)
    : engine_(engine.shared_from_this()),
      device_(engine.device()),
      options_(std::move(options)),
      // The host's allocators promise less alignment than a GPU's.
      alignment_(device_.kind() == DeviceKind::kHost ? 16 : Device::kAlignment),
      scopes_(options_.rules),
      observer_(engine.pinned_pool()),
      pinning_(options_.compression),
      mover_(engine, observer_, pinning_),
      scheduler_(mover_, options_.device_budget),
      learner_(engine, options_, observer_, pinning_, scheduler_),
      recomputer_(engine, observer_, learner_),
      reporter_(engine, scheduler_) {}

absl::Status Store::BeginTiming(Call& call, size_t size) {
  if (!observer_.ShouldTime(size, call.stream)) return absl::OkStatus();
  call.timed_step = learner_.tracker().step();
  call.timed.index = learner_.tracker().calls();
  FERRY_ASSIGN_OR_RETURN(call.timed.begin, call.stream.RecordTimed());
  return absl::OkStatus();
}

absl::Status Store::EndTiming(Call& call) {
  if (call.timed.begin.empty()) return absl::OkStatus();
  call.discarded.clear();  // The waits that this queues belong to the call.
  FERRY_ASSIGN_OR_RETURN(call.timed.end, call.stream.RecordTimed());
  const MutexLock lock(&mutex_);
  if (learner_.IsCurrent(call.timed_step)) {
    observer_.AddCall(std::move(call.timed));
  }
  return absl::OkStatus();
}

bool Store::IsManaged(const Tensor& tensor, Placement placement) const {
  return tensor.numel() > 0 && tensor.storage().device() == &device_ &&
         tensor.space() == MemorySpace::kDevice &&
         placement != Placement::kExclude &&
         (resident_.empty() || !resident_.contains(tensor.storage().id()));
}

SavedView& Store::NewView(const Tensor& tensor, SavedTensor& owner) {
  assert(!owner);
  if (self_ == nullptr) self_ = shared_from_this();
  owner.view_ = &views_.New(*this, tensor);
  return *owner.view_;
}

uint32_t Store::FindItem(const Identity& identity,
                         const StepProfile::Item& item) {
  const auto [index, is_new] = learner_.tracker().FindOrAdd(identity, item);
  if (is_new) recomputer_.NoteItem(identity, index);
  return index;
}

absl::StatusOr<SavedTensor> Store::Pack(Savable savable, Stream& stream) {
  const Tensor& tensor = *savable.tensor;
  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream.IsCapturing());
  SavedTensor saved;
  Call call(stream);
  call.may_be_capturing = capturing;
  {
    const MutexLock lock(&mutex_);
    SavedView& view = NewView(tensor, saved);
    const Scopes::Scope& scope = scopes_.Current();
    if (!IsManaged(tensor, scope.placement) ||
        (capturing && savable.may_change)) {
      HoldDirectly(view, tensor, stream);
      const bool resident = resident_.contains(tensor.storage().id());
      (resident ? counts_.resident : counts_.passed_through).Add();
      return saved;
    }
    const StepProfile::Item item = ItemOf(tensor, scope.placement);
    FERRY_RETURN_IF_ERROR(learner_.EnterStep(item));
    FERRY_RETURN_IF_ERROR(BeginTiming(call, item.size));
    view.step = learner_.tracker().step();
    view.item = FindItem(IdentityOf(savable), item);
    learner_.tracker().Save(view.item);
    learner_.FollowPlan();
    FERRY_RETURN_IF_ERROR(Save(call, view, savable, view.item, scope));
    // Each replay of the graph writes these bytes anew, at the same address.
    if (capturing) scheduler_.Place(*view.stored, Placement::kKeep);
    reporter_.CountSave();
  }
  FERRY_RETURN_IF_ERROR(EndTiming(call));
  return saved;
}

absl::Status Store::Save(Call& call, SavedView& view, Savable savable,
                         uint32_t item, const Scopes::Scope& scope) {
  mover_.Bind(call);
  const auto [slot, is_new] = stored_.try_emplace(IdentityOf(savable));
  if (is_new) slot->second = &entries_.New();
  Stored& stored = *slot->second;
  stored.identity = slot->first;
  stored.item = item;
  ++stored.handles;
  view.stored = &stored;
  const absl::Status status =
      is_new ? SaveNew(call, stored, savable, scope)
             : SaveAgain(call, stored, savable, scope.placement);
  StepProfile::Item& seen = learner_.tracker().item(item);
  if (seen.placement == Placement::kAuto) seen.placement = scope.placement;
  seen.span_offset = stored.span_offset;
  seen.span_size = stored.span_size;
  reporter_.TraceLevels();
  if (!status.ok() || !stored.recomputable) return status;

  // See Note [Checking recomputed tensors]. The checksums of an unfinished
  // entry are taken when it is dropped.
  stored.views.Add(*savable.tensor);
  if (stored.unfinished) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const bool capturing, call.stream.IsCapturing());
  if (capturing) return absl::OkStatus();
  return stored.views.Seal(savable.tensor->storage(), *engine_, call.stream);
}

absl::Status Store::SaveNew(Call& call, Stored& stored, Savable savable,
                            const Scopes::Scope& scope) {
  const Tensor& tensor = *savable.tensor;
  const Storage& storage = tensor.storage();
  stored.size = storage.size();
  stored.dtype = tensor.dtype();
  stored.placement =
      PlacementForSize(scope.placement, stored.size, options_.min_size);
  stored.skew = reinterpret_cast<uintptr_t>(storage.data()) & (alignment_ - 1);
  stored.Cover(tensor.offset(), tensor.span_bytes());
  learner_.AdviseSpan(stored);
  if (reporter_.tracing()) {
    stored.name = absl::StrCat(scope.path, scope.path.empty() ? "" : ": ",
                               tensor.layout().ToString());
  }
  if (stored.placement != Placement::kKeep) {
    stored.recipe = std::static_pointer_cast<StoredRecipe>(
        recomputer_.ActiveMaker(stored.identity));
  }
  stored.recomputable = stored.recipe != nullptr;
  stored.may_change = savable.may_change;
  // The rest of a view's storage may be written later, as in an arena. A
  // framework that gives identities would give it a new one then.
  stored.unfinished =
      savable.may_change ||
      (savable.identity == 0 && !stored.recomputable &&
       std::min(tensor.nbytes(), tensor.span_bytes()) < stored.size);
  if (!stored.recomputable || stored.unfinished) {
    stored.Hold(storage, call.stream);
  }
  return scheduler_.Add(stored, learner_.AdviseCompression(stored));
}

absl::Status Store::SaveAgain(Call& call, Stored& stored, Savable savable,
                              Placement placement) {
  const Tensor& tensor = *savable.tensor;
  if (stored.placement == Placement::kAuto && placement != Placement::kAuto) {
    scheduler_.Place(stored, placement);
  }
  const bool covered = stored.Covers(tensor.offset(), tensor.span_bytes());
  const bool whole =
      stored.device == Form::kPlain && stored.device_size == stored.size;
  const bool copied =
      !stored.recomputable && (!whole || stored.host != Form::kNone);
  const bool kept = stored.placement == Placement::kKeep;
  // The trainer holds a finished entry again, and may write to it.
  const bool reopened = savable.may_change && !stored.unfinished;
  if ((copied && !covered) || (kept && !whole) || reopened) {
    DeviceMover::Abandon(stored);
    scheduler_.Restart(stored);
    stored.recomputable = false;
    // With the whole storage taken, no further view can fall outside the span.
    stored.Cover(0, stored.size);
    call.discarded.push_back(std::move(stored.bytes));
    stored.Hold(tensor.storage(), call.stream);
    stored.ForgetCopies();
    if (savable.may_change) scheduler_.Reopen(stored);
  } else if (!covered) {
    stored.Cover(tensor.offset(), tensor.span_bytes());
    stored.span_at = stored.span_offset;
    if (stored.unfinished) {
      stored.coded_capacity = learner_.AdviseCompression(stored);
    }
  }
  if (stored.unfinished) {
    if (kept) scheduler_.Reopen(stored);  // It is no longer to be recomputed.
    if (stored.writer.get() != &call.stream) {
      FERRY_ASSIGN_OR_RETURN(const Fence written, call.stream.Record());
      stored.other_writes.Add(written);
    }
  }
  return scheduler_.SaveAgain(stored);
}

absl::StatusOr<Tensor> Store::Unpack(const SavedView& view, Stream& stream,
                                     bool writable) {
  Call call(stream);
  absl::StatusOr<Tensor> tensor = Restore(call, view, writable);
  if (tensor.ok()) {
    if (absl::Status timed = EndTiming(call); !timed.ok()) tensor = timed;
  }
  return tensor;
}

absl::StatusOr<Tensor> Store::Restore(Call& call, const SavedView& view,
                                      bool writable) {
  FERRY_RETURN_IF_ERROR(CheckVersion(view));
  if (view.stored == nullptr) {
    if (view.direct_writer != nullptr) {
      FERRY_RETURN_IF_ERROR(call.stream.WaitFor(*view.direct_writer));
      view.direct.RecordStream(call.stream);
    }
    return Tensor::View(view.direct, view.layout, view.offset);
  }

  Stored& stored = *view.stored;
  bool missing = false;
  {
    const MutexLock lock(&mutex_);
    mover_.Bind(call);
    FERRY_RETURN_IF_ERROR(RecordUse(call, view));
    missing = stored.recomputable && stored.device == Form::kNone;
    ++stored.busy;
    absl::Cleanup done = [&] { --stored.busy; };
    if (!missing) {
      FERRY_RETURN_IF_ERROR(scheduler_.PrepareUse(stored));
      if (call.discarded.empty()) return HandBack(call, view, writable);
    }
    std::move(done).Cancel();
  }
  const absl::Cleanup done = [&] {
    const MutexLock lock(&mutex_);
    --stored.busy;
  };
  if (missing) {
    FERRY_RETURN_IF_ERROR(Recompute(call, stored));
    const MutexLock lock(&mutex_);
    mover_.Bind(call);
    FERRY_RETURN_IF_ERROR(scheduler_.PrepareUse(stored));
  }
  // What was evicted is freed first, so that a fetch can reuse its memory.
  call.discarded.clear();
  const MutexLock lock(&mutex_);
  mover_.Bind(call);
  return HandBack(call, view, writable);
}

absl::Status Store::RecordUse(Call& call, const SavedView& view) {
  if (!learner_.IsCurrent(view.step)) return absl::OkStatus();
  const Stored& stored = *view.stored;
  FERRY_RETURN_IF_ERROR(BeginTiming(call, stored.size));
  const bool lent = stored.state == Entry::State::kLent ||
                    stored.state == Entry::State::kHeld;
  if (lent && stored.uses == 0 && mover_.HeldElsewhere(stored)) {
    learner_.tracker().item(view.item).held = true;
  }
  learner_.tracker().Use(view.item);
  learner_.FollowPlan();
  scheduler_.CountUse();
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Store::HandBack(Call& call, const SavedView& view,
                                       bool writable) {
  Stored& stored = *view.stored;
  FERRY_RETURN_IF_ERROR(scheduler_.Use(stored));
  if (writable) {
    // The trainer may change these bytes, so every copy of them is void.
    if (stored.reuser != nullptr && stored.fetched.empty()) {
      FERRY_RETURN_IF_ERROR(call.stream.WaitFor(stored.offloaded));
    }
    scheduler_.Reopen(stored);
    stored.ForgetCopies();
    stored.fetched = Fence();
    stored.writer = call.stream.shared_from_this();
  }
  reporter_.TraceLevels();
  return Tensor::View(stored.bytes, view.layout,
                      view.offset - stored.span_offset + stored.span_at);
}

void Store::Release(SavedView& view) {
  if (device_.InForkedChild()) return;
  // These outlive the lock.
  std::shared_ptr<Store> self;
  std::shared_ptr<StoredRecipe> recipe;
  Storage bytes = std::move(view.direct);
  const MutexLock lock(&mutex_);
  if (Stored* stored = view.stored; stored && --stored->handles == 0) {
    scheduler_.Remove(*stored);
    DeviceMover::Abandon(*stored);
    bytes = std::move(stored->bytes);
    recipe = std::move(stored->recipe);
    stored_.erase(stored->identity);
    entries_.Delete(*stored);
    reporter_.TraceLevels();
  }
  if (learner_.IsCurrent(view.step)) learner_.Release(view.item);
  views_.Delete(view);
  if (views_.live() == 0) self = std::move(self_);
}

absl::Status Store::Settle(Stream& stream) {
  Call call(stream);
  const MutexLock lock(&mutex_);
  mover_.Bind(call);
  FERRY_RETURN_IF_ERROR(scheduler_.Settle());
  reporter_.TraceLevels();
  return recomputer_.checks().Collect();
}

absl::Status Store::Declare(StoredRecipe& recipe,
                            absl::Span<const Savable> inputs) {
  Call call(*recipe.stream);
  {
    const MutexLock lock(&mutex_);
    const Scopes::Scope& scope = scopes_.Current();
    FERRY_RETURN_IF_ERROR(learner_.EnterStep(
        inputs.empty() ? StepProfile::Item()
                       : ItemOf(*inputs.front().tensor, scope.placement)));
    std::vector<uint32_t> items;
    size_t size = 0;
    for (const Savable& input : inputs) {
      if (!IsManaged(*input.tensor, scope.placement)) continue;
      const Identity identity = IdentityOf(input);
      items.push_back(
          FindItem(identity, ItemOf(*input.tensor, scope.placement)));
      size += input.tensor->storage().size();
      const auto saved = stored_.find(identity);
      const RecipeState* maker = saved != stored_.end()
                                     ? saved->second->recipe.get()
                                     : recomputer_.ActiveMaker(identity).get();
      if (maker != nullptr) {
        recipe.depth = std::max(recipe.depth, maker->depth + 1);
      }
    }
    FERRY_RETURN_IF_ERROR(BeginTiming(call, size));
    if (recomputer_.Declare(recipe, items)) {
      auto item = items.begin();
      for (const Savable& input : inputs) {
        SavedView& view = NewView(*input.tensor, recipe.inputs.emplace_back());
        if (IsManaged(*input.tensor, scope.placement)) {
          FERRY_RETURN_IF_ERROR(Save(call, view, input, *item++, scope));
        } else {
          HoldDirectly(view, *input.tensor, call.stream);
        }
      }
      recipe.active = true;
    }
  }
  return EndTiming(call);
}

absl::Status Store::Produces(const std::shared_ptr<StoredRecipe>& recipe,
                             size_t index, Savable output) {
  const Identity identity = IdentityOf(output);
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

Stored* Store::Missing(const StoredRecipe& recipe,
                       const RecipeOutput& output) const {
  const auto it = stored_.find(output.identity);
  const bool missing = it != stored_.end() && it->second->recomputable &&
                       it->second->recipe.get() == &recipe &&
                       it->second->device == Form::kNone;
  return missing ? it->second : nullptr;
}

absl::Status Store::Recompute(Call& call, const Stored& stored) {
  const StoredRecipe& recipe = *stored.recipe;
  Replay replay(recipe, *engine_, call.stream);
  for (const SavedTensor& input : recipe.inputs) {
    FERRY_ASSIGN_OR_RETURN(replay.inputs.emplace_back(),
                           Restore(call, *input.view_, /*writable=*/false));
  }
  {
    const MutexLock lock(&mutex_);
    for (const RecipeOutput& output : recipe.outputs) {
      if (const Stored* missing = Missing(recipe, output)) {
        replay.wanted.push_back({output, missing->views});
      }
    }
    FERRY_RETURN_IF_ERROR(recomputer_.Prepare(replay));
  }
  call.discarded.clear();
  FERRY_RETURN_IF_ERROR(Annotate(replay.Run(), "recomputing a saved tensor"));

  const MutexLock lock(&mutex_);
  recomputer_.Finish(replay, stored.name);
  for (const Replay::Wanted& wanted : replay.wanted) {
    Stored* made = Missing(recipe, wanted.output);
    if (made == nullptr) continue;
    made->Hold(replay.results[wanted.output.index].storage(), call.stream);
    scheduler_.Recomputed(*made);
  }
  // Held through this call, the function's other results are not evicted before
  // backward has had a chance to ask for them.
  for (const auto* tensors : {&replay.inputs, &replay.results}) {
    for (const Tensor& t : *tensors) call.discarded.push_back(t.storage());
  }
  return absl::OkStatus();
}

absl::Status Store::CheckRecomputed() {
  FenceSet outstanding;
  {
    const MutexLock lock(&mutex_);
    outstanding = recomputer_.checks().Outstanding();
  }
  FERRY_RETURN_IF_ERROR(outstanding.Synchronize());
  const MutexLock lock(&mutex_);
  return recomputer_.checks().Collect();
}

uint64_t Store::OpenScope(absl::string_view tag, Placement placement) {
  if (device_.InForkedChild()) return 0;
  const MutexLock lock(&mutex_);
  return scopes_.Open(tag, placement);
}

void Store::CloseScope(uint64_t id) {
  if (device_.InForkedChild()) return;
  const MutexLock lock(&mutex_);
  scopes_.Close(id);
}

void Store::SetResident(const Storage& storage, bool resident) {
  const MutexLock lock(&mutex_);
  if (resident && storage) {
    resident_.insert(storage.id());
  } else {
    resident_.erase(storage.id());
  }
}

absl::StatusOr<StepProfile> Store::Profile() {
  FenceSet outstanding;
  {
    const MutexLock lock(&mutex_);
    if (learner_.tracker().last() == nullptr) {
      return absl::FailedPreconditionError(
          "there is no profile yet; run a forward and a backward pass that "
          "save tensors first");
    }
    outstanding = observer_.Outstanding();
  }
  FERRY_RETURN_IF_ERROR(outstanding.Synchronize());
  FERRY_RETURN_IF_ERROR(MeasureBandwidth(*engine_));
  const MutexLock lock(&mutex_);
  FERRY_RETURN_IF_ERROR(observer_.Collect());
  return learner_.tracker().last()->Profile(learner_.Rates());
}

SavedTensors::Stats Store::stats() {
  const MutexLock lock(&mutex_);
  return reporter_.Stats(counts_, observer_, learner_.tracker());
}

void Store::ResetPeaks() {
  const MutexLock lock(&mutex_);
  scheduler_.ResetPeaks();
}

std::string Store::TakeWarning() {
  const MutexLock lock(&mutex_);
  return reporter_.Warning(scheduler_.TakeShortfall(), options_.device_budget);
}

}  // namespace ferry::internal
