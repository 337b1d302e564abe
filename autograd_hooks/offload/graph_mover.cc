#include "ferry/autograd_hooks/offload/graph_mover.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/codec/coded_size.h"

namespace ferry::internal {
namespace {

// Between the payload's host copy and its bytes from `offset` on.
std::vector<RawCopy> CopiesOf(const Payload& payload, size_t offset,
                              bool to_device) {
  std::vector<RawCopy> copies;
  std::byte* device = payload.bytes.data() + offset;
  for (const HostCopy::Piece& piece : payload.host_copy.pieces) {
    std::byte* host = piece.storage.data();
    copies.push_back(to_device ? RawCopy{device, host, piece.size}
                               : RawCopy{host, device, piece.size});
    device += piece.size;
  }
  return copies;
}

}  // namespace

absl::StatusOr<CapturableStream*> GraphMover::StreamOf(const Payload& payload) {
  CapturableStream& stream = CapturableStream::Of(*payload.writer);
  FERRY_ASSIGN_OR_RETURN(const uint64_t capture, stream.CaptureId());
  if (capture == payload.capture) return &stream;
  // The scheduler gives up an optional move on this code.
  return absl::ResourceExhaustedError(
      "a tensor that a CUDA graph saves can move only in that graph");
}

absl::StatusOr<GraphMover::Pieces> GraphMover::Pin(const Payload& payload,
                                                   size_t size, bool whole) {
  std::shared_ptr<Pinned> pinned = pinned_.lock();
  if (pinned == nullptr || capture_ != payload.capture) {
    pinned = std::make_shared<Pinned>();
    FERRY_RETURN_IF_ERROR(
        CapturableStream::Of(*payload.writer).KeepForGraph(pinned));
    pinned_ = pinned;
    capture_ = payload.capture;
  }
  // The micro-batches of one graph take turns in the same memory.
  const auto [first, last] = pinned->equal_range({size, whole});
  const auto spare = std::find_if(first, last, [](const auto& entry) {
    return entry.second.front().use_count() == 1;
  });
  if (spare != last) return spare->second;

  PinnedPool& pool = engine_.pinned_pool();
  FERRY_ASSIGN_OR_RETURN(
      PinnedPool::Scattered block,
      whole ? pool.AllocateForStreams(size) : pool.AllocateScattered(size));
  // A graph cannot wait for work outside it.
  FERRY_RETURN_IF_ERROR(block.after.Synchronize());
  pinned->emplace(std::pair(size, whole), block.pieces);
  return std::move(block.pieces);
}

absl::StatusOr<Storage> GraphMover::Encode(Payload& payload, size_t capacity) {
  FERRY_ASSIGN_OR_RETURN(Stream* const stream, StreamOf(payload));
  FERRY_ASSIGN_OR_RETURN(
      const Pieces spill,
      Pin(payload, SpillSize(payload.dtype, payload.span_size, capacity),
          /*whole=*/true));
  FERRY_ASSIGN_OR_RETURN(Storage primary,
                         engine_.allocator().Allocate(capacity, *stream));
  FERRY_RETURN_IF_ERROR(codec_.Encode(
      {&payload.bytes, payload.span_at, payload.span_size, payload.dtype},
      primary, spill.front(), *stream));
  payload.spill = spill.front();
  payload.moved_in_graph = true;
  return std::exchange(payload.bytes, std::move(primary));
}

absl::Status GraphMover::Decode(Payload& payload) {
  FERRY_ASSIGN_OR_RETURN(Stream* const stream, StreamOf(payload));
  FERRY_ASSIGN_OR_RETURN(
      Storage storage,
      engine_.allocator().Allocate(payload.restored_size(), *stream));
  FERRY_RETURN_IF_ERROR(
      Codec::Decode({&storage, payload.skew, payload.span_size, payload.dtype},
                    payload.bytes, payload.spill, *stream));
  if (payload.host != Form::kCoded) payload.spill.Reset();
  payload.Hold(std::move(storage), *stream);
  payload.span_at = payload.skew;
  return absl::OkStatus();
}

absl::Status GraphMover::Offload(Payload& payload) {
  FERRY_ASSIGN_OR_RETURN(CapturableStream* const stream, StreamOf(payload));
  const bool coded = payload.device == Form::kCoded;
  FERRY_ASSIGN_OR_RETURN(
      const Pieces pieces,
      Pin(payload, coded ? payload.device_size : payload.span_size,
          /*whole=*/false));
  for (const Storage& piece : pieces) {
    payload.host_copy.pieces.push_back({piece, 0, piece.size()});
  }
  const absl::StatusOr<GraphNode> node = stream->CopyBeside(
      CopiesOf(payload, coded ? 0 : payload.span_at, /*to_device=*/false),
      last_download_);
  if (!node.ok()) {
    payload.host_copy = HostCopy();
    return node.status();
  }
  payload.graph_copy = last_download_ = *node;
  return absl::OkStatus();
}

absl::Status GraphMover::Fetch(Payload& payload, bool urgent) {
  FERRY_ASSIGN_OR_RETURN(CapturableStream* const stream, StreamOf(payload));
  FERRY_ASSIGN_OR_RETURN(Storage storage, engine_.allocator().Allocate(
                                              payload.fetched_size(), *stream));
  payload.Hold(std::move(storage), *stream);
  payload.span_at = payload.skew;
  const absl::StatusOr<GraphNode> node = stream->CopyBeside(
      CopiesOf(payload, payload.host == Form::kCoded ? 0 : payload.skew,
               /*to_device=*/true),
      urgent ? GraphNode() : last_upload_);
  if (!node.ok()) {
    payload.bytes.Reset();
    return node.status();
  }
  payload.graph_copy = *node;
  if (!urgent) last_upload_ = *node;
  return absl::OkStatus();
}

absl::Status GraphMover::AwaitCopy(Payload& payload) {
  if (payload.graph_copy.capture == 0) return absl::OkStatus();
  FERRY_RETURN_IF_ERROR(
      CapturableStream::Of(*payload.writer).WaitFor(payload.graph_copy));
  payload.graph_copy = GraphNode();
  return absl::OkStatus();
}

}  // namespace ferry::internal
