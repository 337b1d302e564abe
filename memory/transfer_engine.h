#ifndef FERRY_MEMORY_TRANSFER_ENGINE_H_
#define FERRY_MEMORY_TRANSFER_ENGINE_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device_allocator.h"
#include "ferry/memory/pinned_pool.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/timeline.h"

namespace ferry {

// A copy between ranges of two storages, which it only refers to.
struct CopyRegion {
  const Storage* dst = nullptr;
  size_t dst_offset = 0;
  const Storage* src = nullptr;
  size_t src_offset = 0;
  size_t size = 0;
};

struct BulkOptions {
  // Overtakes the uploads that are queued. For bytes that compute waits for.
  bool urgent = false;
  // Names the transfer in a trace.
  absl::string_view name = {};
};

// Makes the H2D (upload) and D2H (download) copies of one device, and owns the
// memory on both sides. Components share one engine and keep it alive.
// Thread-safe.
//
// Every copy records its fence on the storages that it touches and marks its
// destination modified, so a storage may be dropped as soon as the call
// returns; see Note [Lifetimes follow stream order]. Calls do not block and are
// refused under graph capture, unless they say otherwise.
class TransferEngine : public std::enable_shared_from_this<TransferEngine> {
 public:
  struct Options {
    PinnedPool::Options pinned_pool;
    // Null: the device's own pool.
    std::shared_ptr<DeviceAllocator> allocator;
    // Null: no trace.
    std::shared_ptr<TraceSink> trace;
    // Bulk transfers let other copies through after this many bytes.
    size_t piece_size = 16 * kMiB;
    // Copy() takes the express path up to this size, and the bulk one above it.
    size_t express_limit = 4 * kMiB;
  };

  struct Stats {
    struct Direction {
      uint64_t bulk_bytes = 0;
      uint64_t express_bytes = 0;  // All that ran on the caller's stream.
      uint64_t transfers = 0;
      // Device time and bytes of the finished bulk transfers that were timed:
      // those of 1 MiB or more, and all of them while tracing.
      int64_t busy_ns = 0;
      uint64_t busy_bytes = 0;
    };
    Direction upload;
    Direction download;
  };

  static absl::StatusOr<std::shared_ptr<TransferEngine>> Create(
      std::shared_ptr<Device> device, const Options& options);
  static absl::StatusOr<std::shared_ptr<TransferEngine>> Create(
      std::shared_ptr<Device> device);
  ~TransferEngine();

  // Copies `regions`, all from pinned to device memory or all the other way,
  // with a copy engine, once `after` is done. `after` must cover whatever wrote
  // the sources and whatever last used the destinations; for a fresh device
  // allocation that is a fence recorded on its stream after allocating.
  // Transfers in one direction run in the order of their calls.
  absl::StatusOr<Fence> Bulk(absl::Span<const CopyRegion> regions,
                             const FenceSet& after,
                             const BulkOptions& options = {});

  // Copies `regions` between any device and pinned memory on `stream` itself,
  // in a way that bulk traffic cannot hold up: by a kernel, or for one upload
  // of up to 24 KiB with the command itself. For batches and metrics: the
  // kernel takes multiprocessors from compute while it runs.
  absl::StatusOr<Fence> Express(absl::Span<const CopyRegion> regions,
                                Stream& stream);

  // Copies one region with a copy engine on `stream` itself. It takes the least
  // host time, but may wait for one piece of a bulk transfer. It records the
  // stream on the storages, and no fence.
  absl::Status Plain(const CopyRegion& region, Stream& stream);

  // Copies between two tensors of one dtype and shape, in device or pinned
  // memory and with any strides, in `stream`'s order: after the work queued
  // before the call, and before the work queued after it. It picks the path.
  // The fence is empty if both tensors are device memory owned by `stream`;
  // only such a copy can be captured.
  absl::StatusOr<Fence> Copy(const Tensor& dst, const Tensor& src,
                             Stream& stream);

  // Copies between a tensor and its dense form in ordinary host memory, through
  // pinned memory, in `stream`'s order. Both block: CopyFromHost until `src`
  // has been read, CopyToHost until `dst` is complete.
  absl::Status CopyFromHost(const Tensor& dst, const void* src, size_t size,
                            Stream& stream);
  absl::Status CopyToHost(void* dst, size_t size, const Tensor& src,
                          Stream& stream);

  // Makes `stream` wait for `fence`, and adds the time that it really stood
  // still to `track` (a literal such as "wait: weights") of the timeline.
  absl::Status TimedWaitFor(Stream& stream, const Fence& fence,
                            const char* track, absl::string_view name = {},
                            CallSite site = CallSite::current());

  Device& device() const;
  DeviceAllocator& allocator() const;
  PinnedPool& pinned_pool() const;
  Timeline& timeline() const;
  internal::HostClock& host_clock() const;  // For Ferry's own components.
  TraceSink* trace() const;                 // Null unless tracing.
  size_t express_limit() const;
  Stats stats() const;

 private:
  struct State;

  explicit TransferEngine(std::unique_ptr<State> state);

  // Checks `regions`, has `launch` queue them on `stream`, and accounts for it.
  absl::StatusOr<Fence> InStream(
      absl::Span<const CopyRegion> regions, Stream& stream, const char* track,
      absl::FunctionRef<absl::Status(absl::Span<const RawCopy>)> launch);

  std::unique_ptr<State> state_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_TRANSFER_ENGINE_H_
