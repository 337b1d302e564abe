#include "ferry/autograd_hooks/policy.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/autograd_hooks/planning/sizing.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

// Calls for smaller storages are not timed: they are many, and decide little.
constexpr size_t kTimedSize = 64 * kKiB;

// Keeps a framework's identities apart from those made of an id and a version.
constexpr uint64_t kForeign = ~uint64_t{0};

}  // namespace

SavedView::~SavedView() {
  if (stored != nullptr) policy->Release(*this);
}

void Policy::Call::Lock() {
  policy_.mutex_.lock();
  policy_.mover_.Bind(stream_, discarded_);
}

void Policy::Call::Unlock() {
  policy_.TraceLevels();
  policy_.mutex_.unlock();
  discarded_.clear();
}

void Policy::Call::FreeEvicted() {
  if (discarded_.empty()) return;
  Unlock();
  Lock();
}

bool Policy::Call::ShouldTime(size_t size) const {
  return size >= kTimedSize && policy_.observer_.timing() &&
         !stream_.IsCapturing().value_or(true);
}

absl::Status Policy::Call::BeginTiming(size_t size) {
  if (!ShouldTime(size)) return absl::OkStatus();
  const StepTracker& tracker = policy_.learner_.tracker();
  timed_step_ = tracker.step();
  timed_.index = tracker.calls();
  FERRY_ASSIGN_OR_RETURN(timed_.begin, stream_.RecordTimed());
  return absl::OkStatus();
}

absl::Status Policy::Call::EndTiming() {
  if (timed_.begin.empty()) return absl::OkStatus();
  FreeEvicted();
  FERRY_ASSIGN_OR_RETURN(timed_.end, stream_.RecordTimed());
  if (policy_.learner_.IsCurrent(timed_step_)) {
    policy_.observer_.AddCall(std::move(timed_));
  }
  return absl::OkStatus();
}

Policy::Policy(TransferEngine& engine, SavedTensorOptions options)
    : engine_(engine.shared_from_this()),
      options_(std::move(options)),
      scopes_(options_.rules),
      observer_(engine.pinned_pool()),
      mover_(engine, observer_, options_.compression),
      scheduler_(mover_, options_.device_budget),
      learner_(engine, options_, observer_, mover_, scheduler_) {}

Identity Policy::IdentityOf(Savable tensor) {
  if (tensor.identity != 0) return {tensor.identity, kForeign};
  const Storage& storage = tensor.tensor->storage();
  return {storage.id(), storage.version()};
}

StepProfile::Item Policy::ItemOf(const Tensor& tensor, Placement placement) {
  const size_t size = tensor.storage().size();
  return {.size = size,
          .span_size = size,
          .dtype = tensor.dtype(),
          .placement = placement};
}

bool Policy::IsResident(const Tensor& tensor) const {
  return resident_.contains(tensor.storage().id());
}

bool Policy::IsManaged(const Tensor& tensor, Placement placement) const {
  return tensor.numel() > 0 &&
         tensor.storage().device() == &engine_->device() &&
         tensor.space() == MemorySpace::kDevice &&
         placement != Placement::kExclude && !IsResident(tensor);
}

std::shared_ptr<SavedView> Policy::NewView(const Tensor& tensor) {
  auto view = std::make_shared<SavedView>();
  view->policy = shared_from_this();
  view->layout = tensor.layout();
  view->offset = tensor.offset();
  view->version = tensor.storage().WatchVersion();
  view->saved_version = view->version->load();
  return view;
}

void Policy::HoldDirectly(SavedView& view, const Tensor& tensor,
                          Stream& stream) {
  view.direct = tensor.storage();
  if (tensor.storage().device() == &stream.device() &&
      tensor.space() == MemorySpace::kDevice) {
    view.direct_writer = stream.shared_from_this();
  }
}

absl::StatusOr<std::shared_ptr<SavedView>> Policy::Pack(Savable savable,
                                                        Stream& stream) {
  FERRY_RETURN_IF_ERROR(CheckStream(stream));
  const HostScope host(engine_->host_clock(), HostWork::kPack);
  const TraceRange range(engine_->trace(), "pack");
  const Tensor& tensor = *savable.tensor;
  // Made before the call, so that a failure releases it after the lock.
  std::shared_ptr<SavedView> view = NewView(tensor);
  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream.IsCapturing());
  Call call(*this, stream);
  const Placement placement = scopes_.Current().placement;
  if (!IsManaged(tensor, placement) || (capturing && savable.may_change)) {
    HoldDirectly(*view, tensor, stream);
    CountUnmanaged(IsResident(tensor));
    return view;
  }

  const StepProfile::Item item = ItemOf(tensor, placement);
  FERRY_RETURN_IF_ERROR(learner_.EnterStep(item));
  FERRY_RETURN_IF_ERROR(call.BeginTiming(item.size));
  StepTracker& tracker = learner_.tracker();
  view->step = tracker.step();
  view->item = FindItem(IdentityOf(savable), item);
  tracker.Save(view->item);
  learner_.FollowPlan();
  FERRY_RETURN_IF_ERROR(Store(call, *view, savable, view->item));
  // Each replay of the graph writes these bytes anew, at the same address.
  if (capturing) scheduler_.Place(*view->stored, Placement::kKeep);
  FERRY_RETURN_IF_ERROR(call.EndTiming());
  saves_.Add();
  return view;
}

