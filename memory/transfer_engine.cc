#include "ferry/memory/transfer_engine.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/counters.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/lane.h"

namespace ferry {
namespace {

using internal::Lane;
using RawCopies = absl::InlinedVector<RawCopy, 32>;

constexpr size_t kMinPieceSize = 4 * kKiB;

// Timing a smaller transfer would measure latency, not PCIe bandwidth.
constexpr size_t kMinTimedSize = kMiB;

// The driver sends a plain upload of up to this size inside the command itself.
// That needs no copy engine, and takes the host half the time of a launch.
constexpr size_t kMaxInlineSize = 24 * kKiB;

struct Direction {
  TransferEngine::Stats::Direction Read(Timeline& timeline) const {
    const Timeline::Totals busy = timeline.totals(track);
    return {bulk_bytes.value(), express_bytes.value(), transfers.value(),
            busy.nanos, busy.bytes};
  }

  const char* track = "";
  std::unique_ptr<Lane> lane;
  Counter bulk_bytes;
  Counter express_bytes;
  Counter transfers;
};

absl::Status CheckSide(const Device& device, absl::string_view side,
                       const Storage* storage, size_t offset, size_t size) {
  if (storage == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat("a copy has no ", side));
  }
  if (offset > storage->size() || size > storage->size() - offset) {
    return absl::OutOfRangeError(
        absl::StrCat("a copy of ", size, " bytes at byte ", offset,
                     " overruns its ", side, " of ", storage->size()));
  }
  if (storage->space() == MemorySpace::kPageable) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the ", side,
        " of a copy is pageable memory, which would block the host; use pinned "
        "memory, or CopyFromHost and CopyToHost"));
  }
  const Device& home = *storage->device();
  if (storage->space() == MemorySpace::kDevice &&
      !device.CheckSameGpu(home, side).ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the ", side, " of a copy is on ", home.name(),
                     ", but the engine serves ", device.name()));
  }
  return absl::OkStatus();
}

// Checks every region, and lists those that are not empty.
absl::Status Resolve(const Device& device, absl::Span<const CopyRegion> regions,
                     RawCopies& copies) {
  for (const CopyRegion& r : regions) {
    if (r.size == 0) continue;
    FERRY_RETURN_IF_ERROR(
        CheckSide(device, "destination", r.dst, r.dst_offset, r.size));
    FERRY_RETURN_IF_ERROR(
        CheckSide(device, "source", r.src, r.src_offset, r.size));
    const std::byte* src = r.src->data() + r.src_offset;
    std::byte* dst = r.dst->data() + r.dst_offset;
    if (dst < src + r.size && src < dst + r.size) {
      return absl::InvalidArgumentError(
          "the source and the destination of a copy overlap");
    }
    copies.push_back({dst, src, r.size});
  }
  return absl::OkStatus();
}

// Records a copy's fence on its storages. If the copy ran on the caller's
// `stream`, the storages that this stream owns need no fence.
void Protect(absl::Span<const CopyRegion> regions, const Fence& fence,
             const Stream* stream) {
  const Storage* last_dst = nullptr;
  const Storage* last_src = nullptr;
  for (const CopyRegion& r : regions) {
    if (r.size == 0) continue;
    if (std::exchange(last_dst, r.dst) != r.dst) {
      r.dst->MarkModified();
      if (!stream || r.dst->stream() != stream) r.dst->RecordFence(fence);
    }
    if (std::exchange(last_src, r.src) != r.src) {
      if (!stream || r.src->stream() != stream) r.src->RecordFence(fence);
    }
  }
}

}  // namespace

struct TransferEngine::State {
  // Null for a copy that does not cross PCIe.
  Direction* DirectionOf(const CopyRegion& region) {
    if (region.dst->space() == region.src->space()) return nullptr;
    return region.dst->space() == MemorySpace::kDevice ? &upload : &download;
  }

  // Counts copies on the caller's stream, and returns the bytes that cross
  // PCIe.
  size_t CountInStream(absl::Span<const CopyRegion> regions) {
    size_t size = 0;
    Direction* counted = nullptr;
    for (const CopyRegion& region : regions) {
      Direction* direction = region.size > 0 ? DirectionOf(region) : nullptr;
      if (direction == nullptr) continue;
      direction->express_bytes.Add(region.size);
      if (std::exchange(counted, direction) != direction) {
        direction->transfers.Add();
      }
      size += region.size;
    }
    return size;
  }

