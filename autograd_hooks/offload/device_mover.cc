#include "ferry/autograd_hooks/offload/device_mover.h"

#include <array>
#include <atomic>
#include <cassert>
#include <cstddef>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

static_assert(Entry::kSpanAlignment == Device::kAlignment);

// Copies this small go on the trainer's own stream: they take less device time
// than handing them to another stream takes host time.
constexpr size_t kInStreamSize = 16 * kKiB;

// Waits for smaller storages are not timed.
constexpr size_t kTimedWaitSize = kMiB;

bool GoesInStream(const HostCopy& copy) {
  return copy.pieces.size() == 1 && copy.pieces.front().size <= kInStreamSize;
}

absl::Status WaitForOtherWrites(const Payload& payload, Stream& stream) {
  if (payload.other_writes.empty()) return absl::OkStatus();
  return stream.WaitFor(payload.other_writes);
}

// A kernel's first launch in the process loads it, which says nothing about its
// speed.
bool IsFirstLaunch(bool encodes, DType dtype) {
  static std::array<std::array<std::atomic<bool>, kDTypeCount>, 2> launched;
  return !launched[encodes ? 1 : 0][static_cast<size_t>(dtype)].exchange(true);
}

absl::Status ExplainIfFull(absl::Status pinning) {
  if (!absl::IsResourceExhausted(pinning)) return pinning;
  return absl::ResourceExhaustedError(
      absl::StrCat("a saved tensor must leave the device: ", pinning.message(),
                   " or saved_tensors.device_budget"));
}

// The entry's payload, with its bytes in a Storage.
Payload& Of(Entry& entry) {
  auto& payload = static_cast<Payload&>(entry);
  payload.WrapLoan();
  return payload;
}

}  // namespace

absl::Status DeviceMover::RefuseCapture(const Stream& stream) {
  const bool callers = &stream == &caller_->stream;
  if (callers && !caller_->may_be_capturing) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const bool capturing, IsCaptured(stream));
  if (callers) caller_->may_be_capturing = capturing;
  if (!capturing) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "offloading or compressing a saved tensor cannot be captured in a CUDA "
      "graph without a plan; run three steps first and capture a whole step on "
      "one stream, or raise "
      "saved_tensors.device_budget until all that the step saves fits and "
      "remove any OFFLOAD rule");
}

// What the scheduler has evicted in this call has yet to be freed.
absl::Status DeviceMover::RefuseIfFull(size_t size) const {
  if (questions_.fits(size)) return absl::OkStatus();
  return absl::ResourceExhaustedError("device.memory_limit has no room");
}

absl::Status DeviceMover::LaunchCopy(Payload& payload) {
  if (payload.batch == nullptr) return absl::OkStatus();
  FERRY_RETURN_IF_ERROR(RefuseCapture(*payload.writer));
  return payload.batch->Launch(/*urgent=*/true);
}

void DeviceMover::Abandon(Payload& payload) {
  if (payload.capture != 0) {
    // A capture that has been broken yields no graph, so the wait is moot.
    const absl::Status status = GraphMover::AwaitCopy(payload);
    if (!status.ok() && !absl::IsFailedPrecondition(status)) {
      payload.writer->device().Fail(status);
    }
    payload.graph_copy = GraphNode();
  }
  // Dropping the last handle on the buffer that the copy reads waits by itself.
  if (payload.reuser != nullptr &&
      (!payload.bytes || payload.batch != nullptr || !payload.fetched.empty() ||
       payload.bytes.IsShared())) {
    payload.reuse_guard = Storage::WrapDevice(nullptr, 0, *payload.reuser);
    payload.reuse_guard.RecordFence(payload.offloaded);
  }
  if (payload.batch != nullptr) payload.batch->Cancel(payload);
}

absl::StatusOr<Fence> DeviceMover::RunCodec(
    const char* track, const Payload& payload, Stream& stream,
    absl::FunctionRef<absl::Status()> launch) {
  Fence begin;
  const bool first =
      IsFirstLaunch(payload.device == Form::kPlain, payload.dtype);
  if ((observer_.times_codec() && !first) || engine_.trace() != nullptr) {
    FERRY_ASSIGN_OR_RETURN(begin, stream.RecordTimed());
  }
  FERRY_RETURN_IF_ERROR(launch());
  absl::StatusOr<Fence> end =
      begin.empty() ? stream.Record() : stream.RecordTimed();
  if (!end.ok()) {
    // There is no fence with which to protect the spill.
    engine_.device().Fail(stream.Synchronize());
  } else if (!begin.empty()) {
    engine_.timeline().Add(track, payload.name, payload.span_size,
                           std::move(begin), *end);
  }
  return end;
}

absl::StatusOr<PinnedPool::Scattered> DeviceMover::AllocateSpill(size_t size) {
  PinnedPool& pool = engine_.pinned_pool();
  const PinnedPool::Stats stats = pool.stats();
  const size_t room = stats.limit_bytes - stats.reserved_bytes;
  return pinning_.MayPinSpill(RoundUp(size, PinnedPool::kAlignment),
                              stats.reserved_bytes - stats.live_bytes,
                              RoundDown(room, PinnedPool::kAlignment))
             ? pool.AllocateForStreams(size)
             : pool.TryAllocateForStreams(size);
}

