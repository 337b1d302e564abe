#include "ferry/autograd_hooks/offload/device_mover.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

using Regions = absl::InlinedVector<CopyRegion, 2>;

// Copies this small go on the trainer's own stream: they take less device time
// than handing them to another stream takes host time.
constexpr size_t kInStreamSize = 16 * kKiB;

// Waits for smaller storages are not timed.
constexpr size_t kTimedWaitSize = kMiB;

absl::Status RefuseCapture(const Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream.IsCapturing());
  if (!capturing) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "moving or coding a saved tensor cannot be captured in a CUDA graph; "
      "raise saved_tensors.device_budget until all that the step saves fits "
      "and remove any OFFLOAD rule, or run the step without a graph");
}

absl::Status WaitForOtherWrites(const Payload& payload, Stream& stream) {
  if (payload.other_writes.empty()) return absl::OkStatus();
  return stream.WaitFor(payload.other_writes);
}

Payload& Of(Entry& entry) { return static_cast<Payload&>(entry); }

}  // namespace

void Payload::Hold(Storage storage, Stream& stream) {
  bytes = std::move(storage);
  address = bytes.data();
  span_at = span_offset;
  fetched = Fence();
  writer = stream.shared_from_this();
}

void Payload::ForgetCopies() {
  host_copy = HostCopy();
  offloaded = Fence();
  spill.Reset();
  reuser = nullptr;
}

void Payload::GuardReuse() {
  // Dropping the last handle on a storage waits by itself.
  if (reuser == nullptr || (bytes && fetched.empty() && !bytes.IsShared())) {
    return;
  }
  reuse_guard = Storage::WrapDevice(nullptr, 0, *reuser);
  reuse_guard.RecordFence(offloaded);
}

void Payload::Cover(size_t offset, size_t length) {
  // Whole blocks, so that a restored span keeps its alignment.
  size_t begin = RoundDown(offset, Device::kAlignment);
  size_t end = std::min(RoundUp(offset + length, 16), size);
  if (span_size > 0) {
    begin = std::min(begin, span_offset);
    end = std::max(end, span_offset + span_size);
  }
  const bool whole = end - begin >= size / 2;
  span_offset = whole ? 0 : begin;
  span_size = whole ? size : end - begin;
}

absl::StatusOr<Fence> DeviceMover::RunCodec(
    const char* track, const Payload& payload,
    absl::FunctionRef<absl::Status()> launch) {
  Fence begin;
  if (timing_ || engine_.trace() != nullptr) {
    FERRY_ASSIGN_OR_RETURN(begin, stream_->RecordTimed());
  }
  FERRY_RETURN_IF_ERROR(launch());
  absl::StatusOr<Fence> end =
      begin.empty() ? stream_->Record() : stream_->RecordTimed();
  if (!end.ok()) {
    // There is no fence with which to protect the spill.
    engine_.device().Fail(stream_->Synchronize());
  } else if (!begin.empty()) {
    engine_.timeline().Add(track, payload.name, payload.span_size,
                           std::move(begin), *end);
  }
  return end;
}

absl::StatusOr<PinnedPool::Scattered> DeviceMover::AllocateSpill(size_t size) {
  PinnedPool& pool = engine_.pinned_pool();
  const PinnedPool::Stats stats = pool.stats();
  const size_t padded = RoundUp(size, PinnedPool::kAlignment);
  // Coding is optional. It does not wait for the device at the pinned limit,
  // nor grow a settled pool whose free bytes are merely in pieces.
  const bool may_pin =
      padded + PinnedPool::kAlignment <=
          stats.limit_bytes - stats.reserved_bytes &&
      !(settled_ && padded <= stats.reserved_bytes - stats.live_bytes);
  return may_pin ? pool.AllocateForStreams(size)
                 : pool.TryAllocateForStreams(size);
}

absl::Status DeviceMover::KeepPinnedSlack(const Entry& entry) {
  if (compression_ == Compression::kOff) return absl::OkStatus();
  pinned_slack_ = std::max(
      pinned_slack_, entry.span_size + HostCopyAllocator::kSharedBlockSize);
  if (settled_) return absl::OkStatus();
  const absl::Status status = engine_.pinned_pool().KeepFree(pinned_slack_);
  return absl::IsResourceExhausted(status) ? absl::OkStatus() : status;
}

