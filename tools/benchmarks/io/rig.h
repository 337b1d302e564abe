#ifndef FERRY_TOOLS_BENCHMARKS_IO_RIG_H_
#define FERRY_TOOLS_BENCHMARKS_IO_RIG_H_

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/log/absl_check.h"
#include "absl/status/statusor.h"
#include "benchmark/benchmark.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/memory/device/cuda/cuda_device.h"
#include "ferry/memory/device/cuda/native.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::benchmarks {

inline void Check(cudaError_t error) {
  ABSL_CHECK_OK(CudaStatus(error, "CUDA"));
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  ABSL_CHECK_OK(result.status());
  return *std::move(result);
}

// GPU 0, for all of the program's benchmarks.
struct Rig {
  static Rig& Get() {
    static Rig* const kRig = new Rig();
    return *kRig;
  }

  std::shared_ptr<Device> device = Must(CreateCudaDevice(0));
  std::shared_ptr<TransferEngine> engine = Must(TransferEngine::Create(device));
  std::shared_ptr<Stream> stream = Must(device->CreateStream());
  cudaStream_t native = NativeStream(*stream);
};

inline double MicrosSince(int64_t start_ns) {
  return static_cast<double>(MonotonicNanos() - start_ns) / 1e3;
}

inline double Median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

// For benchmarks that take their own samples and report the median.
inline void OneMedian(benchmark::Benchmark* b) {
  b->UseManualTime()->Iterations(1)->Unit(benchmark::kMicrosecond);
}

}  // namespace ferry::benchmarks

#endif  // FERRY_TOOLS_BENCHMARKS_IO_RIG_H_
