#ifndef FERRY_MEMORY_BUFFERS_REUSE_GUARD_H_
#define FERRY_MEMORY_BUFFERS_REUSE_GUARD_H_

#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/storage.h"

namespace ferry::internal {

// Orders the uses of a storage that is recycled in rounds: a round's work runs
// after the previous round's, on whichever streams. While one stream does all
// the work, no event is recorded. Thread-compatible.
//
// A stream that is capturing a graph is not made to wait: what orders a graph
// is the stream that it is launched on. Its work from before the capture is
// waited for by the next user that is not capturing, whose Join fails until the
// capture has ended.
class ReuseGuard {
 public:
  explicit ReuseGuard(Storage storage);
  ~ReuseGuard();
  ReuseGuard(const ReuseGuard&) = delete;
  ReuseGuard& operator=(const ReuseGuard&) = delete;

  const Storage& storage() const { return storage_; }

  // Makes `stream` a user in this round, after the earlier rounds.
  absl::Status Join(Stream& stream);

  // For pinned storage: what the host waits for before it touches the bytes.
  const FenceSet& earlier() const { return earlier_; }

  absl::Status NextRound();

 private:
  using Streams = absl::InlinedVector<std::shared_ptr<Stream>, 2>;

  // A stream that is capturing gives no fence. Then this leaves the storage's
  // recorded uses to the next Join.
  absl::StatusOr<FenceSet> RecordedUsesUnlessCaptured();

  Storage storage_;
  Streams users_;
  // The earlier rounds end with these fences and with these streams' work.
  FenceSet earlier_;
  Streams earlier_streams_;
  bool recorded_uses_are_due_ = false;
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_BUFFERS_REUSE_GUARD_H_
