// PyTorch's streams and events on a SimDevice.

#ifndef FERRY_TESTS_RUNTIME_TORCH_SIM_DEVICE_H_
#define FERRY_TESTS_RUNTIME_TORCH_SIM_DEVICE_H_

#include <c10/core/Device.h>
#include <c10/core/Stream.h>
#include <c10/util/Exception.h>

#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/device/sim/sim_device.h"

namespace ferry::torch_sim {

inline c10::Device TorchDevice() { return {c10::kPrivateUse1, 0}; }

// The one device of the process, which every runtime on "sim" shares.
SimDevice& Sim();

// A PyTorch stream's id is the native handle of Ferry's.
std::shared_ptr<Stream> ToFerry(c10::Stream stream);

// The calling thread's current stream.
c10::Stream CurrentTorchStream();
inline std::shared_ptr<Stream> CurrentStream() {
  return ToFerry(CurrentTorchStream());
}

inline void Check(const absl::Status& status) {
  TORCH_CHECK_WITH(OutOfMemoryError, !absl::IsResourceExhausted(status),
                   status.message());
  TORCH_CHECK(status.ok(), status.message());
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

}  // namespace ferry::torch_sim

#endif  // FERRY_TESTS_RUNTIME_TORCH_SIM_DEVICE_H_
