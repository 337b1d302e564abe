// How long a small transfer takes while 1 GiB moves in the same direction:
// through Ferry, and with plain copies for both.

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/log/absl_check.h"
#include "benchmark/benchmark.h"
#include "ferry/loader/pinned_staging.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/runtime/readback/future_tensors.h"
#include "ferry/tools/benchmarks/io/rig.h"

namespace ferry::benchmarks {
namespace {

using Call = absl::FunctionRef<void()>;

constexpr int kRepeats = 11;

// bf16 products of 8192-square matrices, back to back on a stream of their own.
class Gemm {
 public:
  Gemm() {
    Check(cudaMemsetAsync(matrices_.data(), 0x3c, matrices_.size(),
                          NativeStream(*stream_)));
    ABSL_CHECK(cublasCreate(&handle_) == CUBLAS_STATUS_SUCCESS);
    ABSL_CHECK(cublasSetStream(handle_, NativeStream(*stream_)) ==
               CUBLAS_STATUS_SUCCESS);
  }

  // Queues enough of them to outlast the bulk transfer.
  void Start() {
    const float one = 1;
    const float zero = 0;
    std::byte* a = matrices_.data();
    for (int i = 0; i < 16; ++i) {
      ABSL_CHECK(cublasGemmEx(handle_, CUBLAS_OP_T, CUBLAS_OP_N, kN, kN, kN,
                              &one, a, CUDA_R_16BF, kN, a + kSize, CUDA_R_16BF,
                              kN, &zero, a + 2 * kSize, CUDA_R_16BF, kN,
                              CUBLAS_COMPUTE_32F,
                              CUBLAS_GEMM_DEFAULT) == CUBLAS_STATUS_SUCCESS);
    }
  }

 private:
  static constexpr int kN = 8192;
  static constexpr size_t kSize = size_t{2} * kN * kN;

  std::shared_ptr<Stream> stream_ = Must(Rig::Get().device->CreateStream());
  Storage matrices_ =
      Must(Rig::Get().engine->allocator().Allocate(3 * kSize, *stream_));
  cublasHandle_t handle_ = nullptr;
};

struct Traffic {
  static Traffic& Get() {
    static Traffic* const kTraffic = new Traffic();
    return *kTraffic;
  }

  void StartOurs(bool upload) const {
    const CopyRegion region = upload ? CopyRegion{&device, 0, &pinned, 0, kGiB}
                                     : CopyRegion{&pinned, 0, &device, 0, kGiB};
    done = Must(rig.engine->Bulk({region}, FenceSet()));
  }

  void StartPlain(bool upload) const {
    Check(cudaMemcpyAsync((upload ? device : pinned).data(),
                          (upload ? pinned : device).data(), kGiB,
                          cudaMemcpyDefault, NativeStream(*stream)));
    done = Must(stream->Record());
  }

