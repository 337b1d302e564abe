#ifndef FERRY_MEMORY_DEVICE_CUDA_CUDA_STREAM_H_
#define FERRY_MEMORY_DEVICE_CUDA_CUDA_STREAM_H_

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/device/device.h"

namespace ferry::internal {

// The events of one device that no fence holds. Thread-safe.
class EventPool {
 public:
  // The device is current.
  cudaError_t Take(bool timed, cudaEvent_t& event);
  void Return(bool timed, cudaEvent_t event);
  void DestroyAll();

 private:
  std::mutex mutex_;
  std::array<std::vector<cudaEvent_t>, 2> idle_;  // Untimed and timed.
};

class CudaStream final : public Stream {
 public:
  // Null is the legacy default stream.
  CudaStream(std::shared_ptr<Device> device, EventPool& events,
             cudaStream_t handle, bool owned);
  ~CudaStream() override;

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

 private:
  absl::Status WaitForEvent(Event& event) override;
  absl::StatusOr<Fence> MakeFence(bool timed);

  // Makes a call that may be captured.
  template <typename Call>
  absl::Status Queue(absl::string_view what, Call call);

  EventPool& events_;
  cudaStream_t handle_;
  int ordinal_;
  bool owned_;
  std::mutex record_mutex_;  // Keeps `sequence_` in the order of the stream.
  uint64_t sequence_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_DEVICE_CUDA_CUDA_STREAM_H_
