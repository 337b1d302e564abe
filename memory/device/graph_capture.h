#ifndef FERRY_MEMORY_DEVICE_GRAPH_CAPTURE_H_
#define FERRY_MEMORY_DEVICE_GRAPH_CAPTURE_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/device/device.h"

namespace ferry::internal {

// A copy in a graph. A default-made one stands for none.
struct GraphNode {
  uint64_t capture = 0;
  uintptr_t handle = 0;
};

// A stream of the `cuda` or `sim` back end.
//
// Note [Copies in a graph]
// An event cannot order captured work against anything outside its capture, and
// a second stream would have to be joined before the trainer ends the capture,
// which Ferry does not see. So a copy is captured on the trainer's own stream,
// and then taken out of that stream's dependencies. It becomes a branch of the
// graph, which the stream can wait for, and which has ended when a replay has.
class CapturableStream : public Stream {
 public:
  // `stream` is not the `host` back end's.
  static CapturableStream& Of(Stream& stream) {
    return static_cast<CapturableStream&>(stream);
  }

  // The same for all streams of one capture, and never reused. 0 for none.
  virtual absl::StatusOr<uint64_t> CaptureId() const = 0;

  // Under capture: adds `copies`, of which there is at least one, to the graph.
  // They follow the work so far and `after`. Later work does not follow them.
  virtual absl::StatusOr<GraphNode> CopyBeside(absl::Span<const RawCopy> copies,
                                               GraphNode after) = 0;

  // Makes later work follow `node`, if that is in the capture under way.
  using Stream::WaitFor;
  absl::Status WaitFor(GraphNode node, CallSite site = CallSite::current());

  // Under capture: holds `kept` until the graph can no longer run.
  virtual absl::Status KeepForGraph(std::shared_ptr<const void> kept) = 0;

 protected:
  using Stream::Stream;

 private:
  virtual absl::Status Join(GraphNode node) = 0;
};

// CapturableStream::CaptureId, for a stream of any back end.
absl::StatusOr<uint64_t> CaptureIdOf(Stream& stream);

// As Stream::IsCapturing, but it spares the driver's call for CUDA's default
// stream. That is never captured, and refuses work by itself while it is
// barred.
inline absl::StatusOr<bool> IsCaptured(const Stream& stream) {
  if (stream.native_handle() == nullptr &&
      stream.device().kind() == DeviceKind::kCuda) {
    return false;
  }
  return stream.IsCapturing();
}

// CUDA reports the end of a graph on a thread that may not free memory. So the
// back end gives it a ticket for OnGraphGone, and what the graph kept is
// dropped by the next ReleaseWhatGraphsKept. Every pinned pool calls that
// before it allocates or trims.
void* TicketFor(std::shared_ptr<const void> kept);
void OnGraphGone(void* ticket);
void ReleaseWhatGraphsKept();

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_DEVICE_GRAPH_CAPTURE_H_
