#ifndef FERRY_MEMORY_BUFFERS_REUSE_GUARD_H_
#define FERRY_MEMORY_BUFFERS_REUSE_GUARD_H_

#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/storage.h"

namespace ferry::internal {

// Orders the uses of a storage that is recycled in rounds: a round's work runs
// after the previous round's, on whichever streams. While one stream does all
// the work, no event is recorded. Thread-compatible.
//
// A stream that is capturing a graph is neither made to wait nor waited for:
// what orders a graph is the stream that it is launched on.
class ReuseGuard {
 public:
  explicit ReuseGuard(Storage storage);
  ~ReuseGuard();
  ReuseGuard(const ReuseGuard&) = delete;
  ReuseGuard& operator=(const ReuseGuard&) = delete;

  const Storage& storage() const { return storage_; }

  // Makes `stream` a user in this round, after the earlier rounds.
  absl::Status Join(Stream& stream);

  // Blocks the host until the earlier rounds are done.
  absl::Status WaitOnHost();

  absl::Status NextRound();

 private:
  using Streams = absl::InlinedVector<std::shared_ptr<Stream>, 2>;

  Storage storage_;
  Streams users_;
  // The earlier rounds end with these fences and with the work on this stream.
  FenceSet earlier_;
  std::shared_ptr<Stream> earlier_stream_;
  bool host_has_waited_ = false;
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_BUFFERS_REUSE_GUARD_H_
