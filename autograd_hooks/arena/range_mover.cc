#include "ferry/autograd_hooks/arena/range_mover.h"

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/planning/sizing.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/codec/coded_size.h"
#include "ferry/memory/tensor.h"

namespace ferry::internal {
namespace {

// A range that did not shrink is given another try so often.
constexpr uint32_t kRetryPeriod = 512;

// Room for the data to drift, as a share of its size. A graph never adapts.
constexpr double kDrift = 0.015;

}  // namespace

RangeMover::RangeMover(TransferEngine& engine, Stream& stream, int slots,
                       Compression compression)
    : engine_(engine.shared_from_this()),
      stream_(stream.shared_from_this()),
      compresses_(compression != Compression::kOff),
      slots_(slots) {}

absl::Status RangeMover::Aim(Range& range, std::byte* data, size_t size,
                             DType dtype) const {
  // The `host` back end can copy any memory.
  const bool is_new = data != range.data || size != range.size;
  if (is_new && device().kind() != DeviceKind::kHost) {
    for (const std::byte* byte : {data, data + size - 1}) {
      FERRY_ASSIGN_OR_RETURN(const MemorySpace space, device().SpaceOf(byte));
      if (space == MemorySpace::kDevice) continue;
      return absl::InvalidArgumentError(
          absl::StrCat("a range of an arena must be device memory, not ",
                       MemorySpaceName(space), " memory"));
    }
  }
  range.data = data;
  range.size = size;
  range.dtype = dtype;
  return absl::OkStatus();
}

const RangeMover::Route* RangeMover::FrozenRoute(const Range& range) {
  for (const Route& route : range.frozen) {
    if (route.data == range.data && route.size == range.size &&
        route.dtype == range.dtype) {
      return &route;
    }
  }
  return nullptr;
}

absl::StatusOr<bool> RangeMover::FreezeIfCapturing(Range& range) {
  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream_->IsCapturing());
  if (capturing && FrozenRoute(range) == nullptr) {
    range.frozen.push_back(static_cast<const Route&>(range));
  }
  return capturing;
}

absl::Status RangeMover::Pin(Storage& storage, size_t size) {
  if (storage.size() >= size) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(Storage larger, engine_->pinned_pool().Allocate(size));
  // Kernels and replays of graphs leave no fence on the memory that they use.
  larger.RecordStream(*stream_);
  storage = std::move(larger);
  return absl::OkStatus();
}

absl::Status RangeMover::LearnFraction(Range& range) {
  if (++range.offloads % kRetryPeriod == 0 &&
      range.fraction > kWorstUsefulFraction) {
    range.fraction = 0;
  }
  if (range.measured.empty()) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const bool done, range.measured.IsDone());
  if (!done) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const Tensor word,
                         Tensor::View(range.coded_size, DType::kUInt64, {}));
  FERRY_ASSIGN_OR_RETURN(const size_t coded, Codec::ReadCodedSize(word));
  range.measured = Fence();
  const double fraction =
      static_cast<double>(coded) / static_cast<double>(range.measured_size);
  // Following every small change would pin anew again and again.
  if (fraction > range.fraction || fraction < range.fraction - 3 * kDrift) {
    range.fraction = fraction + kDrift;
  }
  return absl::OkStatus();
}

absl::Status RangeMover::ChooseCapacity(Storage& staging, Range& range,
                                        bool capturing) {
  FERRY_RETURN_IF_ERROR(LearnFraction(range));
  const double fraction =
      range.fraction > 0 ? range.fraction
                         : GuessedFraction(range.dtype, range.size) + kDrift;
  if (fraction > kWorstUsefulFraction && range.fraction > 0)
    return absl::OkStatus();
  const size_t capacity = CodedCapacity(range.dtype, range.size, fraction);
  if (staging.size() < capacity) {
    // What a graph allocates, it has to free.
    if (capturing) return absl::OkStatus();
    FERRY_ASSIGN_OR_RETURN(staging,
                           engine_->allocator().Allocate(capacity, *stream_));
  }
  FERRY_RETURN_IF_ERROR(
      Pin(range.spill, SpillSize(range.dtype, range.size, capacity)));
  range.capacity = capacity;
  range.staging = staging;
  return absl::OkStatus();
}

