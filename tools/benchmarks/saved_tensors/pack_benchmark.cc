// Host time to pack and unpack one tensor that stays on the device or is
// offloaded, by the number of live tensors. It uses the GPU if there is one.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "benchmark/benchmark.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/memory/device/open.h"

namespace ferry {
namespace {

// Calls between two waits for the device. With more, a full launch queue makes
// the host run at the device's pace.
constexpr size_t kBurst = 32;

// `kept_percent` of the tensors fit the budget; the others go out and back.
void PackAndUnpack(benchmark::State& state, size_t kept_percent,
                   size_t size = 4 * kKiB) {
  const auto count = static_cast<size_t>(state.range(0));
  const auto device = OpenDevice("auto").value();
  const auto engine = TransferEngine::Create(device).value();
  const auto stream = device->CreateStream().value();
  SavedTensors::Options options;
  if (kept_percent != kUnlimited) {
    options.device_budget = count * size * kept_percent / 100;
  }
  const auto policy = SavedTensors::Create(*engine, options).value();
  const Storage memory =
      engine->allocator().Allocate(count * size, *stream).value();
  CHECK_OK(stream->Fill(memory.data(), 1, memory.size()));

  std::vector<Tensor> made(count);
  std::vector<SavedTensor> saved(count);
  const auto timed = [&](const auto& call) {
    int64_t nanos = 0;
    for (size_t first = 0; first < count; first += kBurst) {
      const int64_t start = MonotonicNanos();
      for (size_t i = first; i < first + kBurst; ++i) call(i);
      nanos += MonotonicNanos() - start;
      CHECK_OK(stream->Synchronize());
    }
    return static_cast<double>(nanos) * 1e-9;
  };
  const auto step = [&] {
    // Making a tensor is the trainer's work, and is not timed.
    for (size_t i = 0; i < count; ++i) {
      made[i] = Tensor::Bytes(
          Storage::WrapDevice(memory.data() + i * size, size, *stream));
    }
    const double forward = timed([&](size_t i) {
      const Tensor tensor = std::move(made[i]);
      saved[i] = policy->Pack(tensor, *stream).value();
    });
    CHECK_OK(policy->Settle(*stream));
    return forward + timed([&](size_t i) {
             CHECK_OK(SavedTensors::Unpack(saved[count - 1 - i], *stream));
             saved[count - 1 - i].Reset();
           });
  };
  for (int warm_up = 0; warm_up < 2; ++warm_up) step();
  const uint64_t restored = policy->stats().restored_bytes;
  double seconds = 0;
  for ([[maybe_unused]] auto _ : state) {
    const double one = step();
    seconds += one;
    state.SetIterationTime(one);
  }
  const auto tensors = static_cast<double>(count * state.iterations());
  state.counters["us_per_tensor"] = seconds * 1e6 / tensors;
  state.counters["round_trips"] =
      static_cast<double>(policy->stats().restored_bytes - restored) / size /
      tensors;
  state.SetLabel(device->name());
}
BENCHMARK_CAPTURE(PackAndUnpack, stays_without_budget, kUnlimited)
    ->Arg(256)
    ->UseManualTime()
    ->Iterations(200);
BENCHMARK_CAPTURE(PackAndUnpack, stays_within_budget, 100)
    ->Arg(256)
    ->UseManualTime()
    ->Iterations(200);
BENCHMARK_CAPTURE(PackAndUnpack, offloaded, 0)
    ->Arg(128)
    ->UseManualTime()
    ->Iterations(100);
BENCHMARK_CAPTURE(PackAndUnpack, half, 50)
    ->Arg(1024)
    ->UseManualTime()
    ->Iterations(10);
BENCHMARK_CAPTURE(PackAndUnpack, half, 50)
    ->Arg(100'000)
    ->UseManualTime()
    ->Iterations(1);
BENCHMARK_CAPTURE(PackAndUnpack, half_of_256KiB, 50, 256 * kKiB)
    ->Arg(128)
    ->UseManualTime()
    ->Iterations(20);
BENCHMARK_CAPTURE(PackAndUnpack, half_of_2MiB, 50, 2 * kMiB)
    ->Arg(64)
    ->UseManualTime()
    ->Iterations(20);

}  // namespace
}  // namespace ferry
