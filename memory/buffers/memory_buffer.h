#ifndef FERRY_MEMORY_BUFFERS_MEMORY_BUFFER_H_
#define FERRY_MEMORY_BUFFERS_MEMORY_BUFFER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

namespace internal {
struct BufferEpoch;
}  // namespace internal

// A part of a MemoryBuffer, valid until that buffer's next Reset. It keeps the
// memory alive. Immutable and thread-safe.
class BufferView {
 public:
  // Fails with kFailedPrecondition if the view is stale. Ask at each use.
  absl::StatusOr<Tensor> tensor() const;

  // Whether the buffer has been reset since the view was made.
  bool stale() const;

 private:
  friend class MemoryBuffer;

  BufferView(Tensor tensor, std::shared_ptr<const internal::BufferEpoch> epoch);

  Tensor tensor_;
  std::shared_ptr<const internal::BufferEpoch> epoch_;
  uint64_t resets_;
};

// One allocation that is handed out front to back and taken back all at once,
// so that short-lived tensors cause no fragmentation. Thread-safe. No call
// blocks unless it says so.
//
// Memory handed out after a Reset is ordered after the earlier work of every
// stream that was passed to Allocate, Add or RecordStream. A device buffer
// works under graph capture (Add as TransferEngine::Copy does); ordering the
// graph's launch is up to the trainer.
class MemoryBuffer {
 public:
  struct Options {
    std::string name;
    size_t numel = 0;
    DType dtype = DType::kFloat32;
    MemorySpace space = MemorySpace::kDevice;  // Or kPinned.
    // Every view's address is a multiple of this many bytes: a power of two, at
    // most 4096. With 0, views follow each other with no gap.
    size_t alignment = 0;
    // Whether GetData samples the share that is in use.
    bool track_usage = false;
  };

  struct Stats {
    std::string name;
    uint64_t capacity_bytes = 0;
    uint64_t in_use_bytes = 0;
    uint64_t high_water_bytes = 0;
    uint64_t allocations = 0;
    uint64_t resets = 0;
    // The mean share in use, from 0 to 1. Unset until there is a sample.
    std::optional<double> average_usage;
  };

  // Checks `options` without allocating, and returns the buffer's size.
  static absl::StatusOr<size_t> SizeInBytes(const Options& options);

  // Device memory is allocated on `stream`. Refused under graph capture.
  static absl::StatusOr<std::unique_ptr<MemoryBuffer>> Create(
      TransferEngine& engine, const Options& options, Stream& stream);
  ~MemoryBuffer();

  // The next free part, uninitialised, for work queued on `stream` from now on.
  // In a pinned buffer the host may write it too, so the first call after a
  // Reset blocks until the earlier users are done. kResourceExhausted if it
  // does not fit.
  absl::StatusOr<BufferView> Allocate(absl::Span<const int64_t> shape,
                                      Stream& stream);

  // The next free part, with a dense copy of `source` made in `stream`'s order.
  // `source` has the buffer's dtype. If it is in pageable memory it must be
  // contiguous, and the call blocks until it has been read.
  absl::StatusOr<BufferView> Add(const Tensor& source, Stream& stream);

  // The part in use, gaps included, with one dimension.
  absl::StatusOr<BufferView> GetData();

  // Declares that `reader` uses views too. Call it before queuing that work.
  absl::Status RecordStream(Stream& reader,
                            CallSite site = CallSite::current());

  // Takes everything back, which makes every view stale. All the work that
  // uses the views must have been queued.
  absl::Status Reset();

  // The mean share in use, from 0 to 1, over the calls of GetData. Fails if
  // usage is not tracked or there has been no such call.
  absl::StatusOr<double> AverageUsage() const;

  // The whole buffer. Its address never changes.
  const Tensor& data() const;

  const Options& options() const;
  bool is_in_use() const { return numel_in_use() > 0; }
  size_t numel_in_use() const;
  Stats stats() const;

 private:
  struct State;

  explicit MemoryBuffer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_BUFFERS_MEMORY_BUFFER_H_