absl::Status DeviceMover::KeepPinnedSlack(const Entry& entry) {
  const size_t slack = pinning_.SlackAfter(entry.span_size +
                                           HostCopyAllocator::kSharedBlockSize);
  if (slack == 0) return absl::OkStatus();
  const absl::Status status = engine_.pinned_pool().KeepFree(slack);
  return absl::IsResourceExhausted(status) ? absl::OkStatus() : status;
}

absl::Status DeviceMover::Encode(Entry& entry, size_t capacity) {
  Payload& payload = Of(entry);
  assert(entry.device == Form::kPlain && payload.batch == nullptr);
  FERRY_RETURN_IF_ERROR(RefuseIfFull(capacity));
  if (payload.capture != 0) {
    FERRY_ASSIGN_OR_RETURN(Storage plain, in_graph_.Encode(payload, capacity));
    caller_->discarded.push_back(std::move(plain));
    return absl::OkStatus();
  }
  // This may be a later call than the save, on another stream.
  Stream& stream = *payload.writer;
  FERRY_RETURN_IF_ERROR(RefuseCapture(stream));
  FERRY_RETURN_IF_ERROR(WaitForOtherWrites(payload, stream));
  FERRY_ASSIGN_OR_RETURN(
      PinnedPool::Scattered host,
      AllocateSpill(SpillSize(entry.dtype, entry.span_size, capacity)));
  FERRY_RETURN_IF_ERROR(KeepPinnedSlack(entry));
  const Storage& spill = host.pieces.front();
  FERRY_ASSIGN_OR_RETURN(Storage primary,
                         engine_.allocator().Allocate(capacity, stream));
  FERRY_ASSIGN_OR_RETURN(Tensor coded_size,
                         observer_.NextSizeWord(spill, host.after));
  FERRY_RETURN_IF_ERROR(stream.WaitFor(host.after));
  const PlainRange plain{&payload.bytes, payload.span_at, entry.span_size,
                         entry.dtype};
  const auto encode = [&] {
    return codec_.Encode(plain, primary, spill, stream, coded_size);
  };
  FERRY_ASSIGN_OR_RETURN(Fence done,
                         RunCodec(kEncodeTrack, payload, stream, encode));
  for (const Storage* touched :
       {&spill, plain.storage, &coded_size.storage()}) {
    touched->RecordFence(done);
  }
  observer_.AddCoding({entry.item, entry.dtype, entry.span_size, capacity,
                       std::move(coded_size), std::move(done)});
  payload.spill = spill;
  caller_->discarded.push_back(
      std::exchange(payload.bytes, std::move(primary)));
  return absl::OkStatus();
}

absl::Status DeviceMover::Decode(Entry& entry) {
  Payload& payload = Of(entry);
  if (payload.capture != 0) return in_graph_.Decode(payload);
  Stream& stream = caller_->stream;
  FERRY_RETURN_IF_ERROR(RefuseCapture(stream));
  FERRY_ASSIGN_OR_RETURN(Storage storage, engine_.allocator().Allocate(
                                              entry.restored_size(), stream));
  const PlainRange plain{&storage, entry.skew, entry.span_size, entry.dtype};
  const auto decode = [&] {
    return Codec::Decode(plain, payload.bytes, payload.spill, stream);
  };
  FERRY_ASSIGN_OR_RETURN(const Fence done,
                         RunCodec(kDecodeTrack, payload, stream, decode));
  payload.spill.RecordFence(done);
  if (entry.host != Form::kCoded) payload.spill.Reset();
  payload.Hold(std::move(storage), stream);
  payload.span_at = entry.skew;
  return absl::OkStatus();
}

absl::Status DeviceMover::Offload(Entry& entry) {
  Payload& payload = Of(entry);
  // Bytes with no copy on the host are ready in their writer's order.
  assert(!entry.unfinished && payload.fetched.empty());
  if (payload.capture != 0) return ExplainIfFull(in_graph_.Offload(payload));
  FERRY_RETURN_IF_ERROR(RefuseCapture(caller_->stream));
  const bool coded = entry.device == Form::kCoded;
  const size_t size = coded ? entry.device_size : entry.span_size;
  FenceSet after = payload.other_writes;
  absl::StatusOr<HostCopy> host = host_copies_.Allocate(size, after);
  FERRY_RETURN_IF_ERROR(ExplainIfFull(host.status()));
  FERRY_RETURN_IF_ERROR(KeepPinnedSlack(entry));
  payload.host_copy = *std::move(host);
  CopyBatch& batch = GoesInStream(payload.host_copy) ? in_stream_ : downloads_;
  absl::Status status = batch.Add({&payload, coded ? 0 : payload.span_at, size,
                                   /*to_device=*/false},
                                  after, /*urgent=*/false);
  if (!status.ok()) payload.host_copy = HostCopy();
  return status;
}

