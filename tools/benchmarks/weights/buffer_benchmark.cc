// The host time of putting 4 KiB in a memory buffer, beside that of the copy
// alone. compare_originals.py sets it against the Python original's.

#include <chrono>
#include <cstdint>
#include <memory>

#include "absl/log/absl_check.h"
#include "absl/status/status.h"
#include "benchmark/benchmark.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/buffers/memory_buffer.h"
#include "ferry/memory/device/open.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {
namespace {

constexpr int64_t kNumel = 1024;
// Few enough calls that the device's queue never fills.
constexpr int kBurst = 64;

enum class Call : uint8_t { kAdd, kAllocate, kBareCopy };

absl::Status Measure(benchmark::State& state, Call call) {
  FERRY_ASSIGN_OR_RETURN(auto device, OpenDevice("auto"));
  FERRY_ASSIGN_OR_RETURN(auto engine, TransferEngine::Create(device));
  FERRY_ASSIGN_OR_RETURN(auto stream, device->CreateStream());
  FERRY_ASSIGN_OR_RETURN(
      auto buffer,
      MemoryBuffer::Create(*engine, {.numel = kBurst * kNumel}, *stream));
  FERRY_ASSIGN_OR_RETURN(
      const Tensor source,
      engine->allocator().AllocateTensor(DType::kFloat32, {kNumel}, *stream));
  const auto once = [&] {
    if (call == Call::kAdd) return buffer->Add(source, *stream).status();
    if (call == Call::kAllocate) {
      return buffer->Allocate({kNumel}, *stream).status();
    }
    return stream->Copy(
        {buffer->data().data(), source.data(), source.nbytes()});
  };
  state.SetLabel(device->name());
  while (state.KeepRunningBatch(kBurst)) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kBurst; ++i) FERRY_RETURN_IF_ERROR(once());
    FERRY_RETURN_IF_ERROR(buffer->Reset());
    state.SetIterationTime(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start)
            .count());
    FERRY_RETURN_IF_ERROR(stream->Synchronize());
  }
  return absl::OkStatus();
}

void Buffer(benchmark::State& state, Call call) {
  ABSL_CHECK_OK(Measure(state, call));
}

BENCHMARK_CAPTURE(Buffer, Add, Call::kAdd)->UseManualTime();
BENCHMARK_CAPTURE(Buffer, Allocate, Call::kAllocate)->UseManualTime();
BENCHMARK_CAPTURE(Buffer, BareCopy, Call::kBareCopy)->UseManualTime();

}  // namespace
}  // namespace ferry