absl::Status Policy::Store(Call& call, SavedView& view, Savable savable,
                           uint32_t item) {
  const Identity identity = IdentityOf(savable);
  std::unique_ptr<Stored>& slot = stored_[identity];
  const bool is_new = slot == nullptr;
  if (is_new) slot = std::make_unique<Stored>();
  Stored& stored = *slot;
  stored.identity = identity;
  stored.item = item;
  ++stored.handles;
  view.stored = &stored;
  absl::Status status = is_new ? StoreNew(call, stored, savable)
                               : StoreAgain(call, stored, savable);
  if (status.ok() && stored.recomputable) {
    status = NoteRecomputable(stored, *savable.tensor, call.stream());
  }
  StepProfile::Item& seen = learner_.tracker().item(item);
  if (seen.placement == Placement::kAuto) {
    seen.placement = scopes_.Current().placement;
  }
  seen.span_offset = stored.span_offset;
  seen.span_size = stored.span_size;
  return status;
}

absl::Status Policy::StoreNew(Call& call, Stored& stored, Savable savable) {
  const Tensor& tensor = *savable.tensor;
  const Scopes::Scope& scope = scopes_.Current();
  const Storage& storage = tensor.storage();
  stored.size = storage.size();
  stored.dtype = tensor.dtype();
  stored.placement =
      PlacementForSize(scope.placement, stored.size, options_.min_size);
  // The host's allocators promise less than a device's, so less is kept to.
  const size_t alignment =
      engine_->device().kind() == DeviceKind::kHost ? 16 : Device::kAlignment;
  stored.skew = reinterpret_cast<uintptr_t>(storage.data()) % alignment;
  stored.Cover(tensor.offset(), tensor.span_bytes());
  learner_.AdviseSpan(stored);
  if (engine_->trace() != nullptr) {
    stored.name = absl::StrCat(scope.path, scope.path.empty() ? "" : ": ",
                               tensor.layout().ToString());
  }
  if (stored.placement != Placement::kKeep) {
    stored.recipe = ActiveMaker(stored.identity);
  }
  stored.recomputable = stored.recipe != nullptr;
  stored.may_change = savable.may_change;
  // A view's neighbours may be written later, as in an arena. A framework's
  // identity would say so.
  stored.unfinished =
      savable.may_change ||
      (savable.identity == 0 && !stored.recomputable &&
       std::min(tensor.nbytes(), tensor.span_bytes()) < stored.size);
  if (!stored.recomputable || stored.unfinished) {
    stored.Hold(storage, call.stream());
  }
  return scheduler_.Add(stored, learner_.AdviseCoding(stored));
}

absl::Status Policy::StoreAgain(Call& call, Stored& stored, Savable savable) {
  const Tensor& tensor = *savable.tensor;
  const Placement placement = scopes_.Current().placement;
  if (stored.placement == Placement::kAuto && placement != Placement::kAuto) {
    scheduler_.Place(stored, placement);
  }

  const bool covered = stored.Covers(tensor.offset(), tensor.span_bytes());
  const bool whole =
      stored.device == Form::kPlain && stored.device_size == stored.size;
  const bool copied =
      !stored.recomputable && (!whole || stored.host != Form::kNone);
  const bool kept = stored.placement == Placement::kKeep;
  // A finished entry has come into the trainer's hands again.
  const bool reopened = savable.may_change && !stored.unfinished;
  if ((copied && !covered) || (kept && !whole) || reopened) {
    // Taking all of the storage means that no further view can fall outside.
    stored.GuardReuse();
    scheduler_.Restart(stored);
    stored.recomputable = false;
    stored.Cover(0, stored.size);
    call.Discard(std::move(stored.bytes));
    stored.Hold(tensor.storage(), call.stream());
    stored.ForgetCopies();
    if (savable.may_change) scheduler_.Reopen(stored);
  } else if (!covered) {
    stored.Cover(tensor.offset(), tensor.span_bytes());
    stored.span_at = stored.span_offset;
    if (stored.unfinished)
      stored.coded_capacity = learner_.AdviseCoding(stored);
  }
  if (stored.unfinished) {
    if (kept) scheduler_.Reopen(stored);  // So that no recipe replaces it.
    if (stored.writer.get() != &call.stream()) {
      FERRY_ASSIGN_OR_RETURN(const Fence written, call.stream().Record());
      stored.other_writes.Add(written);
    }
  }
  return scheduler_.SaveAgain(stored);
}

