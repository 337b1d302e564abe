// A host with several `sim` GPUs behind the CUDA runtime's interface. A test
// that links it runs Ferry's real `cuda` back end on them. See docs/sim.md.

#ifndef FERRY_TESTS_SUPPORT_SIM_CUDA_SIM_HOST_H_
#define FERRY_TESTS_SUPPORT_SIM_CUDA_SIM_HOST_H_

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "ferry/memory/device/sim/sim_device.h"

// What a cudaStream_t points to.
struct CUstream_st {  // NOLINT(readability-identifier-naming)
  int gpu;
  std::shared_ptr<ferry::Stream> stream;
};

namespace ferry::testing {

struct SimHostOptions {
  // Of CUDA. With an older major version than the toolkit's, CUDA cannot start.
  int driver_version = CUDART_VERSION;
  // False for drivers older than 570.
  bool has_stream_get_device = true;
  // False on WSL2.
  bool maps_registered_memory_in_place = true;
  int compute_capability = 90;
  // What loading a kernel gives.
  cudaError_t load_error = cudaSuccess;
};

// There is one at a time. When it ends, it fails the test if any GPU saw a
// race, or has memory that was not freed. Thread-safe.
class SimHost {
 public:
  static constexpr int kGpus = 3;

  explicit SimHost(const SimHostOptions& options = {});
  ~SimHost();
  SimHost(const SimHost&) = delete;
  SimHost& operator=(const SimHost&) = delete;

  static SimHost& Get();

  const SimHostOptions& options() const { return options_; }
  SimDevice& gpu(int ordinal) const { return *gpus_.at(ordinal); }

  // The GPUs on which a call has created a context, which takes memory there.
  std::vector<int> GpusWithContext() const;

  // The GPU whose context is bound to the calling thread. Every library in a
  // process sees this one, whereas each links a runtime of its own.
  static std::optional<int> BoundGpu();

  // The rest is for the CUDA calls.

  static void Bind(std::optional<int> gpu);
  // With no context bound, the runtime remembers the thread's last choice.
  static int CurrentGpu();
  void SetCurrentGpu(int gpu);
  // CurrentGpu(), for a call that binds its context, and creates it if need be.
  int UseCurrentGpu();

  // The default stream is that of the current GPU.
  CUstream_st& Resolve(cudaStream_t stream);

  // Keeps an error for cudaGetLastError, and returns it.
  static cudaError_t Return(cudaError_t error);
  // The same, and any error but a lack of memory fails the test.
  static cudaError_t Return(const absl::Status& status);
  static cudaError_t& LastError();

 private:
  const SimHostOptions options_;
  std::array<std::shared_ptr<SimDevice>, kGpus> gpus_;
  std::array<CUstream_st, kGpus> default_streams_;
  std::array<std::atomic<bool>, kGpus> has_context_ = {};
};

}  // namespace ferry::testing

#endif  // FERRY_TESTS_SUPPORT_SIM_CUDA_SIM_HOST_H_
