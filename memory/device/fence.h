#ifndef FERRY_MEMORY_DEVICE_FENCE_H_
#define FERRY_MEMORY_DEVICE_FENCE_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <source_location>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace ferry {

class Device;
class Stream;

// Where a wait was written. Callers leave it at its default; `sim` uses it to
// leave one wait out (Device::OmitsWaitAt).
using CallSite = std::source_location;

// What a back end implements behind a Fence: an event that has been recorded
// once, and is not recorded again while any fence refers to it. Thread-safe.
class Event {
 public:
  virtual ~Event() = default;

  virtual absl::StatusOr<bool> IsDone() = 0;
  virtual absl::Status BlockUntilDone() = 0;
  virtual absl::StatusOr<int64_t> NanosSince(const Event& start) = 0;

  Device& device() const { return *device_; }
  uint64_t stream_id() const { return stream_id_; }
  uint64_t sequence() const { return sequence_; }

 private:
  friend class Fence;

  // Called when the last fence is gone. A back end that reuses its events takes
  // this one back here. The event no longer holds `device`.
  virtual void Recycle(const Device& /*device*/) { delete this; }

  std::atomic<uint32_t> fences_{0};
  std::shared_ptr<Device> device_;
  uint64_t stream_id_ = 0;
  uint64_t sequence_ = 0;
};

// A point in a stream, done once all the work queued before it has finished.
// Immutable, cheap to copy and thread-safe. No call breaks a graph capture,
// whichever thread is capturing. A default-made fence is already done.
class Fence {
 public:
  Fence() = default;
  // For back ends: takes an event that has just been recorded on `stream`.
  // `sequence` rises with the event's position in that stream.
  Fence(std::unique_ptr<Event> event, const Stream& stream, uint64_t sequence);

  Fence(const Fence& other) noexcept : event_(other.event_) {
    if (!empty()) event_->fences_.fetch_add(1, std::memory_order_relaxed);
  }
  Fence(Fence&& other) noexcept
      : event_(std::exchange(other.event_, nullptr)) {}
  Fence& operator=(Fence other) noexcept {
    std::swap(event_, other.event_);
    return *this;
  }
  ~Fence() {
    if (!empty()) Release();
  }

  // Never blocks. Once it has returned true the host may touch what the work
  // before the fence touched.
  absl::StatusOr<bool> IsDone() const;

  // Blocks the host until the fence is done or the device has failed.
  absl::Status Synchronize(CallSite site = CallSite::current()) const;

  // The same, but gives up with kDeadlineExceeded after `timeout`.
  absl::Status Synchronize(std::chrono::nanoseconds timeout,
                           CallSite site = CallSite::current()) const;

  // Device time from `start` to this fence; negative if this one came first.
  // Both must come from Stream::RecordTimed on one device, and be done.
  absl::StatusOr<int64_t> NanosSince(const Fence& start) const;

  // Whether waiting for this fence is known to make waiting for `other`
  // needless: `other` is empty, or no later in the same stream.
  bool Covers(const Fence& other) const {
    return other.empty() ||
           (!empty() && event_->stream_id_ == other.event_->stream_id_ &&
            event_->sequence_ >= other.event_->sequence_);
  }

  bool empty() const { return event_ == nullptr; }
  Event* event() const { return event_; }

 private:
  void Release();

  // The event counts its fences itself, so that making one allocates nothing.
  Event* event_ = nullptr;
};

// The latest fence of each of several streams. Thread-compatible.
class FenceSet {
 public:
  FenceSet() = default;
  // A fence is a set of one.
  FenceSet(const Fence& fence) { Add(fence); }  // NOLINT(*-explicit-*)

  void Add(const Fence& fence);
  void Merge(const FenceSet& other) {
    for (const Fence& fence : other) Add(fence);
  }

  // Drops the fences that are done, and returns whether none is left.
  absl::StatusOr<bool> DropDone();

  // Blocks the host until every fence is done.
  absl::Status Synchronize(CallSite site = CallSite::current()) const;

  bool empty() const { return fences_.empty(); }
  const Fence* begin() const { return fences_.data(); }
  const Fence* end() const { return fences_.data() + fences_.size(); }

 private:
  absl::InlinedVector<Fence, 2> fences_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_DEVICE_FENCE_H_
