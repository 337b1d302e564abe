#include "ferry/memory/device/host/host_device.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/backend.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/host/block_cache.h"
#include "ferry/memory/device/strided_copy.h"

namespace ferry {
namespace {

using Clock = std::chrono::steady_clock;

class HostEvent final : public Event {
 public:
  explicit HostEvent(internal::EventPool& pool) : pool_(pool) {}

  void set_time(std::optional<Clock::time_point> time) { time_ = time; }

  absl::StatusOr<bool> IsDone() override {
    FERRY_RETURN_IF_ERROR(device().health());
    return true;
  }

  absl::Status BlockUntilDone() override { return device().health(); }

  absl::StatusOr<int64_t> NanosSince(const Event& start) override {
    const auto& start_time = static_cast<const HostEvent&>(start).time_;
    if (!time_ || !start_time) return internal::NotTimed();
    return std::chrono::nanoseconds(*time_ - *start_time).count();
  }

 private:
  void Recycle(const Device& device) override {
    pool_.Return(device, std::unique_ptr<Event>(this));
  }

  internal::EventPool& pool_;
  std::optional<Clock::time_point> time_;
};

class HostStream final : public Stream {
 public:
  // With no handle, the stream's address is its handle.
  HostStream(std::shared_ptr<Device> device, internal::EventPool& events,
             std::optional<void*> handle)
      : Stream(std::move(device)),
        events_(events),
        handle_(handle.value_or(this)) {}

  void* native_handle() const override { return handle_; }

  absl::StatusOr<Fence> Record() override { return MakeFence(std::nullopt); }
  absl::StatusOr<Fence> RecordTimed() override {
    return MakeFence(Clock::now());
  }

  absl::Status Copy(const RawCopy& copy) override {
    return CopyByKernel({&copy, 1});
  }

  absl::Status CopyByKernel(absl::Span<const RawCopy> copies) override {
    FERRY_RETURN_IF_ERROR(device().health());
    for (const RawCopy& copy : copies) {
      if (copy.size > 0) std::memcpy(copy.dst, copy.src, copy.size);
    }
    return absl::OkStatus();
  }

  absl::Status CopyStrided(const StridedCopy& copy) override {
    FERRY_RETURN_IF_ERROR(device().health());
    FERRY_ASSIGN_OR_RETURN(const StridedCopy simple, internal::Simplify(copy));
    internal::CopyOnHost(simple);
    return absl::OkStatus();
  }

  absl::Status Fill(void* dst, uint8_t value, size_t size) override {
    FERRY_RETURN_IF_ERROR(device().health());
    if (size > 0) std::memset(dst, value, size);
    return absl::OkStatus();
  }

  absl::Status LaunchHostKernel(absl::string_view /*name*/,
                                absl::Span<const Access> /*accesses*/,
                                std::function<void()> body) override {
    FERRY_RETURN_IF_ERROR(device().health());
    if (body) body();
    return absl::OkStatus();
  }

  absl::StatusOr<bool> IsCapturing() const override {
    FERRY_RETURN_IF_ERROR(device().health());
    return false;
  }

 private:
  absl::Status WaitForEvent(Event& /*event*/) override {
    return device().health();
  }

  absl::StatusOr<Fence> MakeFence(std::optional<Clock::time_point> time) {
    FERRY_RETURN_IF_ERROR(device().health());
    std::unique_ptr<HostEvent> event = events_.Take<HostEvent>();
    if (event == nullptr) event = std::make_unique<HostEvent>(events_);
    event->set_time(time);
    return Fence(std::move(event), *this, ++sequence_);
  }

  internal::EventPool& events_;
  void* handle_;
  std::atomic<uint64_t> sequence_{0};
};

class HostDevice final : public Device {
 public:
  DeviceKind kind() const override { return DeviceKind::kHost; }
  std::string name() const override { return "host"; }

  absl::StatusOr<std::shared_ptr<Stream>> CreateStream(
      const StreamOptions& /*options*/) override {
    FERRY_RETURN_IF_ERROR(health());
    std::shared_ptr<Stream> stream =
        std::make_shared<HostStream>(shared_from_this(), events_, std::nullopt);
    streams_.FindOrAdd(stream->native_handle(), [&] { return stream; });
    return stream;
  }

  absl::StatusOr<std::shared_ptr<Stream>> BorrowStream(void* handle) override {
    FERRY_RETURN_IF_ERROR(health());
    return streams_.FindOrAdd(handle, [&] {
      return std::make_shared<HostStream>(shared_from_this(), events_, handle);
    });
  }