absl::Status DeviceMover::Encode(Entry& entry, size_t capacity) {
  Payload& payload = Of(entry);
  // This may be a later call than the save, on another stream.
  Stream* const caller = std::exchange(stream_, payload.writer.get());
  const absl::Cleanup restore = [&] { stream_ = caller; };
  FERRY_RETURN_IF_ERROR(RefuseCapture(*stream_));
  FERRY_RETURN_IF_ERROR(WaitForOtherWrites(payload, *stream_));
  FERRY_ASSIGN_OR_RETURN(
      PinnedPool::Scattered host,
      AllocateSpill(SpillSize(entry.dtype, entry.span_size, capacity)));
  FERRY_RETURN_IF_ERROR(KeepPinnedSlack(entry));
  const Storage& spill = host.pieces.front();
  FERRY_ASSIGN_OR_RETURN(Storage primary,
                         engine_.allocator().Allocate(capacity, *stream_));
  FERRY_ASSIGN_OR_RETURN(Tensor coded_size,
                         observer_.NextSizeWord(spill, host.after));
  FERRY_RETURN_IF_ERROR(stream_->WaitFor(host.after));
  const PlainRange plain{&payload.bytes, payload.span_at, entry.span_size,
                         entry.dtype};
  const auto encode = [&] {
    return codec_.Encode(plain, primary, spill, *stream_, coded_size);
  };
  FERRY_ASSIGN_OR_RETURN(Fence done, RunCodec(kEncodeTrack, payload, encode));
  for (const Storage* touched :
       {&spill, plain.storage, &coded_size.storage()}) {
    touched->RecordFence(done);
  }
  observer_.AddCoding({entry.item, entry.dtype, entry.span_size, capacity,
                       std::move(coded_size), std::move(done)});
  payload.spill = spill;
  discarded_->push_back(std::exchange(payload.bytes, std::move(primary)));
  return absl::OkStatus();
}

absl::Status DeviceMover::Decode(Entry& entry) {
  Payload& payload = Of(entry);
  FERRY_RETURN_IF_ERROR(RefuseCapture(*stream_));
  FERRY_ASSIGN_OR_RETURN(Storage storage, engine_.allocator().Allocate(
                                              entry.restored_size(), *stream_));
  const PlainRange plain{&storage, entry.skew, entry.span_size, entry.dtype};
  FERRY_ASSIGN_OR_RETURN(const Fence done, RunCodec(kDecodeTrack, payload, [&] {
                           return Codec::Decode(plain, payload.bytes,
                                                payload.spill, *stream_);
                         }));
  payload.spill.RecordFence(done);
  if (entry.host != Form::kCoded) payload.spill.Reset();
  payload.Hold(std::move(storage), *stream_);
  payload.span_at = entry.skew;
  return absl::OkStatus();
}

absl::Status DeviceMover::Offload(Entry& entry) {
  Payload& payload = Of(entry);
  FERRY_RETURN_IF_ERROR(RefuseCapture(*stream_));
  const bool coded = entry.device == Form::kCoded;
  const size_t size = coded ? entry.device_size : entry.span_size;
  FenceSet after;
  absl::StatusOr<HostCopy> host = host_copies_.Allocate(size, after);
  if (absl::IsResourceExhausted(host.status())) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "a saved tensor must leave the device: ", host.status().message(),
        " or saved_tensors.device_budget"));
  }
  FERRY_RETURN_IF_ERROR(host.status());
  FERRY_RETURN_IF_ERROR(KeepPinnedSlack(entry));

  Regions regions;
  size_t offset = coded ? 0 : payload.span_at;
  for (const HostCopy::Piece& piece : host->pieces) {
    regions.push_back(
        {&piece.storage, piece.offset, &payload.bytes, offset, piece.size});
    offset += piece.size;
  }
  // Bytes with no copy on the host are always ready in their writer's order.
  Stream& writer = *payload.writer;
  after.Merge(payload.other_writes);
  if (size <= kInStreamSize && regions.size() == 1) {
    FERRY_RETURN_IF_ERROR(writer.WaitFor(after));
    FERRY_RETURN_IF_ERROR(engine_.Plain(regions[0], writer));
  } else {
    FERRY_ASSIGN_OR_RETURN(const Fence written, writer.Record());
    after.Add(written);
    FERRY_ASSIGN_OR_RETURN(
        payload.offloaded,
        engine_.Bulk(regions, after, {.name = payload.name}));
    if (!coded) payload.reuser = payload.writer;
  }
  payload.host_copy = *std::move(host);
  return absl::OkStatus();
}

