#ifndef FERRY_AUTOGRAD_HOOKS_ARENA_RANGE_MOVER_H_
#define FERRY_AUTOGRAD_HOOKS_ARENA_RANGE_MOVER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/options.h"
#include "ferry/memory/codec/codec.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/graph_capture.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// Copies ranges of the trainer's own memory to the host and back, beside the
// work of one stream, in a CUDA graph or outside one. Thread-compatible.
class RangeMover {
 public:
  // Some bytes, and the memory that they pass through.
  struct Route {
    std::byte* data = nullptr;
    size_t size = 0;
    DType dtype = DType::kBytes;
    size_t capacity = 0;  // Of its compressed form, or 0 if it has none.
    Storage staging;
    Storage host;
    Storage spill;
  };

  // Its memory serves one step after another.
  struct Range : Route {
    // Those that graphs use. The same bytes always take the same one again,
    // since forward and backward need not be in one graph, or both in any.
    std::vector<Route> frozen;

    double fraction = 0;  // What compression leaves of it, or 0 if not known.
    uint32_t offloads = 0;
    // A compressed size that is on its way, and the size that went in.
    Storage coded_size;
    Fence measured;
    size_t measured_size = 0;
  };

  RangeMover(TransferEngine& engine, Stream& stream, int slots,
             Compression compression);

  Device& device() const { return stream_->device(); }

  // Points `range` at other bytes, which must be device memory.
  absl::Status Aim(Range& range, std::byte* data, size_t size,
                   DType dtype) const;

  // Starts copying a slot's range number `index` to the host.
  absl::Status Offload(int slot, size_t index, Range& range);

  // Starts copying all of a layer's ranges back. Await and Decompress follow.
  absl::Status Fetch(int slot, absl::Span<Range> ranges);
  absl::Status Decompress(absl::Span<Range> ranges);

  // Makes the stream wait for the slot's copies.
  absl::Status Await(int slot);

 private:
  struct Slot {
    // By a range's number: its compressed form, on the way out or back.
    std::vector<Storage> staging;
    // The device's side of each copy under way. Dropping it makes the stream
    // wait; see Note [Lifetimes follow stream order].
    std::vector<Storage> in_flight;
    GraphNode last_node;
  };

  Storage Wrap(void* data, size_t size) const {
    return Storage::WrapDevice(data, size, *stream_);
  }
  static const Route* FrozenRoute(const Range& range);
  // Says whether the stream is capturing, and then freezes the range's route.
  absl::StatusOr<bool> FreezeIfCapturing(Range& range);
  absl::Status Pin(Storage& storage, size_t size);
  static absl::Status LearnFraction(Range& range);
  absl::Status ChooseCapacity(Storage& staging, Range& range, bool capturing);
  absl::Status Compress(Range& range, bool capturing);
  absl::Status Copy(Slot& slot, Range& range, bool to_device);

  const std::shared_ptr<TransferEngine> engine_;
  const std::shared_ptr<Stream> stream_;
  const bool compresses_;
  Codec codec_;
  std::vector<Slot> slots_;
  GraphNode last_node_;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_ARENA_RANGE_MOVER_H_
