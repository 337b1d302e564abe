#ifndef FERRY_MEMORY_DEVICE_DEVICE_H_
#define FERRY_MEMORY_DEVICE_DEVICE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/process.h"
#include "ferry/memory/device/fence.h"       // IWYU pragma: export
#include "ferry/memory/device/operations.h"  // IWYU pragma: export
#include "ferry/memory/device/stream.h"      // IWYU pragma: export

namespace ferry {

enum class DeviceKind : uint8_t { kCuda, kHost, kSim };

struct StreamOptions {
  std::string name = "stream";  // For `sim`'s reports and for profilers.
  bool high_priority = false;   // Affects kernels, not copies.
  // False promises that no graph capture will ever include the stream, which
  // saves a query of the driver in each call.
  bool may_be_captured = true;
};

struct DeviceStats {
  // Times that the driver was asked for memory: the device pool grew, or host
  // memory was pinned. Constant in a steady state.
  uint64_t driver_allocations = 0;
  // Calls that stop the whole device, unpinning included. Likewise constant.
  uint64_t device_synchronizations = 0;
  // Memory from Device::Allocate, and what the pool holds to serve it.
  uint64_t allocated_bytes = 0;
  uint64_t peak_allocated_bytes = 0;
  uint64_t reserved_bytes = 0;
};

struct DeviceMemoryInfo {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
};

// One GPU, or a stand-in for one: bytes and ordering only. Thread-safe, and
// always owned by a shared_ptr. No call depends on, or changes, the calling
// thread's current CUDA device. None breaks another thread's graph capture, but
// for SynchronizeAll if the device has not been shown the capturing stream.
class Device : public std::enable_shared_from_this<Device> {
 public:
  // Every address from Allocate is a multiple of this.
  static constexpr size_t kAlignment = 256;

  virtual ~Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  virtual DeviceKind kind() const = 0;

  // "cuda:0 (NVIDIA H200)", "host" or "sim".
  virtual std::string name() const = 0;

  // The CUDA device number; 0 on other back ends.
  virtual int ordinal() const { return 0; }

  // The NUMA node nearest to the device, or -1 if that is not known.
  virtual int numa_node() const { return -1; }

  // A stream that is ordered against no other unless told to wait.
  virtual absl::StatusOr<std::shared_ptr<Stream>> CreateStream(
      const StreamOptions& options) = 0;
  absl::StatusOr<std::shared_ptr<Stream>> CreateStream() {
    return CreateStream(StreamOptions());
  }

  // Wraps the caller's stream; null is the legacy default stream. The same
  // handle gives the same Stream for as long as that is held. The caller's
  // stream must outlive it, and so every Storage allocated on it.
  virtual absl::StatusOr<std::shared_ptr<Stream>> BorrowStream(
      void* native_handle) = 0;

  // `size` > 0 bytes, usable by work queued on `stream` from now on.
  // kResourceExhausted if there is no room. Under capture the memory belongs to
  // the graph.
  virtual absl::StatusOr<void*> Allocate(size_t size, Stream& stream) = 0;

  // Frees once the work queued on `stream` has finished. Under capture, memory
  // that is not the graph's own is freed after the capture.
  virtual absl::Status Free(void* data, size_t size, Stream& stream) = 0;

  // Gives the driver the pool's freed memory. Synchronise the streams that
  // freed it first: CUDA may keep the rest, even if a fence after it is done.
  virtual absl::Status TrimMemory() = 0;

  // Page-locks host memory and maps it for kernels at the same address. Slow.
  virtual absl::Status Pin(void* data, size_t size) = 0;

  // Undoes Pin. No queued work may still use the memory. Stalls the device.
  virtual absl::Status Unpin(void* data, size_t size) = 0;

  // False where the GPU sees registered memory at another address, as on WSL2.
  // Pin then fails, and pinned memory has to come from AllocatePinned.
  virtual bool CanPin() const { return true; }

  // `size` > 0 bytes from the driver, page-locked and mapped as by Pin, which
  // is faster. Only the `cuda` back end has them.
  virtual absl::StatusOr<void*> AllocatePinned(size_t size);

  // No queued work may still use the memory. Stalls the device.
  virtual absl::Status FreePinned(void* data);

  // The `host` back end reports memory that it has not seen as kPageable, but
  // can copy from and to it.
  virtual absl::StatusOr<MemorySpace> SpaceOf(const void* data) const = 0;

  virtual absl::StatusOr<DeviceMemoryInfo> QueryMemory() const = 0;

  // Blocks until every stream of the device is idle.
  virtual absl::Status SynchronizeAll() = 0;

  virtual DeviceStats stats() const = 0;

  // Tells `sim` that the host is about to touch pinned memory, so that it can
  // check the access against queued work. Other back ends have nothing to do.
  virtual absl::Status NoteHostAccess(absl::string_view name,
                                      const Access& access);

  // Whether the wait written at `site` is to be left out. Only `sim` ever says
  // yes, to show that a test notices.
  virtual bool OmitsWaitAt(const CallSite& /*site*/) const { return false; }

  // kInvalidArgument unless `other` is the same GPU. `what` is something of
  // `other`'s that was given to this device, such as "the stream".
  absl::Status CheckSameGpu(const Device& other, absl::string_view what) const {
    return &other == this ? absl::OkStatus() : CompareGpus(other, what);
  }
  absl::Status CheckStream(const Stream& stream) const {
    return CheckSameGpu(stream.device(), "the stream");
  }

  // OK, or the first sticky error. Once there is one, or in a forked child,
  // every call that queues or waits fails with it.
  absl::Status health() const {
    const bool ok =
        !failed_.load(std::memory_order_acquire) && !InForkedChild();
    return ok ? absl::OkStatus() : StickyError();
  }

  // Makes `error` sticky. For faults that nothing can recover from, and for
  // destructors, which have nobody to return an error to. OK is ignored.
  void Fail(const absl::Status& error);

  bool InForkedChild() const { return fork_.InChild(); }

  // Keeps clean-up that a graph capture forbids for now. RunDeferred calls each
  // `attempt` until it returns true; allocations, frees and trims call that.
  void Defer(std::function<bool()> attempt);
  void RunDeferred();

 protected:
  Device() = default;

 private:
  absl::Status CompareGpus(const Device& other, absl::string_view what) const;
  absl::Status StickyError() const;

  ForkDetector fork_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> has_deferred_{false};
  mutable absl::Mutex mutex_;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::function<bool()>> deferred_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry

#endif  // FERRY_MEMORY_DEVICE_DEVICE_H_