  std::shared_ptr<Device> device;
  std::shared_ptr<DeviceAllocator> allocator;
  std::shared_ptr<PinnedPool> pinned_pool;
  std::unique_ptr<Timeline> timeline;
  internal::HostClock host_clock;
  size_t express_limit = 0;
  Direction upload;
  Direction download;
  // This lane never yields, so it keeps the copy engine once it gets it between
  // two pieces of `upload`.
  std::unique_ptr<Lane> urgent_upload;
};

absl::StatusOr<std::shared_ptr<TransferEngine>> TransferEngine::Create(
    std::shared_ptr<Device> device, const Options& options) {
  if (options.piece_size < kMinPieceSize) {
    return absl::InvalidArgumentError(
        absl::StrCat("piece_size is ", FormatBytes(options.piece_size),
                     "; it must be at least ", FormatBytes(kMinPieceSize)));
  }
  auto state = std::make_unique<State>();
  FERRY_ASSIGN_OR_RETURN(state->pinned_pool,
                         PinnedPool::Create(device, options.pinned_pool));
  state->allocator = options.allocator ? options.allocator
                                       : std::make_shared<DeviceAllocator>();
  FERRY_ASSIGN_OR_RETURN(state->timeline,
                         Timeline::Create(*device, options.trace));
  state->express_limit = options.express_limit;
  state->upload.track = "upload";
  state->download.track = "download";
  for (Direction* direction : {&state->upload, &state->download}) {
    FERRY_ASSIGN_OR_RETURN(
        direction->lane,
        Lane::Create(*device, direction->track, options.piece_size));
  }
  FERRY_ASSIGN_OR_RETURN(state->urgent_upload,
                         Lane::Create(*device, "urgent upload", kUnlimited));
  state->device = std::move(device);
  return std::shared_ptr<TransferEngine>(new TransferEngine(std::move(state)));
}

absl::StatusOr<std::shared_ptr<TransferEngine>> TransferEngine::Create(
    std::shared_ptr<Device> device) {
  return Create(std::move(device), Options());
}

TransferEngine::TransferEngine(std::unique_ptr<State> state)
    : state_(std::move(state)) {}

TransferEngine::~TransferEngine() = default;

absl::StatusOr<Fence> TransferEngine::Bulk(absl::Span<const CopyRegion> regions,
                                           const FenceSet& after,
                                           const BulkOptions& options) {
  FERRY_RETURN_IF_ERROR(device().health());
  const internal::HostScope scope(host_clock(), internal::HostWork::kCopies);
  const TraceRange range(trace(), "bulk transfer");
  RawCopies copies;
  FERRY_RETURN_IF_ERROR(Resolve(device(), regions, copies));
  Direction* direction = nullptr;
  size_t size = 0;
  for (const CopyRegion& region : regions) {
    if (region.size == 0) continue;
    Direction* const its = state_->DirectionOf(region);
    if (its == nullptr || (direction != nullptr && its != direction)) {
      return absl::InvalidArgumentError(
          "a bulk transfer's regions must all go from pinned to device memory, "
          "or all the other way");
    }
    direction = its;
    size += region.size;
  }
  // With nothing to copy the fence still follows `after`.
  if (direction == nullptr) direction = &state_->upload;

  const bool urgent = options.urgent && direction == &state_->upload;
  const bool timed = size >= kMinTimedSize || trace() != nullptr;
  Lane& lane = urgent ? *state_->urgent_upload : *direction->lane;
  FERRY_ASSIGN_OR_RETURN(Lane::Queued queued,
                         lane.Submit(copies, after, timed));
  Protect(regions, queued.end, nullptr);
  direction->bulk_bytes.Add(size);
  direction->transfers.Add();
  if (timed) {
    timeline().Add(direction->track, options.name, size,
                   std::move(queued.begin), queued.end);
  }
  return std::move(queued.end);
}

