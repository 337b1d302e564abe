#include "ferry/autograd_hooks/store.h"

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/planning/sizing.h"
#include "ferry/autograd_hooks/planning/transfers.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/graph_capture.h"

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
      mover_(engine, observer_, pinning_,
             {.fits =
                  [this](size_t size) {
                    mutex_.AssertHeld();
                    const MemoryMeter& meter = learner_.meter();
                    return !meter.enabled() || meter.Fits(size);
                  },
              .may_recompute =
                  [this](Entry& entry) {
                    mutex_.AssertHeld();
                    return MayRecompute(static_cast<Stored&>(entry), false);
                  }}),
      scheduler_(mover_, options_.device_budget,
                 options_.memory_limit.is_set()),
      learner_(engine, options_, observer_, pinning_, scheduler_),
      recomputer_(engine, observer_, learner_, options_.recompute),
      reporter_(engine, scheduler_) {
  interests_ = {.operations = learner_.records_operations()};
}

absl::Status Store::EnterStep(Call& call, const StepProfile::Item* next) {
  FERRY_RETURN_IF_ERROR(learner_.EnterStep(next));
  const uint64_t step = learner_.tracker().step();
  if (lineage_.step == step) return absl::OkStatus();
  const absl::Status status = EndLineage(call);
  lineage_.step = step;
  return status;
}

absl::Status Store::BeginTiming(Call& call, size_t size) {
  call.metered = learner_.meter().measuring();
  if (!observer_.ShouldTime(size, call.stream)) return absl::OkStatus();
  call.timed_step = learner_.tracker().step();
  call.timed.index = learner_.tracker().calls();
  FERRY_ASSIGN_OR_RETURN(call.timed.begin, call.stream.RecordTimed());
  return absl::OkStatus();
}

absl::Status Store::BeginAside(Call& call) {
  mover_.Bind(call);
  learner_.meter().Sample();
  call.timed.is_aside = true;
  return BeginTiming(call, kMaxBytes);
}

absl::Status Store::EndCall(Call& call) {
  const bool timed = !call.timed.begin.empty();
  if (!timed && !call.metered) return absl::OkStatus();
  call.discarded.clear();  // The waits that this queues belong to the call.
  if (timed) {
    FERRY_ASSIGN_OR_RETURN(call.timed.end, call.stream.RecordTimed());
  }
  const MutexLock lock(&mutex_);
  learner_.meter().Resume();
  if (timed && learner_.IsCurrent(call.timed_step)) {
    observer_.AddCall(std::move(call.timed));
  }
  return absl::OkStatus();
}

void Store::UpdateInterests() {
  interests_.store({.operations = learner_.records_operations() &&
                                  (learner_.operations().wants_operations() ||
                                   lineage_.has_recipes ||
                                   recomputer_.prover().is_watching()),
                    .samples = learner_.meter().measuring()},
                   std::memory_order_relaxed);
}

void Store::NoteHolds(const Identity& saved) {
  // A trainer may hold thousands, but mostly lets go of the latest.
  constexpr size_t kMaxFollowed = 64;
  if (maybe_held_.size() == kMaxFollowed)
    maybe_held_.erase(maybe_held_.begin());
  if (!absl::c_linear_search(maybe_held_, saved)) maybe_held_.push_back(saved);
  std::erase_if(maybe_held_, [&](const Identity& identity) {
    mutex_.AssertHeld();
    const auto found = stored_.find(identity);
    const uint32_t item = learner_.tracker().Find(identity);
    if (found == stored_.end() || item == kNoIndex ||
        !found->second->unfinished || !mover_.HeldElsewhere(*found->second)) {
      return true;
    }
    learner_.meter().NoteHeld(item);
    return false;
  });
}

bool Store::Fits(size_t size) {
  const MutexLock lock(&mutex_);
  return !learner_.meter().enabled() || learner_.meter().Fits(size);
}

bool Store::IsManaged(const Source& source, Placement placement) const {
  if (source.layout.numel() == 0 || placement == Placement::kExclude) {
    return false;
  }
  const Storage* storage = source.storage;
  return storage == nullptr ||
         (storage->device() == &device_ &&
          storage->space() == MemorySpace::kDevice &&
          (resident_.empty() || !resident_.contains(storage->id())));
}

SavedView& Store::NewView(const Source& source, SavedView::For purpose,
                          SavedTensor& owner) {
  assert(!owner);
  if (self_ == nullptr) self_ = shared_from_this();
  owner.view_ = &views_.New(*this, source, purpose);
  return *owner.view_;
}

uint32_t Store::FindItem(const Identity& identity,
                         const StepProfile::Item& item) {
  const auto [index, is_new] = learner_.tracker().FindOrAdd(identity, item);
  if (is_new) recomputer_.NoteItem(identity, index);
  return index;
}

