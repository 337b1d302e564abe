#ifndef FERRY_MEMORY_DEVICE_FENCE_H_
#define FERRY_MEMORY_DEVICE_FENCE_H_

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

// Where a wait was written. Callers leave it at its default; `sim` uses it to
// leave one wait out (Device::OmitsWaitAt).
using CallSite = std::source_location;

// What a back end implements behind a Fence: an event that has been recorded
// once and is not recorded again while this object lives. Thread-safe.
class Event {
 public:
  // `sequence` rises with the event's position in its stream.
  Event(std::shared_ptr<Device> device, uint64_t stream_id, uint64_t sequence)
      : device_(std::move(device)),
        stream_id_(stream_id),
        sequence_(sequence) {}
  virtual ~Event() = default;

  virtual absl::StatusOr<bool> IsDone() = 0;
  virtual absl::Status BlockUntilDone() = 0;
  virtual absl::StatusOr<int64_t> NanosSince(const Event& start) = 0;

  Device& device() const { return *device_; }
  uint64_t stream_id() const { return stream_id_; }
  uint64_t sequence() const { return sequence_; }

 private:
  std::shared_ptr<Device> device_;
  uint64_t stream_id_;
  uint64_t sequence_;
};

// A point in a stream, done once all the work queued before it has finished.
// Immutable, cheap to copy and thread-safe. No call breaks a graph capture,
// whichever thread is capturing. A default-made fence is already done.
class Fence {
 public:
  Fence() = default;
  explicit Fence(std::shared_ptr<Event> event) : event_(std::move(event)) {}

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
  bool Covers(const Fence& other) const;

  bool empty() const { return event_ == nullptr; }
  Event* event() const { return event_.get(); }

 private:
  std::shared_ptr<Event> event_;
};

// The latest fence of each of several streams. Thread-compatible.
class FenceSet {
 public:
  FenceSet() = default;
  // A fence is a set of one.
  FenceSet(const Fence& fence) { Add(fence); }  // NOLINT(*-explicit-*)

  void Add(const Fence& fence);
  void Merge(const FenceSet& other);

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
