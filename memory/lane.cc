#include "ferry/memory/lane.h"

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {

absl::StatusOr<std::unique_ptr<Lane>> Lane::Create(Device& device,
                                                   const std::string& name,
                                                   size_t piece_size) {
  std::unique_ptr<Lane> lane(new Lane(piece_size));
  // Streams of one priority share a few hardware queues, in which one stream's
  // wait holds up the others. High priority keeps lanes apart from compute.
  const StreamOptions options{
      .name = name, .high_priority = true, .may_be_captured = false};
  FERRY_ASSIGN_OR_RETURN(lane->streams_[0], device.CreateStream(options));
  if (piece_size != kUnlimited) {
    FERRY_ASSIGN_OR_RETURN(lane->streams_[1], device.CreateStream(options));
  }
  return lane;
}

absl::StatusOr<Lane::Queued> Lane::Submit(absl::Span<const RawCopy> copies,
                                          const FenceSet& after, bool timed) {
  const MutexLock lock(&mutex_);
  absl::StatusOr<Queued> queued = Enqueue(copies, after, timed);
  // The caller gets no fence with which to protect its memory.
  if (!queued.ok()) current().device().Fail(current().Synchronize());
  return queued;
}

absl::StatusOr<Lane::Queued> Lane::Enqueue(absl::Span<const RawCopy> copies,
                                           const FenceSet& after, bool timed) {
  Queued queued;
  FERRY_RETURN_IF_ERROR(current().WaitFor(after));
  if (timed) {
    FERRY_ASSIGN_OR_RETURN(queued.begin, current().RecordTimed());
  }
  bool copied = false;
  for (const RawCopy& copy : copies) {
    for (size_t done = 0; done < copy.size;) {
      const size_t size = std::min(copy.size - done, piece_size_);
      if (size > piece_size_ - bytes_this_turn_) {
        // See Note [Yielding the copy engine]. Before the first piece, the
        // timed event already marks the end of this stream's turn.
        Fence turn_end = queued.begin;
        if (copied || !timed) {
          FERRY_ASSIGN_OR_RETURN(turn_end, current().Record());
        }
        FERRY_RETURN_IF_ERROR(streams_[turn_ ^ 1]->WaitFor(turn_end));
        turn_ ^= 1;
        bytes_this_turn_ = 0;
      }
      FERRY_RETURN_IF_ERROR(current().Copy(
          {static_cast<std::byte*>(copy.dst) + done,
           static_cast<const std::byte*>(copy.src) + done, size}));
      if (piece_size_ != kUnlimited) bytes_this_turn_ += size;
      assert(bytes_this_turn_ <= piece_size_);
      done += size;
      copied = true;
    }
  }
  FERRY_ASSIGN_OR_RETURN(queued.end,
                         timed ? current().RecordTimed() : current().Record());
  return queued;
}

}  // namespace ferry::internal
