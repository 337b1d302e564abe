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

inline absl::Status Store::BeginTiming(Call& call, size_t size) {
  if (!observer_.ShouldTime(size, call.stream)) return absl::OkStatus();
  call.timed_step = learner_.tracker().step();
  call.timed.index = learner_.tracker().calls();
  FERRY_ASSIGN_OR_RETURN(call.timed.begin, call.stream.RecordTimed());
  return absl::OkStatus();
}

absl::Status Store::EndTiming(Call& call) {
  call.discarded.clear();  // The waits that this queues belong to the call.
  FERRY_ASSIGN_OR_RETURN(call.timed.end, call.stream.RecordTimed());
  const MutexLock lock(&mutex_);
  if (learner_.IsCurrent(call.timed_step)) {
    observer_.AddCall(std::move(call.timed));
  }
  return absl::OkStatus();
}

inline bool Store::IsManaged(const Source& source, Placement placement) const {
  if (source.layout.numel() == 0 || placement == Placement::kExclude) {
    return false;
  }
  const Storage* storage = source.storage;
  return storage == nullptr ||
         (storage->device() == &device_ &&
          storage->space() == MemorySpace::kDevice &&
          (resident_.empty() || !resident_.contains(storage->id())));
}

inline SavedView& Store::NewView(const Source& source, SavedTensor& owner) {
  assert(!owner);
  if (self_ == nullptr) self_ = shared_from_this();
  owner.view_ = &views_.New(*this, source);
  return *owner.view_;
}

inline uint32_t Store::FindItem(const Identity& identity,
                                const StepProfile::Item& item) {
  const auto [index, is_new] = learner_.tracker().FindOrAdd(identity, item);
  if (is_new) recomputer_.NoteItem(identity, index);
  return index;
}

absl::StatusOr<SavedTensor> Store::Pack(const Source& source, Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream.IsCapturing());
  SavedTensor saved;
  Call call(stream);
  call.may_be_capturing = capturing;
  {
    const MutexLock lock(&mutex_);
    SavedView& view = NewView(source, saved);
    const Scopes::Scope& scope = scopes_.Current();
    if (!IsManaged(source, scope.placement) ||
        (capturing && source.may_change)) {
      view.HoldDirectly(source, stream);
      const bool resident = resident_.contains(view.direct.id());
      (resident ? counts_.resident : counts_.passed_through).Add();
      return saved;
    }
    const StepProfile::Item item = source.AsItem(scope.placement);
    FERRY_RETURN_IF_ERROR(learner_.EnterStep(item));
    FERRY_RETURN_IF_ERROR(BeginTiming(call, item.size));
    view.step = learner_.tracker().step();
    view.item = FindItem(source.identity, item);
    learner_.tracker().Save(view.item);
    learner_.FollowPlan();
    FERRY_RETURN_IF_ERROR(Save(call, view, source, view.item, scope));
    // Each replay of the graph writes these bytes anew, at the same address.
    if (capturing) scheduler_.Place(*view.stored, Placement::kKeep);
    reporter_.CountSave();
  }
  if (call.is_timed()) FERRY_RETURN_IF_ERROR(EndTiming(call));
  return saved;
}

absl::Status Store::Save(Call& call, SavedView& view, const Source& source,
                         uint32_t item, const Scopes::Scope& scope) {
  mover_.Bind(call);
  const auto [slot, is_new] = stored_.try_emplace(source.identity);
  if (is_new) slot->second = &entries_.New();
  Stored& stored = *slot->second;
  stored.identity = slot->first;
  stored.item = item;
  ++stored.handles;
  view.stored = &stored;
  absl::Status status = is_new
                            ? SaveNew(call, stored, source, scope)
                            : SaveAgain(call, stored, source, scope.placement);
  StepProfile::Item& seen = learner_.tracker().item(item);
  if (seen.placement == Placement::kAuto) seen.placement = scope.placement;
  seen.span_offset = stored.span_offset;
  seen.span_size = stored.span_size;
  reporter_.TraceLevels();
  if (!status.ok() || !stored.recomputable) return status;

  // See Note [Checking recomputed tensors]. The checksums of an unfinished
  // entry are taken when it is dropped.
  stored.views.Add(source.layout, source.offset);
  if (stored.unfinished) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const bool capturing, call.stream.IsCapturing());
  if (capturing) return absl::OkStatus();
  return stored.views.Seal(*source.storage, *engine_, call.stream);
}