  Rig& rig = Rig::Get();
  std::shared_ptr<Stream> stream = Must(rig.device->CreateStream());
  Storage pinned = Must(rig.engine->pinned_pool().Allocate(kGiB));
  Storage device = Must(rig.engine->allocator().Allocate(kGiB, *stream));
  Storage small_pinned = Must(rig.engine->pinned_pool().Allocate(kMiB));
  Storage small_device =
      Must(rig.engine->allocator().Allocate(kMiB, *rig.stream));
  Gemm gemm;
  mutable Fence done;
};

void PlainCopy(bool upload, size_t size) {
  const Traffic& t = Traffic::Get();
  Check(cudaMemcpyAsync((upload ? t.small_device : t.small_pinned).data(),
                        (upload ? t.small_pinned : t.small_device).data(), size,
                        cudaMemcpyDefault, t.rig.native));
  Check(cudaStreamSynchronize(t.rig.native));
}

struct Samples {
  std::vector<double> small_micros;
  std::vector<double> bulk_micros;
};

// `small` makes one transfer and waits for it. It starts about a millisecond
// into the bulk one, at another point of a piece each time.
void Sample(bool under_gemm, Call start_bulk, Call small, Samples& samples) {
  Traffic& traffic = Traffic::Get();
  Check(cudaDeviceSynchronize());
  if (under_gemm) traffic.gemm.Start();
  const int64_t bulk_start_ns = MonotonicNanos();
  start_bulk();
  const double delay = 1000.0 + 127.0 * samples.small_micros.size();
  while (MicrosSince(bulk_start_ns) < delay) {
  }
  ABSL_CHECK(!Must(traffic.done.IsDone()));
  const int64_t small_start_ns = MonotonicNanos();
  small();
  samples.small_micros.push_back(MicrosSince(small_start_ns));
  ABSL_CHECK_OK(traffic.done.Synchronize());
  samples.bulk_micros.push_back(MicrosSince(bulk_start_ns));
}

void Compare(benchmark::State& state, bool upload, size_t size, Call ours) {
  const Traffic& traffic = Traffic::Get();
  const bool under_gemm = state.range(0) != 0;
  ours();
  while (state.KeepRunning()) {
    Samples ferry;
    Samples plain;
    for (int i = 0; i < kRepeats; ++i) {
      Sample(under_gemm, [&] { traffic.StartOurs(upload); }, ours, ferry);
      Sample(
          under_gemm, [&] { traffic.StartPlain(upload); },
          [&] { PlainCopy(upload, size); }, plain);
    }
    const double micros = Median(ferry.small_micros);
    state.SetIterationTime(micros / 1e6);
    state.counters["plain_us"] = Median(plain.small_micros);
    state.counters["times_sooner"] = Median(plain.small_micros) / micros;
    state.counters["bulk_share_of_link"] =
        Median(plain.bulk_micros) / Median(ferry.bulk_micros);
  }
  Check(cudaDeviceSynchronize());
}

void Readback4KiBBehindBulk(benchmark::State& state) {
  Rig& rig = Rig::Get();
  const Tensor tensor = Must(
      Tensor::View(Traffic::Get().small_device, DType::kBytes, {4 * kKiB}));
  Compare(state, /*upload=*/false, 4 * kKiB, [&] {
    Must(Must(FutureTensors::DeviceToHost(*rig.engine, tensor, *rig.stream))
             .Wait());
  });
}

void UploadBehindBulk(benchmark::State& state, int64_t size) {
  Rig& rig = Rig::Get();
  const auto staging = Must(PinnedStaging::Create(
      *rig.engine, {.slots = 2, .fields = {{"x", DType::kBytes, kMiB}}}));
  Compare(state, /*upload=*/true, size, [&] {
    PinnedStaging::Slot slot = Must(staging->Acquire());
    Must(slot.Resize("x", DType::kBytes, {size}));
    const Batch batch = Must(staging->Submit(std::move(slot), *rig.stream));
    ABSL_CHECK_OK(batch.ready().Synchronize());
  });
}

// The trainer's own cudaMemcpyAsync, as behind a call of item().
void PlainCopy4KiBBehindBulk(benchmark::State& state) {
  Compare(state, /*upload=*/false, 4 * kKiB,
          [] { PlainCopy(/*upload=*/false, 4 * kKiB); });
}

void IdleAndBusy(benchmark::Benchmark* b) {
  b->ArgName("gemm")->Arg(0)->Arg(1)->Apply(OneMedian);
}

BENCHMARK(Readback4KiBBehindBulk)->Apply(IdleAndBusy);
BENCHMARK_CAPTURE(UploadBehindBulk, 1MiB, kMiB)->Apply(IdleAndBusy);
// The largest batch that goes by a plain copy, which must not be held up
// either.
BENCHMARK_CAPTURE(UploadBehindBulk, 24KiB, 24 * kKiB)->Apply(IdleAndBusy);
BENCHMARK(PlainCopy4KiBBehindBulk)->Apply(IdleAndBusy);

}  // namespace
}  // namespace ferry::benchmarks
