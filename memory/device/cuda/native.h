// For code that makes CUDA calls of its own beside a `cuda` Device.

#ifndef FERRY_MEMORY_DEVICE_CUDA_NATIVE_H_
#define FERRY_MEMORY_DEVICE_CUDA_NATIVE_H_

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/device/device.h"

namespace ferry {

// `stream` belongs to a `cuda` device.
inline cudaStream_t NativeStream(const Stream& stream) {
  return static_cast<cudaStream_t>(stream.native_handle());
}

// The result of the CUDA call `what`. An error is cleared from the thread, so
// that it does not surface in the trainer's next call.
absl::Status CudaStatus(cudaError_t error, absl::string_view what);

// The same, and an error that ruins the context becomes the device's.
absl::Status CudaStatus(Device& device, cudaError_t error,
                        absl::string_view what);

// Makes a GPU the thread's current one. Going back creates no context on the
// GPU that was current before, as cudaSetDevice would.
class ScopedCudaDevice {
 public:
  explicit ScopedCudaDevice(int ordinal);
  ~ScopedCudaDevice();
  ScopedCudaDevice(const ScopedCudaDevice&) = delete;
  ScopedCudaDevice& operator=(const ScopedCudaDevice&) = delete;

  // Why the switch failed, if it did.
  cudaError_t error() const { return error_; }

 private:
  cudaError_t error_ = cudaSuccess;
  bool switched_ = false;
  void* previous_context_ = nullptr;
};

// Lets the thread query events, allocate and pin while a graph is captured in
// global mode, which those calls would otherwise break.
class ScopedRelaxedCapture {
 public:
  ScopedRelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~ScopedRelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ScopedRelaxedCapture(const ScopedRelaxedCapture&) = delete;
  ScopedRelaxedCapture& operator=(const ScopedRelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_DEVICE_CUDA_NATIVE_H_