absl::Status DeviceMover::Drop(Entry& entry) {
  Payload& payload = Of(entry);
  // Bytes that were recomputed have no view left to seal.
  if (entry.recomputable && entry.may_change) {
    Stream& writer = *payload.writer;
    FERRY_RETURN_IF_ERROR(RefuseCapture(writer));
    FERRY_RETURN_IF_ERROR(WaitForOtherWrites(payload, writer));
    FERRY_RETURN_IF_ERROR(payload.views.Seal(payload.bytes, engine_, writer));
  }
  // Dropping makes the owning stream wait anyway. Waiting here times that.
  if (entry.leaving &&
      (entry.device_size >= kTimedWaitSize || engine_.trace() != nullptr) &&
      !payload.bytes.IsShared()) {
    FERRY_RETURN_IF_ERROR(
        engine_.TimedWaitFor(*payload.bytes.stream(), payload.offloaded,
                             kOffloadWaitTrack, payload.name));
  }
  if (entry.device == Form::kPlain) {
    if (entry.leaving && !payload.bytes.IsShared()) payload.reuser = nullptr;
    discarded_->push_back(std::move(payload.bytes));
  }
  payload.bytes.Reset();
  payload.fetched = Fence();
  return absl::OkStatus();
}

absl::Status DeviceMover::Fetch(Entry& entry, bool urgent) {
  Payload& payload = Of(entry);
  FERRY_RETURN_IF_ERROR(RefuseCapture(*stream_));
  FERRY_ASSIGN_OR_RETURN(Storage storage, engine_.allocator().Allocate(
                                              entry.fetched_size(), *stream_));
  Regions regions;
  size_t offset = entry.host == Form::kCoded ? 0 : entry.skew;
  for (const HostCopy::Piece& piece : payload.host_copy.pieces) {
    regions.push_back(
        {&storage, offset, &piece.storage, piece.offset, piece.size});
    offset += piece.size;
  }
  Fence fetched;
  if (entry.host_size <= kInStreamSize && regions.size() == 1) {
    FERRY_RETURN_IF_ERROR(stream_->WaitFor(*payload.writer));
    FERRY_RETURN_IF_ERROR(engine_.Plain(regions[0], *stream_));
  } else {
    // The copy starts when compute gets here, which is when the room exists.
    FERRY_ASSIGN_OR_RETURN(const Fence allocated, stream_->Record());
    FenceSet after = allocated;
    after.Add(payload.offloaded);
    FERRY_ASSIGN_OR_RETURN(
        fetched,
        engine_.Bulk(regions, after, {.urgent = urgent, .name = payload.name}));
  }
  payload.Hold(std::move(storage), *stream_);
  payload.span_at = entry.skew;
  payload.fetched = std::move(fetched);
  return absl::OkStatus();
}

absl::Status DeviceMover::Acquire(Entry& entry) {
  Payload& payload = Of(entry);
  if (payload.fetched.empty()) {
    FERRY_RETURN_IF_ERROR(stream_->WaitFor(*payload.writer));
    FERRY_RETURN_IF_ERROR(WaitForOtherWrites(payload, *stream_));
    // See Note [Reusing a saved buffer].
    if (payload.reuser != nullptr && payload.bytes.IsShared()) {
      FERRY_RETURN_IF_ERROR(stream_->WaitFor(payload.offloaded));
    }
  } else if (entry.device_size >= kTimedWaitSize ||
             engine_.trace() != nullptr) {
    FERRY_RETURN_IF_ERROR(engine_.TimedWaitFor(
        *stream_, payload.fetched, kRestoreWaitTrack, payload.name));
  } else {
    FERRY_RETURN_IF_ERROR(stream_->WaitFor(payload.fetched));
  }
  payload.bytes.RecordStream(*stream_);
  return absl::OkStatus();
}

bool DeviceMover::HeldElsewhere(const Entry& entry) const {
  return static_cast<const Payload&>(entry).bytes.IsShared();
}

}  // namespace ferry::internal