absl::StatusOr<SavedTensor> Store::Pack(Source source, Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(const bool capturing, IsCaptured(stream));
  SavedTensor saved;
  Call call(stream);
  call.may_be_capturing = capturing;
  {
    const MutexLock lock(&mutex_);
    SavedView& view = NewView(source, SavedView::For::kBackward, saved);
    const Scopes::Scope& scope = scopes_.Current();
    FERRY_RETURN_IF_ERROR(FollowCapture(call));
    const bool managed = IsManaged(source, scope.placement);
    if (!managed || (capturing && source.may_change && GraphOf(call) == 0)) {
      if (managed && learner_.is_bounded() && !learner_.frozen()) {
        reporter_.NoteCapture(Reporter::Capture::kUnmanaged);
      }
      view.HoldDirectly(source, stream);
      const bool resident = resident_.contains(view.direct.id());
      (resident ? counts_.resident : counts_.passed_through).Add();
      return saved;
    }
    const StepProfile::Item item = source.AsItem(scope.placement);
    FERRY_RETURN_IF_ERROR(EnterStep(call, &item));
    // Operations get no plan until their step has been timed, however small.
    const bool is_first =
        learner_.tracker().calls() == 0 && learner_.records_operations();
    FERRY_RETURN_IF_ERROR(BeginTiming(call, is_first ? kMaxBytes : item.size));
    view.step = learner_.tracker().step();
    view.item = FindItem(source.identity, item);
    learner_.tracker().Save(view.item);
    learner_.FollowPlan();
    learner_.MeterCall(/*is_use=*/false);
    if (SchedulesFetches(options_)) {
      FERRY_RETURN_IF_ERROR(CheckProofs(call));
      source.maker = MakerOf(source.identity);
      UpdateInterests();
    }
    FERRY_RETURN_IF_ERROR(Save(call, view, source, view.item, scope));
    if (capturing) AfterCapturedSave(*view.stored);
    if (call.metered) NoteHolds(source.identity);
    reporter_.CountSave();
  }
  FERRY_RETURN_IF_ERROR(EndCall(call));
  return saved;
}

// The step has it as the save of an empty item, so that it is timed, measured
// and simulated like any other call.
absl::Status Store::Poll(Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(const bool capturing, IsCaptured(stream));
  Call call(stream);
  call.may_be_capturing = capturing;
  {
    const MutexLock lock(&mutex_);
    FERRY_RETURN_IF_ERROR(FollowCapture(call));
    if (!learner_.tracker().is_saving() || (capturing && GraphOf(call) == 0)) {
      return absl::OkStatus();
    }
    FERRY_RETURN_IF_ERROR(BeginTiming(call, kMaxBytes));
    const Identity identity = FreshIdentity();
    const uint32_t item = FindItem(identity, {.placement = Placement::kKeep});
    learner_.tracker().Save(item);
    learner_.tracker().Release(item);
    learner_.FollowPlan();
    learner_.MeterCall(/*is_use=*/false);
    mover_.Bind(call);
    FERRY_RETURN_IF_ERROR(scheduler_.Poll());
    if (call.metered) NoteHolds(identity);
    reporter_.TraceLevels();
  }
  return EndCall(call);
}

absl::Status Store::Save(Call& call, SavedView& view, const Source& source,
                         uint32_t item, const Scopes::Scope& scope) {
  mover_.Bind(call);
  const auto [slot, is_new] = stored_.try_emplace(source.identity);
  if (is_new) slot->second = &entries_.New();
  Stored& stored = *slot->second;
  stored.identity = slot->first;
  const bool for_operation = view.purpose == SavedView::For::kOperation;
  if (!for_operation || stored.handles == 0) stored.item = item;
  if (for_operation) stored.readers.push_back(&view);
  view.unread = view.purpose != SavedView::For::kBackward;
  ++(view.unread ? stored.unread : stored.saves);
  ++stored.handles;
  view.stored = &stored;
  absl::Status status = is_new ? SaveNew(call, view, source, scope)
                               : SaveAgain(call, view, source, scope.placement);
  if (!for_operation) {
    StepProfile::Item& seen = learner_.tracker().item(item);
    if (seen.placement == Placement::kAuto) seen.placement = scope.placement;
    seen.span_offset = stored.span_offset;
    seen.span_size = stored.span_size;
  }
  reporter_.TraceLevels();
  if (!status.ok() || !stored.recomputable || stored.recipe->is_operation()) {
    return status;
  }

  // See Note [Checking recomputed tensors]. The checksums of an unfinished
  // entry are taken when it is dropped.
  stored.views.Add(source.layout, source.offset);
  if (stored.unfinished) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const bool capturing, call.stream.IsCapturing());
  if (capturing) return absl::OkStatus();
  return stored.views.Seal(*source.storage, *engine_, call.stream);
}

