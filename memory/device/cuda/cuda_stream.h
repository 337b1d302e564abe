#ifndef FERRY_MEMORY_DEVICE_CUDA_CUDA_STREAM_H_
#define FERRY_MEMORY_DEVICE_CUDA_CUDA_STREAM_H_

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/device/backend.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/graph_capture.h"

namespace ferry::internal {

// The idle events of one device: first the untimed ones, then the timed ones.
using CudaEventPools = std::array<EventPool, 2>;

// Destroys the idle events. The device is current.
void DestroyEvents(CudaEventPools& pools);

class CudaStream final : public CapturableStream {
 public:
  // What an owned handle was created for.
  struct Origin {
    int priority = 0;
    bool lasts = false;  // See MakeLasting.
  };

  // A handle that a lasting stream has left behind, or null.
  static cudaStream_t TakeLasting(int ordinal, int priority);

  // Null is the legacy default stream. A borrowed handle has no `origin`.
  CudaStream(std::shared_ptr<Device> device, CudaEventPools& events,
             cudaStream_t handle, std::optional<Origin> origin,
             bool may_be_captured);
  ~CudaStream() override;

  void MakeLasting() { lasts_ = true; }

  // The handle for CUDA calls: the same however default streams are compiled.
  cudaStream_t get() const {
    return handle_ == nullptr ? cudaStreamLegacy : handle_;
  }

  // The capture under way, if any; the device is current. The legacy stream is
  // in capture 0 while it is barred by the capture of a blocking stream.
  absl::StatusOr<std::optional<uint64_t>> Capture() const;

  void* native_handle() const override { return handle_; }
  absl::StatusOr<Fence> Record() override { return MakeFence(false); }
  absl::StatusOr<Fence> RecordTimed() override { return MakeFence(true); }
  absl::Status Copy(const RawCopy& copy) override;
  absl::Status CopyByKernel(absl::Span<const RawCopy> copies) override;
  absl::Status CopyStrided(const StridedCopy& copy) override;
  absl::Status Fill(void* dst, uint8_t value, size_t size) override;
  absl::Status LaunchHostKernel(absl::string_view name,
                                absl::Span<const Access> accesses,
                                std::function<void()> body) override;
  absl::StatusOr<bool> IsCapturing() const override;
  absl::StatusOr<uint64_t> CaptureId() const override;
  absl::StatusOr<GraphNode> CopyBeside(absl::Span<const RawCopy> copies,
                                       GraphNode after) override;
  absl::Status KeepForGraph(std::shared_ptr<const void> kept) override;

 private:
  // An event of another stream that this one has been told to wait for.
  struct Awaited {
    uint64_t stream_id = 0;
    uint64_t sequence = 0;
  };

  // The graph that is being captured, and the nodes that the next one follows.
  struct Frontier {
    cudaGraph_t graph = nullptr;
    std::vector<cudaGraphNode_t> nodes;
  };

  absl::StatusOr<Frontier> GetFrontier() const;
  absl::Status SetFrontier(Frontier frontier) const;
  absl::Status Join(GraphNode node) override;

  absl::Status WaitForEvent(Event& event) override;
  absl::StatusOr<Fence> MakeFence(bool timed);

  // Calls cudaStreamWaitEvent unless an earlier wait already covers `event`.
  cudaError_t WaitOnce(const Event& event);

  // Makes a call that may be captured.
  template <typename Call>
  absl::Status Queue(absl::string_view what, Call call);

  CudaEventPools& events_;
  cudaStream_t handle_;
  const int ordinal_;
  const std::optional<Origin> origin_;
  std::atomic<bool> lasts_ = false;
  const bool may_be_captured_;
  // Held across cudaEventRecord, so that `sequence_` follows stream order.
  absl::Mutex mutex_;
  uint64_t sequence_ ABSL_GUARDED_BY(mutex_) = 0;
  // A cache of the latest wait for each stream, indexed by the stream's id.
  std::array<Awaited, 16> awaited_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_DEVICE_CUDA_CUDA_STREAM_H_