absl::Status DeviceMover::Drop(Entry& entry) {
  Payload& payload = Of(entry);
  FERRY_RETURN_IF_ERROR(LaunchCopy(payload));
  if (payload.capture != 0) {
    FERRY_RETURN_IF_ERROR(GraphMover::AwaitCopy(payload));
    payload.moved_in_graph |= !entry.recomputable;
  } else if (entry.recomputable && entry.may_change &&
             !payload.views.is_sealed()) {
    // See Note [Checking recomputed tensors].
    Stream& writer = *payload.writer;
    FERRY_RETURN_IF_ERROR(RefuseCapture(writer));
    FERRY_RETURN_IF_ERROR(WaitForOtherWrites(payload, writer));
    FERRY_RETURN_IF_ERROR(payload.views.Seal(payload.bytes, engine_, writer));
  }
  if (entry.leaving && !payload.offloaded.empty() &&
      !payload.bytes.IsShared()) {
    // Dropping makes the owning stream wait anyway. Waiting here times that.
    if (entry.device_size >= kTimedWaitSize || engine_.trace() != nullptr) {
      Stream& owner = *payload.bytes.stream();
      FERRY_RETURN_IF_ERROR(engine_.TimedWaitFor(
          owner, payload.offloaded, kOffloadWaitTrack, payload.name));
      payload.offload_awaited_by = owner.id();
    }
    payload.reuser = nullptr;
  }
  if (entry.device == Form::kPlain) {
    caller_->discarded.push_back(std::move(payload.bytes));
  }
  payload.bytes.Reset();
  payload.fetched = Fence();
  return absl::OkStatus();
}

absl::Status DeviceMover::Fetch(Entry& entry, bool urgent) {
  Payload& payload = Of(entry);
  assert(entry.host != Form::kNone && !payload.bytes);
  if (!urgent) FERRY_RETURN_IF_ERROR(RefuseIfFull(entry.fetched_size()));
  if (payload.capture != 0) return in_graph_.Fetch(payload, urgent);
  Stream& stream = caller_->stream;
  FERRY_RETURN_IF_ERROR(RefuseCapture(stream));
  FERRY_ASSIGN_OR_RETURN(Storage storage, engine_.allocator().Allocate(
                                              entry.fetched_size(), stream));
  const bool in_stream = GoesInStream(payload.host_copy);
  FenceSet after;
  if (in_stream) {
    FERRY_RETURN_IF_ERROR(stream.WaitFor(*payload.writer));
  } else if (payload.offload_awaited_by != stream.id()) {
    after.Add(payload.offloaded);
  }
  payload.Hold(std::move(storage), stream);
  payload.span_at = entry.skew;
  const size_t offset = entry.host == Form::kCoded ? 0 : entry.skew;
  absl::Status status = (in_stream ? in_stream_ : uploads_)
                            .Add({&payload, offset, entry.host_size,
                                  /*to_device=*/true},
                                 after, urgent);
  if (!status.ok()) payload.bytes.Reset();
  return status;
}

absl::Status DeviceMover::Acquire(Entry& entry) {
  Stream& stream = caller_->stream;
  // Bytes that have stayed where this stream wrote them need nothing.
  if (const auto& stayed = static_cast<const Payload&>(entry);
      entry.host == Form::kNone && stayed.writer.get() == &stream &&
      stayed.other_writes.empty() &&
      (stayed.loan || stayed.bytes.stream() == &stream)) {
    return absl::OkStatus();
  }
  Payload& payload = Of(entry);
  FERRY_RETURN_IF_ERROR(LaunchCopy(payload));
  FERRY_RETURN_IF_ERROR(GraphMover::AwaitCopy(payload));
  if (payload.fetched.empty()) {
    FERRY_RETURN_IF_ERROR(stream.WaitFor(*payload.writer));
    FERRY_RETURN_IF_ERROR(WaitForOtherWrites(payload, stream));
    // See Note [Reusing a saved buffer].
    if (payload.reuser != nullptr && payload.bytes.IsShared()) {
      FERRY_RETURN_IF_ERROR(stream.WaitFor(payload.offloaded));
    }
  } else if (awaited_by_ != stream.id() || !awaited_.Covers(payload.fetched)) {
    if (entry.device_size >= kTimedWaitSize || engine_.trace() != nullptr) {
      FERRY_RETURN_IF_ERROR(engine_.TimedWaitFor(
          stream, payload.fetched, kRestoreWaitTrack, payload.name));
    } else {
      FERRY_RETURN_IF_ERROR(stream.WaitFor(payload.fetched));
    }
    awaited_ = payload.fetched;
    awaited_by_ = stream.id();
  }
  payload.bytes.RecordStream(stream);
  return absl::OkStatus();
}

bool DeviceMover::HeldElsewhere(const Entry& entry) const {
  const auto& payload = static_cast<const Payload&>(entry);
  const Loan& loan = payload.loan;
  return loan ? loan.held_elsewhere(loan.context.get())
              : payload.bytes.IsShared();
}

}  // namespace ferry::internal