absl::Status Store::SaveNew(Call& call, const SavedView& view,
                            const Source& source, const Scopes::Scope& scope) {
  Stored& stored = *view.stored;
  const bool has_bytes = source.storage != nullptr || source.loan != nullptr;
  stored.is_intermediate = view.purpose == SavedView::For::kOperation;
  stored.capture = GraphOf(call);
  stored.is_replayed = call.may_be_capturing;
  stored.size = source.size;
  stored.dtype = source.layout.dtype();
  if (has_bytes) {
    stored.placement =
        PlacementForSize(scope.placement, stored.size, options_.min_size);
  }
  stored.skew = reinterpret_cast<uintptr_t>(source.data) & (alignment_ - 1);
  stored.Cover(source.offset, source.layout.span_bytes());
  learner_.AdviseSpan(stored);
  if (reporter_.tracing()) {
    stored.name = absl::StrCat(scope.path, scope.path.empty() ? "" : ": ",
                               source.layout.ToString());
  }
  if (!has_bytes) {
    stored.recipe = source.maker;
  } else if (stored.placement != Placement::kKeep) {
    stored.recipe = std::static_pointer_cast<StoredRecipe>(
        recomputer_.ActiveMaker(stored.identity));
  }
  stored.recomputable = stored.recipe != nullptr;
  stored.may_change = source.may_change;
  stored.unfinished =
      source.may_change || (source.shares_storage && !stored.recomputable);
  if (has_bytes && (!stored.recomputable || stored.unfinished)) {
    if (source.loan != nullptr) {
      stored.Hold(std::move(*source.loan), call.stream);
    } else {
      stored.Hold(*source.storage, call.stream);
    }
    if (learner_.meter().enabled() &&
        view.purpose != SavedView::For::kOperation) {
      learner_.meter().Adopt(stored.size);
    }
  }
  // The scheduler has to know this first, or it would evict others to make room
  // for bytes that are about to be dropped.
  if (has_bytes && source.maker && TakeMaker(stored, source.maker)) {
    (source.maker->stands_by ? stored.has_fallback : stored.recomputable) =
        true;
    return scheduler_.Add(stored, /*coded_capacity=*/0);
  }
  return scheduler_.Add(stored, learner_.AdviseCompression(stored));
}

absl::Status Store::SaveAgain(Call& call, const SavedView& view,
                              const Source& source, Placement placement) {
  Stored& stored = *view.stored;
  const bool foretells_use = view.purpose != SavedView::For::kOperation;
  if (source.storage == nullptr && source.loan == nullptr) {
    return scheduler_.SaveAgain(stored, foretells_use);
  }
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
    if (learner_.meter().enabled() && foretells_use &&
        stored.device == Form::kNone) {
      learner_.meter().Adopt(stored.size);
    }
    scheduler_.Restart(stored);
    stored.may_change |= source.may_change;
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
  const bool made_by_operation = stored.recipe && stored.recipe->is_operation();
  if (made_by_operation && (source.maker == nullptr || !stored.recomputable)) {
    scheduler_.Reopen(stored);
    call.recipes.push_back(std::move(stored.recipe));
  }
  if (source.maker != nullptr) AllowRecompute(stored, source.maker);
  return scheduler_.SaveAgain(stored, foretells_use);
}

