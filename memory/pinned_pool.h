#ifndef FERRY_MEMORY_PINNED_POOL_H_
#define FERRY_MEMORY_PINNED_POOL_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"

namespace ferry {

namespace internal {
struct Extent;
}  // namespace internal

// Page-locked host memory, cut to size from huge-page slabs on the device's
// NUMA node. Thread-safe. A dropped block is not reused before the work
// recorded on its storage is done. Blocks keep the pool alive.
//
// A call blocks while it pins a new slab. A forked child shares the blocks that
// the host may read, as it shares cudaHostAlloc's. Blocks that only streams
// touch may be absent from the child, because such slabs are faster to pin.
class PinnedPool : public std::enable_shared_from_this<PinnedPool> {
 public:
  // Block addresses and sizes are multiples of this.
  static constexpr size_t kAlignment = 256;

  struct Options {
    // The most that may be pinned. Unset: this rank's share of the host's
    // memory; see DefaultPinnedLimit.
    std::optional<size_t> limit;
    // Pinned at once, so that the first step need not.
    size_t reserve = 0;
  };

  struct Stats {
    uint64_t limit_bytes = 0;
    uint64_t reserved_bytes = 0;  // Pinned now.
    uint64_t peak_reserved_bytes = 0;
    uint64_t live_bytes = 0;  // In blocks that are held.
    uint64_t peak_live_bytes = 0;
    uint64_t slabs = 0;
    uint64_t slabs_pinned = 0;  // Ever.
    uint64_t limit_waits = 0;   // Times the host waited for room.
    int64_t pinning_ns = 0;
  };

  // Memory that only streams will touch, in as many pieces as it takes.
  struct Scattered {
    absl::InlinedVector<Storage, 1> pieces;
    // Earlier users of the pieces. The first write must run after them.
    FenceSet after;
  };

  static absl::StatusOr<std::shared_ptr<PinnedPool>> Create(
      std::shared_ptr<Device> device, const Options& options);
  ~PinnedPool();

  // One uninitialised block that the host and any stream may use at once. At
  // the limit it blocks if work in flight will free enough, and otherwise fails
  // with kResourceExhausted.
  absl::StatusOr<Storage> Allocate(size_t size);

  // The same, as a contiguous tensor.
  absl::StatusOr<Tensor> AllocateTensor(DType dtype,
                                        absl::Span<const int64_t> shape);

  // `size` bytes in all. It fills holes and takes over blocks that are still in
  // flight before it pins more, so neither changing sizes nor a host that runs
  // far ahead makes the pool grow. Never waits for the device.
  absl::StatusOr<Scattered> AllocateScattered(size_t size);

  // The same, but always one piece. Blocks at the limit as Allocate does.
  absl::StatusOr<Scattered> AllocateForStreams(size_t size);

  // The same, for a block that the host may read once a stream has filled it.
  absl::StatusOr<Scattered> AllocateForDownload(size_t size);

  // As AllocateForStreams, but from what is pinned already: it never pins or
  // blocks, and fails with kResourceExhausted if no free piece is large enough.
  absl::StatusOr<Scattered> TryAllocateForStreams(size_t size);

  // If fewer than `size` bytes are free, pins that many more in one piece, as
  // far as the limit allows.
  absl::Status KeepFree(size_t size);

  // Unpins every slab that holds nothing live or in flight. Stalls the device.
  absl::Status Trim();

  Device& device() const;
  Stats stats() const;
  void ResetPeaks();

 private:
  class Block;
  struct State;

  enum class Request : uint8_t {
    kForHost,
    kForDownload,
    kForStreams,
    kTryForStreams
  };

  explicit PinnedPool(std::unique_ptr<State> state);
  absl::StatusOr<Scattered> AllocateWhole(size_t size, Request request);
  Storage Lend(internal::Extent extent, size_t size);

  std::unique_ptr<State> state_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_PINNED_POOL_H_
