// The engine and the pinned pool beside raw CUDA calls. Each case runs both in
// turn, and its counters give the two rates and their ratio.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/log/check.h"
#include "benchmark/benchmark.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/memory/device/cuda/cuda_device.h"
#include "ferry/memory/device/cuda/native.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {
namespace {

template <typename Work>
double Seconds(Work work) {
  const int64_t start = MonotonicNanos();
  work();
  return static_cast<double>(MonotonicNanos() - start) * 1e-9;
}

void Report(benchmark::State& state, size_t size, double ours, double raw) {
  const double gigabytes =
      static_cast<double>(size) * static_cast<double>(state.iterations()) / 1e9;
  state.counters["ferry_GB/s"] = gigabytes / ours;
  state.counters["cuda_GB/s"] = gigabytes / raw;
  state.counters["ratio"] = raw / ours;
}

// One cudaMemcpyAsync over cudaHostAlloc's memory is the link's rate.
void Bulk(benchmark::State& state, bool upload) {
  const auto device = CreateCudaDevice(0).value();
  const auto engine = TransferEngine::Create(device).value();
  const auto stream = device->CreateStream().value();
  const Storage there = engine->allocator().Allocate(kGiB, *stream).value();
  const Storage here = engine->pinned_pool().Allocate(kGiB).value();
  void* raw_host = nullptr;
  CHECK_EQ(cudaHostAlloc(&raw_host, kGiB, 0), cudaSuccess);
  CHECK_OK(stream->Fill(there.data(), 0x5a, kGiB));
  CHECK_OK(stream->Synchronize());
  const CopyRegion region{upload ? &there : &here, 0, upload ? &here : &there,
                          0, kGiB};
  const auto by_ferry = [&] {
    CHECK_OK(engine->Bulk({region}, {}).value().Synchronize());
  };
  const auto by_cuda = [&] {
    CHECK_EQ(cudaMemcpyAsync(upload ? there.data() : raw_host,
                             upload ? raw_host : there.data(), kGiB,
                             cudaMemcpyDefault, NativeStream(*stream)),
             cudaSuccess);
    CHECK_EQ(cudaStreamSynchronize(NativeStream(*stream)), cudaSuccess);
  };
  by_ferry();
  by_cuda();
  double ours = 0;
  double raw = 0;
  for ([[maybe_unused]] auto _ : state) {
    raw += Seconds(by_cuda);
    const double seconds = Seconds(by_ferry);
    ours += seconds;
    state.SetIterationTime(seconds);
  }
  Report(state, kGiB, ours, raw);
  CHECK_EQ(cudaFreeHost(raw_host), cudaSuccess);
}
BENCHMARK_CAPTURE(Bulk, upload, true)->UseManualTime()->Iterations(8);
BENCHMARK_CAPTURE(Bulk, download, false)->UseManualTime()->Iterations(8);

void Pinning(benchmark::State& state) {
  const auto device = CreateCudaDevice(0).value();
  double ours = 0;
  double raw = 0;
  for ([[maybe_unused]] auto _ : state) {
    void* raw_host = nullptr;
    raw += Seconds(
        [&] { CHECK_EQ(cudaHostAlloc(&raw_host, kGiB, 0), cudaSuccess); });
    CHECK_EQ(cudaFreeHost(raw_host), cudaSuccess);
    const auto pool = PinnedPool::Create(device, {}).value();
    const double seconds = Seconds([&] { CHECK_OK(pool->Allocate(kGiB)); });
    ours += seconds;
    state.SetIterationTime(seconds);
  }
  Report(state, kGiB, ours, raw);
}
BENCHMARK(Pinning)->UseManualTime()->Iterations(3);

// Blocks of 2^k + 1 bytes, the worst case for a pool that rounds sizes up.
void PinnedOverPayload(benchmark::State& state) {
  const size_t size = (size_t{1} << state.range(0)) + 1;
  const auto pool = PinnedPool::Create(CreateCudaDevice(0).value(), {}).value();
  std::vector<Storage> blocks;
  for ([[maybe_unused]] auto _ : state) {
    while (blocks.size() * size < 2 * kGiB) {
      blocks.push_back(pool->Allocate(size).value());
    }
  }
  state.counters["ratio"] = static_cast<double>(pool->stats().reserved_bytes) /
                            static_cast<double>(blocks.size() * size);
  state.counters["slabs"] = static_cast<double>(pool->stats().slabs);
}
BENCHMARK(PinnedOverPayload)->DenseRange(16, 28, 4)->Iterations(1);

}  // namespace
}  // namespace ferry