absl::Status Store::SaveNew(Call& call, Stored& stored, const Source& source,
                            const Scopes::Scope& scope) {
  stored.size = source.size;
  stored.dtype = source.layout.dtype();
  stored.placement =
      PlacementForSize(scope.placement, stored.size, options_.min_size);
  stored.skew = reinterpret_cast<uintptr_t>(source.data) & (alignment_ - 1);
  stored.Cover(source.offset, source.layout.span_bytes());
  learner_.AdviseSpan(stored);
  if (reporter_.tracing()) {
    stored.name = absl::StrCat(scope.path, scope.path.empty() ? "" : ": ",
                               source.layout.ToString());
  }
  if (stored.placement != Placement::kKeep) {
    stored.recipe = std::static_pointer_cast<StoredRecipe>(
        recomputer_.ActiveMaker(stored.identity));
  }
  stored.recomputable = stored.recipe != nullptr;
  stored.may_change = source.may_change;
  stored.unfinished =
      source.may_change || (source.shares_storage && !stored.recomputable);
  if (source.loan != nullptr) {
    stored.Hold(std::move(*source.loan), call.stream);
  } else if (!stored.recomputable || stored.unfinished) {
    stored.Hold(*source.storage, call.stream);
  }
  return scheduler_.Add(stored, learner_.AdviseCompression(stored));
}

absl::Status Store::SaveAgain(Call& call, Stored& stored, const Source& source,
                              Placement placement) {
  if (stored.placement == Placement::kAuto && placement != Placement::kAuto) {
    scheduler_.Place(stored, placement);
  }
  const bool covered = stored.Covers(source.offset, source.layout.span_bytes());
  const bool whole =
      stored.device == Form::kPlain && stored.device_size == stored.size;
  const bool copied =
      !stored.recomputable && (!whole || stored.host != Form::kNone);
  const bool kept = stored.placement == Placement::kKeep;
  // The trainer holds a finished entry again, and may write to it.
  const bool reopened = source.may_change && !stored.unfinished;
  if ((copied && !covered) || (kept && !whole) || reopened) {
    DeviceMover::Abandon(stored);
    scheduler_.Restart(stored);
    stored.recomputable = false;
    // With the whole storage taken, no further view can fall outside the span.
    stored.Cover(0, stored.size);
    stored.WrapLoan();
    call.discarded.push_back(std::move(stored.bytes));
    stored.Hold(source.TakeStorage(call.stream), call.stream);
    stored.ForgetCopies();
    if (source.may_change) scheduler_.Reopen(stored);
  } else if (!covered) {
    stored.Cover(source.offset, source.layout.span_bytes());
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
                                     const UnpackRequest& request) {
  Call call(stream);
  absl::StatusOr<Tensor> tensor = Restore(call, view, request);
  if (call.is_timed() && tensor.ok()) {
    if (absl::Status timed = EndTiming(call); !timed.ok()) tensor = timed;
  }
  return tensor;
}

absl::StatusOr<Tensor> Store::Restore(Call& call, const SavedView& view,
                                      const UnpackRequest& request) {
  FERRY_RETURN_IF_ERROR(view.CheckVersion());
  if (view.stored == nullptr) return view.UnpackDirect(call.stream);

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
      if (call.discarded.empty()) return HandBack(call, view, request);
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
  return HandBack(call, view, request);
}

inline absl::Status Store::RecordUse(Call& call, const SavedView& view) {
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
                                       const UnpackRequest& request) {
  Stored& stored = *view.stored;
  FERRY_RETURN_IF_ERROR(scheduler_.Use(stored));
  if (request.writable) {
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
  if (stored.loan && request.take_back != nullptr) {
    request.take_back(stored.loan.context.get(), request.argument);
    return Tensor();
  }
  stored.WrapLoan();
  return Tensor::View(stored.bytes, view.layout,
                      view.offset - stored.span_offset + stored.span_at);
}

void Store::Release(SavedView& view) {
  if (device_.InForkedChild()) return;
  // These outlive the lock.
  std::shared_ptr<Store> self;
  std::shared_ptr<StoredRecipe> recipe;
  Storage bytes = std::move(view.direct);
  Loan loan;
  const MutexLock lock(&mutex_);
  if (Stored* stored = view.stored; stored && --stored->handles == 0) {
    scheduler_.Remove(*stored);
    DeviceMover::Abandon(*stored);
    bytes = std::move(stored->bytes);
    loan = std::move(stored->loan);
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
                       : Source::Of(inputs.front()).AsItem(scope.placement)));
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
      if (maker != nullptr) {
        recipe.depth = std::max(recipe.depth, maker->depth + 1);
      }
    }
    FERRY_RETURN_IF_ERROR(BeginTiming(call, size));
    if (recomputer_.Declare(recipe, items)) {
      auto item = items.begin();
      for (const Savable& savable : inputs) {
        const Source input = Source::Of(savable);
        SavedView& view = NewView(input, recipe.inputs.emplace_back());
        if (IsManaged(input, scope.placement)) {
          FERRY_RETURN_IF_ERROR(Save(call, view, input, *item++, scope));
        } else {
          view.HoldDirectly(input, call.stream);
        }
      }
      recipe.active = true;
    }
  }
  return call.is_timed() ? EndTiming(call) : absl::OkStatus();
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
                           Restore(call, *input.view_, {}));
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
