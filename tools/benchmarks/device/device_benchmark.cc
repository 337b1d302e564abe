// The `cuda` back end against the CUDA calls that it wraps.

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/log/absl_check.h"
#include "benchmark/benchmark.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/device/cuda/cuda_device.h"
#include "ferry/memory/device/cuda/native.h"
#include "ferry/memory/device/device.h"

namespace ferry {
namespace {

constexpr size_t kDeviceBytes = 256 * kMiB;
constexpr size_t kPinnedBytes = 4 * kMiB;

void Check(cudaError_t error) { ABSL_CHECK_OK(CudaStatus(error, "CUDA")); }

struct Rig {
  Rig() {
    const auto opened = CreateCudaDevice(0);
    ABSL_CHECK_OK(opened.status());
    device = *opened;
    stream = device->CreateStream().value();
    native = NativeStream(*stream);
    a = static_cast<char*>(device->Allocate(kDeviceBytes, *stream).value());
    b = static_cast<char*>(device->Allocate(kDeviceBytes, *stream).value());
    Check(cudaHostAlloc(&pinned, kPinnedBytes, cudaHostAllocMapped));
    Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  }

  std::shared_ptr<Device> device;
  std::shared_ptr<Stream> stream;
  cudaStream_t native = nullptr;
  cudaEvent_t event = nullptr;
  char* a = nullptr;
  char* b = nullptr;
  void* pinned = nullptr;
};

Rig& GetRig() {
  static Rig* const kRig = new Rig();
  return *kRig;
}

// The host's time for `call`, in bursts too short to fill the launch queue.
template <typename Call>
void HostTime(benchmark::State& state, Call call) {
  constexpr int kBurst = 64;
  Rig& rig = GetRig();
  while (state.KeepRunning()) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kBurst; ++i) call(rig);
    const std::chrono::duration<double> took =
        std::chrono::steady_clock::now() - start;
    state.SetIterationTime(took.count() / kBurst);
    Check(cudaStreamSynchronize(rig.native));
  }
}

void RecordRaw(Rig& rig) { Check(cudaEventRecord(rig.event, rig.native)); }
void RecordFerry(Rig& rig) { ABSL_CHECK(rig.stream->Record().ok()); }

void AllocateRaw(Rig& rig) {
  void* data = nullptr;
  Check(cudaMallocAsync(&data, 4096, rig.native));
  Check(cudaFreeAsync(data, rig.native));
}
void AllocateFerry(Rig& rig) {
  void* data = rig.device->Allocate(4096, *rig.stream).value();
  ABSL_CHECK_OK(rig.device->Free(data, 4096, *rig.stream));
}

void CopyRaw(Rig& rig) {
  Check(cudaMemcpyAsync(rig.pinned, rig.a, 4096, cudaMemcpyDeviceToHost,
                        rig.native));
}
void CopyFerry(Rig& rig) {
  ABSL_CHECK_OK(rig.stream->Copy({rig.pinned, rig.a, 4096}));
}

void HostTimeOfKernel(benchmark::State& state) {
  std::vector<RawCopy> copies;
  copies.reserve(state.range(0));
  for (int64_t i = 0; i < state.range(0); ++i) {
    copies.push_back({GetRig().b + (64 * i), GetRig().a, 64});
  }
  HostTime(state,
           [&](Rig& rig) { ABSL_CHECK_OK(rig.stream->CopyByKernel(copies)); });
}

void FixedBursts(benchmark::Benchmark* b) {
  b->UseManualTime()->Iterations(200);
}

BENCHMARK_CAPTURE(HostTime, record_raw, RecordRaw)->Apply(FixedBursts);
BENCHMARK_CAPTURE(HostTime, record_ferry, RecordFerry)->Apply(FixedBursts);
BENCHMARK_CAPTURE(HostTime, allocate_raw, AllocateRaw)->Apply(FixedBursts);
BENCHMARK_CAPTURE(HostTime, allocate_ferry, AllocateFerry)->Apply(FixedBursts);
BENCHMARK_CAPTURE(HostTime, copy_raw, CopyRaw)->Apply(FixedBursts);
BENCHMARK_CAPTURE(HostTime, copy_ferry, CopyFerry)->Apply(FixedBursts);
BENCHMARK(HostTimeOfKernel)
    ->Arg(1)
    ->Arg(8)
    ->Arg(32)
    ->Arg(128)
    ->Apply(FixedBursts);

enum class Route : uint8_t { kUpload, kDownload, kWithin };

// One copy, from its call until the host knows that it is done.
void Latency(benchmark::State& state, Route route) {
  const Rig& rig = GetRig();
  const RawCopy copy = {.dst = route == Route::kDownload ? rig.pinned : rig.b,
                        .src = route == Route::kUpload ? rig.pinned : rig.a,
                        .size = static_cast<size_t>(state.range(0))};
  while (state.KeepRunning()) {
    ABSL_CHECK_OK(state.range(1) != 0 ? rig.stream->CopyByKernel({copy})
                                      : rig.stream->Copy(copy));
    Check(cudaStreamSynchronize(rig.native));
  }
  state.SetBytesProcessed(state.iterations() * state.range(0));
}

void OverTheLink(benchmark::Benchmark* b) {
  b->ArgsProduct({{4 * kKiB, kMiB, kPinnedBytes}, {0, 1}})
      ->ArgNames({"bytes", "kernel"})
      ->UseRealTime();
}

BENCHMARK_CAPTURE(Latency, upload, Route::kUpload)->Apply(OverTheLink);
BENCHMARK_CAPTURE(Latency, download, Route::kDownload)->Apply(OverTheLink);
BENCHMARK_CAPTURE(Latency, within, Route::kWithin)
    ->ArgsProduct({{kMiB, kDeviceBytes}, {0, 1}})
    ->ArgNames({"bytes", "kernel"})
    ->UseRealTime();

}  // namespace
}  // namespace ferry
