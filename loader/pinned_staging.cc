#include "ferry/loader/pinned_staging.h"

#include <algorithm>
#include <cassert>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "ferry/loader/batch.h"
#include "ferry/loader/deliver.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/counters.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {
namespace {

using internal::HostScope;
using internal::HostWork;
using internal::MutexLock;
using std::chrono::nanoseconds;

// How often a thread that waits for a slot checks whether the device has
// failed.
constexpr nanoseconds kHealthInterval = std::chrono::milliseconds(10);

// What is left of a timeout that began when this object was made.
class Countdown {
 public:
  explicit Countdown(std::optional<nanoseconds> timeout)
      : timeout_(timeout), start_ns_(timeout ? MonotonicNanos() : 0) {}

  bool limited() const { return timeout_.has_value(); }
  nanoseconds left() const {
    if (!timeout_) return nanoseconds::max();
    const nanoseconds spent(MonotonicNanos() - start_ns_);
    return spent < *timeout_ ? *timeout_ - spent : nanoseconds::zero();
  }

  absl::Status Await(const Fence& fence) const {
    if (limited()) return fence.Synchronize(left());
    return fence.Synchronize();
  }

 private:
  std::optional<nanoseconds> timeout_;
  int64_t start_ns_;
};

absl::Status CheckFits(const FieldSpec& field, const Layout& layout) {
  if (layout.dtype() != field.dtype) {
    return absl::InvalidArgumentError(absl::StrCat(
        "field ", internal::Quote(field.name), " is ",
        DTypeName(layout.dtype()), ", but its slot holds ",
        DTypeName(field.dtype), "; convert it or change loader.fields.dtype"));
  }
  if (layout.numel() > field.max_elements) {
    return absl::InvalidArgumentError(
        absl::StrCat("field ", internal::Quote(field.name), " has ",
                     layout.numel(), " elements, but its slot holds ",
                     field.max_elements, "; raise loader.fields.max_elements"));
  }
  return absl::OkStatus();
}

// Owns the storage through which a slot's host copy is lent. The streams that a
// holder records on that storage become fences when the holder drops it. If
// they were recorded on the slot itself, every later use of it would wait for
// them.
class HostCopyOwner final : public StorageOwner {
 public:
  explicit HostCopyOwner(Storage slot) : slot_(std::move(slot)) {}

  bool AdoptFences(const FenceSet& fences) override {
    for (const Fence& fence : fences) slot_.RecordFence(fence);
    return true;
  }

 private:
  Storage slot_;
};

}  // namespace

struct PinnedStaging::State {
  struct Entry {
    Storage storage;           // Empty while lent.
    std::thread::id borrower;  // Meaningful while lent.
  };

  struct Loan {
    size_t index;
    Storage storage;
    Fence lap;
  };

  absl::StatusOr<Loan> TakeFreeEntry(const Countdown& countdown) {
    const MutexLock lock(&mutex);
    if (free.empty()) FERRY_RETURN_IF_ERROR(WaitForFreeEntry(countdown));
    const size_t index = free.front();
    free.pop_front();
    Entry& entry = entries[index];
    assert(entry.storage);
    entry.borrower = std::this_thread::get_id();
    return Loan{index, std::move(entry.storage), lap};
  }

  bool HasFreeEntry() const ABSL_SHARED_LOCKS_REQUIRED(mutex) {
    return !free.empty();
  }