absl::StatusOr<Tensor> Store::Unpack(const SavedView& view, Stream& stream,
                                     const UnpackRequest& request) {
  Call call(stream);
  absl::StatusOr<Tensor> tensor = Restore(call, view, request);
  if (tensor.ok()) {
    if (absl::Status ended = EndCall(call); !ended.ok()) tensor = ended;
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
    if (capture_.id != 0 || stored.is_replayed) {
      FERRY_RETURN_IF_ERROR(BeforeCapturedUse(call, view));
    }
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
    // Otherwise the inputs would count as the trainer's, and could not leave.
    if (SchedulesFetches(options_)) call.discarded.clear();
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
  if (view.purpose != SavedView::For::kBackward) return absl::OkStatus();
  if (!lineage_.values.empty()) FERRY_RETURN_IF_ERROR(EndLineage(call));
  if (!learner_.IsCurrent(view.step)) {
    if (learner_.meter().enabled()) learner_.meter().Update();
    return absl::OkStatus();
  }
  const Stored& stored = *view.stored;
  FERRY_RETURN_IF_ERROR(BeginTiming(call, stored.size));
  const bool lent = stored.state == Entry::State::kLent ||
                    stored.state == Entry::State::kHeld;
  if (lent && stored.uses == 0 && mover_.HeldElsewhere(stored)) {
    learner_.tracker().item(view.item).held = true;
  }
  learner_.tracker().Use(view.item);
  learner_.FollowPlan();
  learner_.MeterCall(/*is_use=*/true);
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
    FERRY_RETURN_IF_ERROR(
        DetachReaders(call, stored, FreshIdentity(), kNoIndex));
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

void Store::Remove(Stored& stored) {
  stored_.erase(stored.identity);
  entries_.Delete(stored);
  reporter_.TraceLevels();
}

void Store::Release(SavedView& view) {
  if (device_.InForkedChild()) return;
  // These outlive the lock.
  std::shared_ptr<Store> self;
  std::shared_ptr<StoredRecipe> recipe;
  Storage bytes = std::move(view.direct);
  Loan loan;
  std::optional<Call> call;
  const MutexLock lock(&mutex_);
  if (Stored* stored = view.stored) {
    if (view.purpose == SavedView::For::kOperation) {
      stored->readers.erase(std::ranges::find(stored->readers, &view));
    }
    stored->saves -= view.purpose == SavedView::For::kBackward ? 1 : 0;
    stored->unread -= view.unread ? 1 : 0;
    const size_t before = scheduler_.device_bytes();
    if (--stored->handles == 0) {
      scheduler_.Remove(*stored);
      DeviceMover::Abandon(*stored);
      bytes = std::move(stored->bytes);
      loan = std::move(stored->loan);
      recipe = std::move(stored->recipe);
      Remove(*stored);
    } else if (stored->recomputable && stored->device != Form::kNone) {
      mover_.Bind(call.emplace(*stored->writer));
      scheduler_.DropIfSpent(*stored).IgnoreError();
    }
    if (view.purpose == SavedView::For::kBackward) {
      learner_.meter().NoteRelease(before - scheduler_.device_bytes());
    }
  }
  if (learner_.IsCurrent(view.step)) {
    learner_.Release(view.item);
    if (!learner_.tracker().in_step()) UpdateInterests();
  }
  views_.Delete(view);
  if (views_.live() == 0) self = std::move(self_);
}

absl::Status Store::Settle(Stream& stream) {
  Call call(stream);
  {
    const MutexLock lock(&mutex_);
    mover_.Bind(call);
    if (capture_.id != 0) FERRY_RETURN_IF_ERROR(FollowCapture(call));
    if (SchedulesFetches(options_)) FERRY_RETURN_IF_ERROR(BeginAside(call));
    FERRY_RETURN_IF_ERROR(EndLineage(call));
    FERRY_RETURN_IF_ERROR(scheduler_.Settle());
    reporter_.TraceLevels();
    FERRY_RETURN_IF_ERROR(learner_.EndPass());
    UpdateInterests();
    FERRY_RETURN_IF_ERROR(recomputer_.CollectChecks());
  }
  return EndCall(call);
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

void Store::SetGauge(MemoryGauge gauge) {
  const MutexLock lock(&mutex_);
  learner_.meter().swap_gauge(gauge);
}

absl::StatusOr<size_t> Store::Room() {
  const MutexLock lock(&mutex_);
  if (!learner_.meter().enabled()) return options_.device_budget;
  FERRY_ASSIGN_OR_RETURN(const size_t room, learner_.Room());
  return std::min(room, options_.device_budget);
}

void Store::EndBackward() {
  if (device().InForkedChild()) return;
  const MutexLock lock(&mutex_);
  if (learner_.meter().enabled()) learner_.meter().EndBackward();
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
  if (Fits(kProbeSize)) FERRY_RETURN_IF_ERROR(MeasureBandwidth(*engine_));
  const MutexLock lock(&mutex_);
  FERRY_RETURN_IF_ERROR(observer_.Collect());
  FERRY_RETURN_IF_ERROR(recomputer_.prover().Collect());
  return learner_.Profile();
}

SavedTensors::Stats Store::stats() {
  const MutexLock lock(&mutex_);
  recomputer_.prover().Collect().IgnoreError();
  return reporter_.Stats(counts_, observer_, learner_);
}

void Store::ResetPeaks() {
  const MutexLock lock(&mutex_);
  scheduler_.ResetPeaks();
}

std::string Store::TakeWarning() {
  const MutexLock lock(&mutex_);
  const Scheduler::Shortfall worst = scheduler_.TakeShortfall();
  if (std::string about_graph = reporter_.CaptureWarning();
      !about_graph.empty()) {
    return about_graph;
  }
  return learner_.meter().enabled() && options_.device_budget == kUnlimited
             ? reporter_.Warning(learner_.meter())
             : reporter_.Warning(worst, options_.device_budget);
}

}  // namespace ferry::internal
