// CudaStream's part in building a graph. See Note [Copies in a graph].

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/cuda/cuda_stream.h"
#include "ferry/memory/device/cuda/native.h"
#include "ferry/memory/device/graph_capture.h"

// CUDA 13 gave the plain names to the versions that know about edges.
#if CUDART_VERSION < 13000
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies \
  cudaStreamUpdateCaptureDependencies_v2
#endif

namespace ferry::internal {

absl::StatusOr<uint64_t> CudaStream::CaptureId() const {
  FERRY_RETURN_IF_ERROR(device().health());
  const ScopedCudaDevice current(ordinal_);
  FERRY_ASSIGN_OR_RETURN(const std::optional<uint64_t> capture, Capture());
  return capture ? *capture + 1 : 0;
}

absl::StatusOr<CudaStream::Frontier> CudaStream::GetFrontier() const {
  const ScopedCudaDevice current(ordinal_);
  Frontier frontier;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaGraphNode_t* nodes = nullptr;
  // These are not needed again: a plain edge is the strictest.
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  FERRY_RETURN_IF_ERROR(CudaStatus(
      device(),
      cudaStreamGetCaptureInfo(get(), &status, nullptr, &frontier.graph, &nodes,
                               &edges, &count),
      "cudaStreamGetCaptureInfo"));
  if (status != cudaStreamCaptureStatusActive) {
    return absl::FailedPreconditionError(
        "the capture of the CUDA graph has ended, or an earlier call broke it");
  }
  frontier.nodes.assign(nodes, nodes + count);
  return frontier;
}

absl::Status CudaStream::SetFrontier(Frontier frontier) const {
  const ScopedCudaDevice current(ordinal_);
  return CudaStatus(
      device(),
      cudaStreamUpdateCaptureDependencies(get(), frontier.nodes.data(), nullptr,
                                          frontier.nodes.size(),
                                          cudaStreamSetCaptureDependencies),
      "cudaStreamUpdateCaptureDependencies");
}

absl::Status CudaStream::Join(GraphNode node) {
  FERRY_ASSIGN_OR_RETURN(Frontier frontier, GetFrontier());
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it came from CopyBeside.
  auto* const joined = reinterpret_cast<cudaGraphNode_t>(node.handle);
  if (std::ranges::count(frontier.nodes, joined) > 0) return absl::OkStatus();
  frontier.nodes.push_back(joined);
  return SetFrontier(std::move(frontier));
}

absl::StatusOr<GraphNode> CudaStream::CopyBeside(
    absl::Span<const RawCopy> copies, GraphNode after) {
  FERRY_ASSIGN_OR_RETURN(const uint64_t capture, CaptureId());
  FERRY_ASSIGN_OR_RETURN(Frontier before, GetFrontier());
  // If a call fails, the stream is left following what was captured.
  if (after.capture == capture) FERRY_RETURN_IF_ERROR(Join(after));
  for (const RawCopy& copy : copies) FERRY_RETURN_IF_ERROR(Copy(copy));
  FERRY_ASSIGN_OR_RETURN(const Frontier branch, GetFrontier());
  if (branch.nodes.size() != 1) {
    return absl::InternalError("CUDA did not capture a copy as one node");
  }
  FERRY_RETURN_IF_ERROR(SetFrontier(std::move(before)));
  return GraphNode{capture, reinterpret_cast<uintptr_t>(branch.nodes.front())};
}

absl::Status CudaStream::KeepForGraph(std::shared_ptr<const void> kept) {
  FERRY_ASSIGN_OR_RETURN(const Frontier frontier, GetFrontier());
  const ScopedCudaDevice current(ordinal_);
  const ScopedRelaxedCapture relaxed;
  void* ticket = TicketFor(std::move(kept));
  cudaUserObject_t object = nullptr;
  cudaError_t error = cudaUserObjectCreate(&object, ticket, OnGraphGone, 1,
                                           cudaUserObjectNoDestructorSync);
  if (error != cudaSuccess) {
    OnGraphGone(ticket);
    return CudaStatus(device(), error, "cudaUserObjectCreate");
  }
  error = cudaGraphRetainUserObject(frontier.graph, object, 1,
                                    cudaGraphUserObjectMove);
  if (error != cudaSuccess) cudaUserObjectRelease(object, 1);
  return CudaStatus(device(), error, "cudaGraphRetainUserObject");
}

}  // namespace ferry::internal