absl::Status RangeMover::Compress(Range& range, bool capturing) {
  const bool measures = !capturing && range.measured.empty();
  Tensor coded_size;
  if (measures) {
    FERRY_RETURN_IF_ERROR(Pin(range.coded_size, sizeof(uint64_t)));
    FERRY_ASSIGN_OR_RETURN(coded_size,
                           Tensor::View(range.coded_size, DType::kUInt64, {}));
  }
  const Storage plain = Wrap(range.data, range.size);
  FERRY_RETURN_IF_ERROR(
      codec_.Encode({&plain, 0, range.size, range.dtype},
                    Wrap(range.staging.data(), range.capacity), range.spill,
                    *stream_, coded_size));
  if (!measures) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(range.measured, stream_->Record());
  range.measured_size = range.size;
  return absl::OkStatus();
}

absl::Status RangeMover::Copy(Slot& slot, Range& range, bool to_device) {
  const bool coded = range.capacity > 0;
  std::byte* data = coded ? range.staging.data() : range.data;
  const size_t size = coded ? range.capacity : range.size;
  FERRY_ASSIGN_OR_RETURN(const bool capturing, FreezeIfCapturing(range));
  if (capturing) {
    std::byte* host = range.host.data();
    FERRY_ASSIGN_OR_RETURN(
        last_node_,
        CapturableStream::Of(*stream_).CopyBeside(
            {to_device ? RawCopy{data, host, size} : RawCopy{host, data, size}},
            last_node_));
    slot.last_node = last_node_;
    return absl::OkStatus();
  }
  const Storage& on_device = slot.in_flight.emplace_back(Wrap(data, size));
  FERRY_ASSIGN_OR_RETURN(const Fence ready, stream_->Record());
  return engine_
      ->Bulk({to_device ? CopyRegion{&on_device, 0, &range.host, 0, size}
                        : CopyRegion{&range.host, 0, &on_device, 0, size}},
             ready)
      .status();
}

absl::Status RangeMover::Offload(int slot, size_t index, Range& range) {
  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream_->IsCapturing());
  if (const Route* frozen = FrozenRoute(range)) {
    static_cast<Route&>(range) = *frozen;
  } else {
    range.capacity = 0;
    range.staging.Reset();
    if (compresses_ &&
        MayBeCoded(range.dtype, range.size, Placement::kOffload)) {
      std::vector<Storage>& staging = slots_[slot].staging;
      if (staging.size() <= index) staging.resize(index + 1);
      FERRY_RETURN_IF_ERROR(ChooseCapacity(staging[index], range, capturing));
    }
    FERRY_RETURN_IF_ERROR(
        Pin(range.host, range.capacity > 0 ? range.capacity : range.size));
  }
  if (range.capacity > 0) FERRY_RETURN_IF_ERROR(Compress(range, capturing));
  return Copy(slots_[slot], range, /*to_device=*/false);
}

absl::Status RangeMover::Fetch(int slot, absl::Span<Range> ranges) {
  FERRY_RETURN_IF_ERROR(Await(slot));
  for (Range& range : ranges) {
    FERRY_RETURN_IF_ERROR(Copy(slots_[slot], range, /*to_device=*/true));
  }
  return absl::OkStatus();
}

absl::Status RangeMover::Decompress(absl::Span<Range> ranges) {
  for (Range& range : ranges) {
    if (range.capacity == 0) continue;
    FERRY_RETURN_IF_ERROR(FreezeIfCapturing(range).status());
    const Storage plain = Wrap(range.data, range.size);
    FERRY_RETURN_IF_ERROR(Codec::Decode(
        {&plain, 0, range.size, range.dtype},
        Wrap(range.staging.data(), range.capacity), range.spill, *stream_));
  }
  return absl::OkStatus();
}

absl::Status RangeMover::Await(int slot) {
  Slot& awaited = slots_[slot];
  if (!awaited.in_flight.empty()) {
    FERRY_RETURN_IF_ERROR(
        stream_->RefuseCapture("waiting for the copies of an unfinished step"));
    awaited.in_flight.clear();
  }
  if (awaited.last_node.capture != 0) {
    FERRY_RETURN_IF_ERROR(
        CapturableStream::Of(*stream_).WaitFor(awaited.last_node));
    awaited.last_node = GraphNode();
  }
  return device().health();
}

}  // namespace ferry::internal
