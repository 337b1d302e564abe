#ifndef FERRY_MEMORY_DEVICE_ALLOCATOR_H_
#define FERRY_MEMORY_DEVICE_ALLOCATOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/base/counters.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"

namespace ferry {

// The source of all the device memory that Ferry uses. Thread-safe; never
// blocks on the device. This class draws on the device's own pool. To share the
// trainer's allocator instead, derive from it and override AllocateBlock.
class DeviceAllocator {
 public:
  struct Stats {
    uint64_t allocations = 0;
    uint64_t live_bytes = 0;
    uint64_t peak_bytes = 0;
    uint64_t allocated_bytes = 0;  // Ever.
  };

  DeviceAllocator();
  virtual ~DeviceAllocator() = default;

  // Uninitialised memory, usable by work queued on `stream` from now on.
  // See Note [Lifetimes follow stream order].
  absl::StatusOr<Storage> Allocate(size_t size, Stream& stream);

  // The same, as a contiguous tensor.
  absl::StatusOr<Tensor> AllocateTensor(DType dtype,
                                        absl::Span<const int64_t> shape,
                                        Stream& stream);

  Stats stats() const;
  void ResetPeak() { live_bytes_->ResetPeak(); }

 protected:
  struct Block {
    void* data = nullptr;
    // Frees `data` in the order of the stream that it was allocated on.
    std::unique_ptr<StorageOwner> owner;
  };

  // `size` > 0 bytes, aligned to at least 16.
  virtual absl::StatusOr<Block> AllocateBlock(size_t size, Stream& stream);

 private:
  Counter allocations_;
  Counter allocated_bytes_;
  std::shared_ptr<Gauge> live_bytes_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_DEVICE_ALLOCATOR_H_