  absl::Status WaitForFreeEntry(const Countdown& countdown)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    if (!countdown.limited()) waiting.push_back(std::this_thread::get_id());
    absl::Status status;
    while (free.empty() && status.ok()) {
      if (countdown.left() == nanoseconds::zero()) {
        status = absl::DeadlineExceededError("every staging slot is lent");
      } else if (!countdown.limited() && AllBorrowersWait()) {
        status = absl::FailedPreconditionError(absl::StrCat(
            "all ", entries.size(),
            " staging slots are lent; submit or drop one before acquiring "
            "another, or raise loader.slots"));
      } else {
        mutex.AwaitWithTimeout(
            absl::Condition(this, &State::HasFreeEntry),
            absl::FromChrono(std::min(kHealthInterval, countdown.left())));
        status = engine->device().health();
      }
    }
    std::erase(waiting, std::this_thread::get_id());
    return status;
  }

  bool AllBorrowersWait() const ABSL_SHARED_LOCKS_REQUIRED(mutex) {
    for (const Entry& entry : entries) {
      if (std::ranges::count(waiting, entry.borrower) == 0) return false;
    }
    return true;
  }

  absl::Status WaitUntilRetired(const Storage& storage, const Fence& later,
                                const Countdown& countdown) {
    FERRY_ASSIGN_OR_RETURN(const FenceSet uses, storage.RecordedUses());
    for (const Fence& upload : uses) {
      bool done = false;
      if (later.Covers(upload)) {
        FERRY_ASSIGN_OR_RETURN(done, later.IsDone());
      }
      if (!done) {
        FERRY_ASSIGN_OR_RETURN(done, upload.IsDone());
      }
      if (done) continue;
      const TraceRange range(engine->trace(), "wait for a staging slot");
      const int64_t start_ns = MonotonicNanos();
      const absl::Status status = countdown.Await(upload);
      slot_wait_ns.Add(MonotonicNanos() - start_ns);
      FERRY_RETURN_IF_ERROR(Annotate(status, "waiting for a staging slot"));
      slot_waits.Add();
    }
    return absl::OkStatus();
  }

  std::shared_ptr<TransferEngine> engine;
  std::shared_ptr<const BatchSchema> schema;
  size_t slots = 0;

  absl::Mutex mutex;
  std::vector<Entry> entries ABSL_GUARDED_BY(mutex);
  // The least recently uploaded comes first.
  std::deque<size_t> free ABSL_GUARDED_BY(mutex);
  uint64_t uploads ABSL_GUARDED_BY(mutex) = 0;
  // The last upload of the ring's last full turn. One query of its event covers
  // the whole turn, which is cheaper than a query for each slot.
  Fence lap ABSL_GUARDED_BY(mutex);
  // The threads that wait for a slot without a timeout.
  std::vector<std::thread::id> waiting ABSL_GUARDED_BY(mutex);

  Counter batches;
  Counter uploaded_bytes;
  Counter slot_waits;
  Counter slot_wait_ns;
  Counter slots_replaced;
  Counter starvations;
  Counter starved_ns;
};

PinnedStaging::PinnedStaging(std::shared_ptr<State> state)
    : state_(std::move(state)) {}

PinnedStaging::~PinnedStaging() = default;

absl::StatusOr<std::unique_ptr<PinnedStaging>> PinnedStaging::Create(
    TransferEngine& engine, const Options& options) {
  if (options.slots < 1 || options.slots > kMaxSlots) {
    return absl::InvalidArgumentError(absl::StrCat(
        "loader.slots is ", options.slots, "; give from 1 to ", kMaxSlots));
  }
  auto state = std::make_shared<State>();
  state->engine = engine.shared_from_this();
  FERRY_ASSIGN_OR_RETURN(state->schema, BatchSchema::Create(options.fields));

  const size_t slot_bytes = state->schema->slot_bytes();
  const auto refusal = [&](absl::StatusCode code, absl::string_view cause) {
    return absl::Status(
        code, absl::StrCat("cannot pin ", options.slots, " staging slots of ",
                           FormatBytes(slot_bytes),
                           " (loader.slots, loader.fields): ", cause));
  };
  const size_t limit = engine.pinned_pool().stats().limit_bytes;
  if (slot_bytes > limit / options.slots) {
    return refusal(absl::StatusCode::kResourceExhausted,
                   absl::StrCat("pinned_pool.limit is ", FormatBytes(limit)));
  }
  state->slots = options.slots;
  for (int i = 0; i < options.slots; ++i) {
    absl::StatusOr<Storage> storage = engine.pinned_pool().Allocate(slot_bytes);
    if (!storage.ok()) {
      return refusal(storage.status().code(), storage.status().message());
    }
    const MutexLock lock(&state->mutex);
    state->entries.push_back({.storage = *std::move(storage)});
    state->free.push_back(i);
  }
  return std::unique_ptr<PinnedStaging>(new PinnedStaging(std::move(state)));
}

std::shared_ptr<PinnedStaging> PinnedStaging::Share() {
  if (auto self = weak_from_this().lock()) return self;
  return std::shared_ptr<PinnedStaging>(new PinnedStaging(state_));
}

absl::StatusOr<PinnedStaging::Slot> PinnedStaging::Acquire() {
  return Lend(std::nullopt);
}

