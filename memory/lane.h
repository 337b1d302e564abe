#ifndef FERRY_MEMORY_LANE_H_
#define FERRY_MEMORY_LANE_H_

#include <array>
#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/device/device.h"

namespace ferry::internal {

// A first-in, first-out queue of bulk copies in one direction. Thread-safe.
//
// Note [Yielding the copy engine]
// A copy engine stays with a stream for as long as that stream has copies
// ready, whatever their size or priority, so one gigabyte holds up everybody
// else's copies for 18 ms. It serves other streams only when this one has to
// wait. So a lane is two streams that take turns, each piece waiting for the
// piece before. Unlike a kernel between the pieces, that needs no free
// multiprocessor.
class Lane {
 public:
  struct Queued {
    Fence begin;  // Empty unless timed.
    Fence end;
  };

  // With a `piece_size` of kUnlimited the lane never yields.
  static absl::StatusOr<std::unique_ptr<Lane>> Create(Device& device,
                                                      const std::string& name,
                                                      size_t piece_size);

  // Queues `copies` to run once `after` is done. If that fails half-way, it
  // returns only when the part that was queued has run.
  absl::StatusOr<Queued> Submit(absl::Span<const RawCopy> copies,
                                const FenceSet& after, bool timed);

 private:
  explicit Lane(size_t piece_size) : piece_size_(piece_size) {}

  absl::StatusOr<Queued> Enqueue(absl::Span<const RawCopy> copies,
                                 const FenceSet& after, bool timed)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Stream& current() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return *streams_[turn_];
  }

  const size_t piece_size_;
  std::array<std::shared_ptr<Stream>, 2> streams_;
  absl::Mutex mutex_;
  size_t turn_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t bytes_this_turn_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_LANE_H_
