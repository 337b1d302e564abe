#ifndef FERRY_AUTOGRAD_HOOKS_OFFLOAD_GRAPH_MOVER_H_
#define FERRY_AUTOGRAD_HOOKS_OFFLOAD_GRAPH_MOVER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/offload/payload.h"
#include "ferry/memory/codec/codec.h"
#include "ferry/memory/device/graph_capture.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// Makes DeviceMover's moves as nodes of a CUDA graph, for payloads that have a
// `capture`. They all go on the payload's `writer`. Thread-compatible.
//
// It records no fence. The writer waits for a payload's copy before either side
// of that is freed or reused, and the graph owns the pinned memory.
class GraphMover {
 public:
  GraphMover(TransferEngine& engine, Codec& codec)
      : engine_(engine), codec_(codec) {}

  // Returns the uncompressed bytes that it has replaced.
  absl::StatusOr<Storage> Encode(Payload& payload, size_t capacity);
  absl::Status Decode(Payload& payload);
  absl::Status Offload(Payload& payload);
  absl::Status Fetch(Payload& payload, bool urgent);

  // Makes the writer wait for the payload's copy, if the capture goes on.
  static absl::Status AwaitCopy(Payload& payload);

 private:
  using Pieces = absl::InlinedVector<Storage, 1>;
  // A graph's pinned memory, by its size and by whether it has to be one piece.
  using Pinned = std::multimap<std::pair<size_t, bool>, Pieces>;

  // The writer, if the payload's capture is still under way.
  static absl::StatusOr<CapturableStream*> StreamOf(const Payload& payload);

  absl::StatusOr<Pieces> Pin(const Payload& payload, size_t size, bool whole);

  TransferEngine& engine_;
  Codec& codec_;
  uint64_t capture_ = 0;
  std::weak_ptr<Pinned> pinned_;
  // Copies in one direction run in order, as the planner expects.
  GraphNode last_download_;
  GraphNode last_upload_;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_OFFLOAD_GRAPH_MOVER_H_