absl::StatusOr<PinnedStaging::Slot> PinnedStaging::Acquire(
    nanoseconds timeout) {
  return Lend(timeout);
}

absl::StatusOr<PinnedStaging::Slot> PinnedStaging::Lend(
    std::optional<nanoseconds> timeout) {
  State& state = *state_;
  Device& device = state.engine->device();
  FERRY_RETURN_IF_ERROR(device.health());
  const HostScope scope(state.engine->host_clock(), HostWork::kBatches);
  const Countdown countdown(timeout);

  FERRY_ASSIGN_OR_RETURN(State::Loan loan, state.TakeFreeEntry(countdown));
  Slot slot(state_, loan.index);
  slot.storage_ = std::move(loan.storage);

  // This is read before the fences, because a holder of the host copy may
  // queue a copy from it and then drop it.
  const bool held = slot.storage_.use_count() > 1;
  // A slot that will be replaced waits too, which bounds the host's lead.
  FERRY_RETURN_IF_ERROR(
      state.WaitUntilRetired(slot.storage_, loan.lap, countdown));
  if (held) {
    absl::StatusOr<Storage> replacement =
        state.engine->pinned_pool().Allocate(slot.storage_.size());
    FERRY_RETURN_IF_ERROR(
        Annotate(replacement.status(),
                 "the host copies of earlier batches are still held; release "
                 "them, or make room for another staging slot"));
    slot.storage_ = *std::move(replacement);
    state.slots_replaced.Add();
  }
  FERRY_RETURN_IF_ERROR(device.NoteHostAccess(
      "filling a staging slot",
      Access::Write(slot.storage_.data(), slot.storage_.size())));
  slot.storage_.MarkModified();
  return slot;
}

absl::StatusOr<Batch> PinnedStaging::Submit(
    Slot&& slot, Stream& consumer, absl::Span<const Destination> into) {
  State& state = *state_;
  if (slot.state_ != state_) {
    return absl::InvalidArgumentError(
        slot.state_ == nullptr ? "the slot has already been submitted"
                               : "the slot is from another staging object");
  }
  const HostScope scope(state.engine->host_clock(), HostWork::kBatches);
  const TraceRange range(state.engine->trace(), "submit a batch");
  FERRY_RETURN_IF_ERROR(state_->engine->device().CheckStream(consumer));
  FERRY_RETURN_IF_ERROR(consumer.RefuseCapture("uploading a batch"));
  absl::StatusOr<Batch> batch = internal::Deliver(*state.engine, state.schema,
                                                  slot.fields_, consumer, into);
  if (batch.ok()) {
    size_t size = 0;
    for (const Tensor& field : slot.fields_) size += field.nbytes();
    state.batches.Add();
    state.uploaded_bytes.Add(size);
    slot.GiveBack(batch->ready());
  }
  return batch;
}

absl::StatusOr<Batch> PinnedStaging::Upload(
    absl::Span<const HostField> fields, Stream& consumer,
    absl::Span<const Destination> into) {
  FERRY_RETURN_IF_ERROR(state_->engine->device().CheckStream(consumer));
  // Before Acquire, which might wait for work that a capture holds up.
  FERRY_RETURN_IF_ERROR(consumer.RefuseCapture("uploading a batch"));
  const HostScope scope(state_->engine->host_clock(), HostWork::kBatches);
  const BatchSchema& schema = *state_->schema;
  absl::InlinedVector<const HostField*, 8> given(schema.size(), nullptr);
  for (const HostField& field : fields) {
    FERRY_ASSIGN_OR_RETURN(const size_t index, schema.IndexOf(field.name));
    if (std::exchange(given[index], &field) != nullptr) {
      return absl::InvalidArgumentError(absl::StrCat(
          "field ", internal::Quote(field.name), " is given twice"));
    }
  }

  FERRY_ASSIGN_OR_RETURN(Slot slot, Acquire());
  // Packed as on the device, the fields travel as one range.
  size_t offset = 0;
  for (size_t i = 0; i < given.size(); ++i) {
    const HostField* field = given[i];
    if (field == nullptr) continue;
    FERRY_RETURN_IF_ERROR(slot.Place(i, field->dtype, field->shape, offset));
    const size_t size = slot.fields_[i].nbytes();
    if (size == 0) continue;
    if (field->data == nullptr) {
      return absl::InvalidArgumentError(
          absl::StrCat("field ", internal::Quote(field->name),
                       " has a shape, but its data is null"));
    }
    std::memcpy(slot.fields_[i].data(), field->data, size);
    offset += RoundUp(size, BatchSchema::kAlignment);
  }
  return Submit(std::move(slot), consumer, into);
}