absl::StatusOr<Tensor> Policy::Unpack(const SavedView& view, Stream& stream,
                                      bool writable) {
  FERRY_RETURN_IF_ERROR(CheckStream(stream));
  const HostScope host(engine_->host_clock(), HostWork::kUnpack);
  const TraceRange range(engine_->trace(), "unpack");
  Call call(*this, stream);
  if (view.stored != nullptr && learner_.IsCurrent(view.step)) {
    const Stored& stored = *view.stored;
    FERRY_RETURN_IF_ERROR(call.BeginTiming(stored.size));
    const bool lent = stored.state == Entry::State::kLent ||
                      stored.state == Entry::State::kHeld;
    if (lent && stored.uses == 0 && mover_.HeldElsewhere(stored)) {
      learner_.tracker().item(view.item).held = true;
    }
    learner_.tracker().Use(view.item);
    learner_.FollowPlan();
    scheduler_.CountUse();
  }
  FERRY_ASSIGN_OR_RETURN(Tensor tensor, Restore(call, view));
  if (writable && view.stored != nullptr) {
    FERRY_RETURN_IF_ERROR(Reopen(*view.stored, stream));
  }
  FERRY_RETURN_IF_ERROR(call.EndTiming());
  return tensor;
}

// Makes the bytes that `stream` has just been given the entry's only form.
absl::Status Policy::Reopen(Stored& stored, Stream& stream) {
  if (stored.reuser != nullptr && stored.fetched.empty()) {
    FERRY_RETURN_IF_ERROR(stream.WaitFor(stored.offloaded));
  }
  scheduler_.Reopen(stored);
  stored.ForgetCopies();
  stored.fetched = Fence();
  stored.writer = stream.shared_from_this();
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Policy::Restore(Call& call, const SavedView& view) {
  if (const uint64_t now = view.version->load(); now != view.saved_version) {
    return absl::FailedPreconditionError(absl::StrCat(
        "a saved ", view.layout.ToString(),
        " was modified before backward used it (its storage is at version ",
        now, ", and was saved at ", view.saved_version,
        "); save a copy, or change it later"));
  }
  if (view.stored == nullptr) {
    if (view.direct_writer != nullptr) {
      FERRY_RETURN_IF_ERROR(call.stream().WaitFor(*view.direct_writer));
      view.direct.RecordStream(call.stream());
    }
    return Tensor::View(view.direct, view.layout, view.offset);
  }

  Stored& stored = *view.stored;
  ++stored.busy;
  const absl::Cleanup done = [&] { --stored.busy; };
  if (stored.recomputable && stored.device == Form::kNone) {
    FERRY_RETURN_IF_ERROR(Recompute(call, stored));
  }
  FERRY_RETURN_IF_ERROR(scheduler_.PrepareUse(stored));
  call.FreeEvicted();
  FERRY_RETURN_IF_ERROR(scheduler_.Use(stored));
  return Tensor::View(stored.bytes, view.layout,
                      view.offset - stored.span_offset + stored.span_at);
}

void Policy::Release(const SavedView& view) {
  if (engine_->device().InForkedChild()) return;
  std::unique_ptr<Stored> last;  // Outlives the lock.
  const std::scoped_lock lock(mutex_);
  if (--view.stored->handles == 0) {
    scheduler_.Remove(*view.stored);
    view.stored->GuardReuse();
    last = std::move(stored_.extract(view.stored->identity).mapped());
    TraceLevels();
  }
  if (learner_.IsCurrent(view.step)) {
    learner_.tracker().Release(view.item);
    learner_.AfterRelease();
  }
}

absl::Status Policy::Settle(Stream& stream) {
  FERRY_RETURN_IF_ERROR(CheckStream(stream));
  const HostScope host(engine_->host_clock(), HostWork::kPack);
  const Call call(*this, stream);
  FERRY_RETURN_IF_ERROR(scheduler_.Settle());
  return checks_.Collect();
}

absl::Status Policy::CheckStream(const Stream& stream) const {
  const Device& device = engine_->device();
  if (&stream.device() == &device) return device.health();
  return absl::InvalidArgumentError(
      absl::StrCat("the stream belongs to another Device object (",
                   stream.device().name(), ") than the policy (", device.name(),
                   "); borrow it from the policy's own device"));
}

uint64_t Policy::OpenScope(absl::string_view tag, Placement placement) {
  if (engine_->device().InForkedChild()) return 0;
  const std::scoped_lock lock(mutex_);
  return scopes_.Open(tag, placement);
}

void Policy::CloseScope(uint64_t id) {
  if (engine_->device().InForkedChild()) return;
  const std::scoped_lock lock(mutex_);
  scopes_.Close(id);
}

void Policy::SetResident(const Storage& storage, bool resident) {
  const std::scoped_lock lock(mutex_);
  if (resident && storage) {
    resident_.insert(storage.id());
  } else {
    resident_.erase(storage.id());
  }
}

void Policy::CountUnmanaged(bool resident) {
  saves_.Add();
  (resident ? resident_hits_ : passed_through_).Add();
}

}  // namespace ferry::internal