absl::StatusOr<Fence> TransferEngine::Express(
    absl::Span<const CopyRegion> regions, Stream& stream) {
  const internal::HostScope scope(host_clock(), internal::HostWork::kCopies);
  return InStream(regions, stream, "express", [&](const auto& copies) {
    const bool fits_inline = regions.size() == 1 &&
                             regions[0].size <= kMaxInlineSize &&
                             state_->DirectionOf(regions[0]) == &state_->upload;
    return fits_inline ? stream.Copy(copies[0]) : stream.CopyByKernel(copies);
  });
}

absl::Status TransferEngine::Plain(const CopyRegion& region, Stream& stream) {
  const internal::HostScope scope(host_clock(), internal::HostWork::kCopies);
  const auto launch = [&](absl::Span<const RawCopy> copies) {
    return stream.Copy(copies.front());
  };
  if (trace() != nullptr) {
    return InStream({region}, stream, "plain copy", launch).status();
  }
  FERRY_RETURN_IF_ERROR(device().CheckStream(stream));
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("a transfer"));
  RawCopies copies;
  FERRY_RETURN_IF_ERROR(Resolve(device(), {region}, copies));
  if (copies.empty()) return absl::OkStatus();
  FERRY_RETURN_IF_ERROR(launch(copies));
  region.dst->MarkModified();
  for (const Storage* touched : {region.dst, region.src}) {
    touched->RecordStream(stream);
  }
  state_->CountInStream({region});
  return absl::OkStatus();
}

absl::StatusOr<Fence> TransferEngine::InStream(
    absl::Span<const CopyRegion> regions, Stream& stream, const char* track,
    absl::FunctionRef<absl::Status(absl::Span<const RawCopy>)> launch) {
  FERRY_RETURN_IF_ERROR(device().CheckStream(stream));
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("a transfer"));
  RawCopies copies;
  FERRY_RETURN_IF_ERROR(Resolve(device(), regions, copies));
  Fence begin;
  if (trace() != nullptr) {
    FERRY_ASSIGN_OR_RETURN(begin, stream.RecordTimed());
  }
  const absl::Status launched =
      copies.empty() ? absl::OkStatus() : launch(copies);
  absl::StatusOr<Fence> fence =
      begin.empty() ? stream.Record() : stream.RecordTimed();
  if (!launched.ok() || !fence.ok()) {
    // The caller gets no fence with which to protect its memory.
    device().Fail(stream.Synchronize());
    return launched.ok() ? fence.status() : launched;
  }
  Protect(regions, *fence, &stream);
  const size_t size = state_->CountInStream(regions);
  if (!begin.empty()) timeline().Add(track, {}, size, std::move(begin), *fence);
  return fence;
}

absl::Status TransferEngine::TimedWaitFor(Stream& stream, const Fence& fence,
                                          const char* track,
                                          absl::string_view name,
                                          CallSite site) {
  if (fence.empty()) return absl::OkStatus();
  // In a host-bound step the fence is usually done already, and one query costs
  // far less than two timing events.
  if (device().kind() == DeviceKind::kCuda && trace() == nullptr) {
    FERRY_RETURN_IF_ERROR(stream.RefuseCapture("a wait for a transfer"));
    FERRY_ASSIGN_OR_RETURN(const bool done, fence.IsDone());
    if (done) return absl::OkStatus();
  }
  FERRY_ASSIGN_OR_RETURN(Fence begin, stream.RecordTimed());
  FERRY_RETURN_IF_ERROR(stream.WaitFor(fence, site));
  FERRY_ASSIGN_OR_RETURN(Fence end, stream.RecordTimed());
  timeline().Add(track, name, 0, std::move(begin), std::move(end));
  return absl::OkStatus();
}

Device& TransferEngine::device() const { return *state_->device; }

DeviceAllocator& TransferEngine::allocator() const {
  return *state_->allocator;
}

PinnedPool& TransferEngine::pinned_pool() const { return *state_->pinned_pool; }

Timeline& TransferEngine::timeline() const { return *state_->timeline; }

internal::HostClock& TransferEngine::host_clock() const {
  return state_->host_clock;
}

TraceSink* TransferEngine::trace() const { return state_->timeline->trace(); }

size_t TransferEngine::express_limit() const { return state_->express_limit; }

TransferEngine::Stats TransferEngine::stats() const {
  return {state_->upload.Read(timeline()), state_->download.Read(timeline())};
}

}  // namespace ferry