const BatchSchema& PinnedStaging::schema() const { return *state_->schema; }

TransferEngine& PinnedStaging::engine() const { return *state_->engine; }

void PinnedStaging::AddStarvation(uint64_t count, int64_t nanos) {
  state_->starvations.Add(count);
  state_->starved_ns.Add(nanos);
}

PinnedStaging::Stats PinnedStaging::stats() const {
  const State& state = *state_;
  return {.batches = state.batches.value(),
          .uploaded_bytes = state.uploaded_bytes.value(),
          .pinned_bytes = state.slots * state.schema->slot_bytes(),
          .slot_waits = state.slot_waits.value(),
          .slot_wait_ns = static_cast<int64_t>(state.slot_wait_ns.value()),
          .slots_replaced = state.slots_replaced.value(),
          .starvations = state.starvations.value(),
          .starved_ns = static_cast<int64_t>(state.starved_ns.value())};
}

PinnedStaging::Slot::Slot(std::shared_ptr<State> state, size_t index)
    : state_(std::move(state)),
      index_(index),
      fields_(state_->schema->size()) {}

PinnedStaging::Slot& PinnedStaging::Slot::operator=(Slot&& other) noexcept {
  if (this != &other) {
    GiveBack();
    state_ = std::move(other.state_);
    index_ = other.index_;
    storage_ = std::move(other.storage_);
    fields_ = std::move(other.fields_);
  }
  return *this;
}

PinnedStaging::Slot::~Slot() { GiveBack(); }

void PinnedStaging::Slot::GiveBack(const Fence& upload) {
  const std::shared_ptr<State> state = std::exchange(state_, nullptr);
  if (state == nullptr || state->engine->device().InForkedChild()) return;
  fields_.clear();
  const MutexLock lock(&state->mutex);
  assert(!state->entries[index_].storage);
  state->entries[index_].storage = std::move(storage_);
  if (upload.empty()) {
    state->free.push_front(index_);
  } else {
    state->free.push_back(index_);
    if (++state->uploads % state->slots == 0) state->lap = upload;
  }
}

absl::Status PinnedStaging::Slot::Place(size_t field, DType dtype,
                                        absl::Span<const int64_t> shape,
                                        size_t offset) {
  const FieldSpec& spec = state_->schema->fields()[field];
  absl::StatusOr<Layout> layout = Layout::Contiguous(dtype, shape);
  if (!layout.ok()) {
    return Annotate(layout.status(),
                    absl::StrCat("field ", internal::Quote(spec.name)));
  }
  FERRY_RETURN_IF_ERROR(CheckFits(spec, *layout));
  FERRY_ASSIGN_OR_RETURN(fields_[field],
                         Tensor::View(storage_, *std::move(layout), offset));
  return absl::OkStatus();
}

absl::StatusOr<void*> PinnedStaging::Slot::Resize(
    absl::string_view field, DType dtype, absl::Span<const int64_t> shape) {
  if (state_ == nullptr) {
    return absl::FailedPreconditionError(
        "the slot has already been submitted; acquire another");
  }
  const BatchSchema& schema = *state_->schema;
  FERRY_ASSIGN_OR_RETURN(const size_t index, schema.IndexOf(field));
  FERRY_RETURN_IF_ERROR(Place(index, dtype, shape, schema.offset(index)));
  return fields_[index].data<void>();
}

Batch PinnedStaging::Slot::host() const {
  if (state_ == nullptr) return {};
  Batch::Tensors tensors = fields_;
  // Neither this nor the views can fail, unless the device has.
  const Storage lent =
      Storage::WrapPinned(storage_.data(), storage_.size(),
                          state_->engine->device(),
                          std::make_unique<HostCopyOwner>(storage_))
          .value_or(storage_);
  for (size_t i = 0; i < tensors.size(); ++i) {
    Tensor& field = tensors[i];
    field =
        field.storage()
            ? Tensor::View(lent, field.layout(), field.offset()).value_or(field)
            : internal::EmptyField(state_->schema->fields()[i]);
  }
  return {state_->schema, std::move(tensors), Fence()};
}

}  // namespace ferry