  absl::StatusOr<void*> Allocate(size_t size, Stream& stream) override {
    FERRY_RETURN_IF_ERROR(health());
    FERRY_RETURN_IF_ERROR(internal::CheckAllocation(*this, size, stream));
    RunDeferred();
    const internal::MutexLock lock(&mutex_);
    if (void* data = blocks_.Allocate(size)) return data;
    return internal::OutOfDeviceMemory(*this, size,
                                       blocks_.stats().allocated_bytes,
                                       SystemBytes(_SC_AVPHYS_PAGES));
  }

  absl::Status Free(void* data, size_t size, Stream& stream) override {
    if (InForkedChild()) return health();
    FERRY_RETURN_IF_ERROR(internal::CheckAllocation(*this, size, stream));
    RunDeferred();
    const internal::MutexLock lock(&mutex_);
    if (!blocks_.Free(data, size)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "cannot free ", size, " bytes that are not a live allocation"));
    }
    return health();
  }

  absl::Status TrimMemory() override {
    FERRY_RETURN_IF_ERROR(health());
    RunDeferred();
    const internal::MutexLock lock(&mutex_);
    blocks_.TrimTo(0);
    return absl::OkStatus();
  }

  absl::Status Pin(void* data, size_t size) override {
    FERRY_RETURN_IF_ERROR(health());
    if (data == nullptr || size == 0) {
      return absl::InvalidArgumentError("cannot pin an empty range");
    }
    const auto begin = reinterpret_cast<uintptr_t>(data);
    const internal::MutexLock lock(&mutex_);
    if (TouchesPinned(begin, size)) {
      return absl::AlreadyExistsError("part of the range is pinned already");
    }
    pinned_.emplace(begin, size);
    ++pins_;
    return absl::OkStatus();
  }

  absl::Status Unpin(void* data, size_t size) override {
    if (InForkedChild()) return health();
    const internal::MutexLock lock(&mutex_);
    const auto it = pinned_.find(reinterpret_cast<uintptr_t>(data));
    if (it == pinned_.end() || it->second != size) {
      return absl::InvalidArgumentError("the range is not one that was pinned");
    }
    pinned_.erase(it);
    ++synchronizations_;
    return health();
  }

  absl::StatusOr<MemorySpace> SpaceOf(const void* data) const override {
    FERRY_RETURN_IF_ERROR(health());
    const internal::MutexLock lock(&mutex_);
    if (blocks_.Contains(data)) return MemorySpace::kDevice;
    return TouchesPinned(reinterpret_cast<uintptr_t>(data), 1)
               ? MemorySpace::kPinned
               : MemorySpace::kPageable;
  }

  absl::StatusOr<DeviceMemoryInfo> QueryMemory() const override {
    FERRY_RETURN_IF_ERROR(health());
    return DeviceMemoryInfo{.free_bytes = SystemBytes(_SC_AVPHYS_PAGES),
                            .total_bytes = SystemBytes(_SC_PHYS_PAGES)};
  }

  absl::Status SynchronizeAll() override {
    ++synchronizations_;
    return health();
  }

  DeviceStats stats() const override {
    if (InForkedChild()) return {};
    const internal::MutexLock lock(&mutex_);
    DeviceStats stats = blocks_.stats();
    stats.driver_allocations += pins_;
    stats.device_synchronizations = synchronizations_;
    return stats;
  }

 private:
  static size_t SystemBytes(int pages) {
    return static_cast<size_t>(sysconf(pages)) *
           static_cast<size_t>(sysconf(_SC_PAGESIZE));
  }

  bool TouchesPinned(uintptr_t begin, size_t size) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto next = pinned_.lower_bound(begin + size);
    return next != pinned_.begin() &&
           std::prev(next)->first + std::prev(next)->second > begin;
  }

  internal::EventPool events_;
  internal::StreamRegistry streams_;
  std::atomic<uint64_t> synchronizations_{0};
  mutable absl::Mutex mutex_;
  internal::BlockCache blocks_ ABSL_GUARDED_BY(mutex_);
  std::map<uintptr_t, size_t> pinned_ ABSL_GUARDED_BY(mutex_);
  uint64_t pins_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

std::shared_ptr<Device> CreateHostDevice() {
  return std::make_shared<HostDevice>();
}

}  // namespace ferry
