// The host's time for one call, beside plain CUDA copies of the same bytes.
// cpp_calls_benchmark.py sets these figures beside the Python originals'.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/log/absl_check.h"
#include "absl/strings/str_cat.h"
#include "benchmark/benchmark.h"
#include "ferry/loader/pinned_staging.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/runtime/readback/delayed_handler.h"
#include "ferry/tools/benchmarks/io/rig.h"

namespace ferry::benchmarks {
namespace {

using Call = absl::FunctionRef<void()>;

constexpr int kUploadBurst = 8;

// Times `burst` calls at a time on an idle device, in turns for the two sides.
void Compare(benchmark::State& state, int burst, Call ours, Call plain) {
  const auto sample = [burst](Call call, std::vector<double>& micros) {
    for (int repeat = 0; repeat < 60; ++repeat) {
      Check(cudaDeviceSynchronize());
      const int64_t start_ns = MonotonicNanos();
      for (int i = 0; i < burst; ++i) call();
      micros.push_back(MicrosSince(start_ns) / burst);
    }
  };
  while (state.KeepRunning()) {
    std::vector<double> our_micros;
    std::vector<double> plain_micros;
    for (int turn = 0; turn < 5; ++turn) {
      sample(ours, our_micros);
      sample(plain, plain_micros);
    }
    state.SetIterationTime(Median(our_micros) / 1e6);
    state.counters["plain_us"] = Median(plain_micros);
  }
  Check(cudaDeviceSynchronize());
}

// modded-nanogpt's batch.
class BatchRig {
 public:
  explicit BatchRig(size_t tokens)
      : specs_({{"inputs", DType::kInt32, tokens},
                {"targets", DType::kInt64, tokens},
                {"cum_seqlens", DType::kInt32, 128},
                {"ngram_ids", DType::kInt32, 2 * tokens}}),
        staging_(
            Must(PinnedStaging::Create(*rig_.engine, {.fields = specs_}))) {
    const size_t size = staging_->schema().slot_bytes();
    data_.assign(size, 1);
    pinned_ = Must(rig_.engine->pinned_pool().Allocate(kUploadBurst * size));
    for (size_t i = 0; i < specs_.size(); ++i) {
      fields_.push_back({specs_[i].name,
                         specs_[i].dtype,
                         &data_[staging_->schema().offset(i)],
                         {static_cast<int64_t>(specs_[i].max_elements)}});
    }
    device_ = Must(rig_.engine->allocator().Allocate(size, *rig_.stream));
  }

  void Upload() { Must(staging_->Upload(fields_, *rig_.stream)); }

  // All that filling in place costs, less the filling.
  void Submit() {
    PinnedStaging::Slot slot = Must(staging_->Acquire());
    for (const HostField& field : fields_) {
      Must(slot.Resize(field.name, field.dtype, field.shape));
    }
    Must(staging_->Submit(std::move(slot), *rig_.stream));
  }

  // A copy for each field into memory that is already there, with no event.
  void Plain(bool copy_in) {
    const BatchSchema& schema = staging_->schema();
    std::byte* slot =
        pinned_.data() + turn_++ % kUploadBurst * schema.slot_bytes();
    for (size_t i = 0; i < specs_.size(); ++i) {
      const size_t at = schema.offset(i);
      const size_t size = specs_[i].max_elements * SizeOf(specs_[i].dtype);
      if (copy_in) std::memcpy(slot + at, &data_[at], size);
      Check(cudaMemcpyAsync(device_.data() + at, slot + at, size,
                            cudaMemcpyHostToDevice, rig_.native));
    }
  }

 private:
  Rig& rig_ = Rig::Get();
  std::vector<FieldSpec> specs_;
  std::unique_ptr<PinnedStaging> staging_;
  std::vector<char> data_;
  std::vector<HostField> fields_;
  Storage pinned_;
  Storage device_;
  size_t turn_ = 0;
};

void UploadCopyIn(benchmark::State& state) {
  BatchRig batch(state.range(0));
  Compare(
      state, kUploadBurst, [&] { batch.Upload(); }, [&] { batch.Plain(true); });
}

void SubmitInPlace(benchmark::State& state) {
  BatchRig batch(state.range(0));
  Compare(
      state, kUploadBurst, [&] { batch.Submit(); },
      [&] { batch.Plain(false); });
}

// Names the tensors afresh, delivers the last step's and stages this one's.
void HandlerStep(benchmark::State& state) {
  constexpr size_t kSize = 16 * sizeof(float);
  Rig& rig = Rig::Get();
  std::vector<std::pair<std::string, Tensor>> tensors;
  tensors.reserve(state.range(0));
  for (int64_t i = 0; i < state.range(0); ++i) {
    tensors.emplace_back(absl::StrCat(i),
                         Must(rig.engine->allocator().AllocateTensor(
                             DType::kFloat32, {16}, *rig.stream)));
  }
  const Storage pinned =
      Must(rig.engine->pinned_pool().Allocate(tensors.size() * kSize));
  const auto handler = Must(DelayedDeviceHostHandler::Create(*rig.engine, {}));
  const auto compute = [&]() -> absl::StatusOr<NamedValues> {
    NamedValues values;
    values.Reserve(tensors.size());
    for (const auto& [name, tensor] : tensors) values.Add(name, tensor);
    return values;
  };
  const auto ignore = [](StepResult&) { return absl::OkStatus(); };
  Compare(
      state, 1,
      [&] { ABSL_CHECK_OK(handler->Step(*rig.stream, compute, ignore)); },
      [&] {
        for (size_t i = 0; i < tensors.size(); ++i) {
          Check(cudaMemcpyAsync(pinned.data() + i * kSize,
                                tensors[i].second.data(), kSize,
                                cudaMemcpyDeviceToHost, rig.native));
        }
      });
}

BENCHMARK(UploadCopyIn)->Arg(1024)->Arg(49152)->Apply(OneMedian);
BENCHMARK(SubmitInPlace)->Arg(1024)->Arg(49152)->Apply(OneMedian);
BENCHMARK(HandlerStep)->Arg(1)->Arg(8)->Arg(32)->Apply(OneMedian);

}  // namespace
}  // namespace ferry::benchmarks
