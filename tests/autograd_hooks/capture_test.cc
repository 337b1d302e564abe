// Steps that are captured in a CUDA graph with their copies, compression and
// recompute. See Note [A frozen plan].

#include "ferry/tests/support/capture.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/raw_saves.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/autograd_hooks/tape.h"
#include "ferry/tests/autograd_hooks/lent_value.h"
#include "ferry/tests/autograd_hooks/toy_trainer.h"
#include "ferry/tests/memory/codec/samples.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/status_matchers.h"
#include "ferry/tests/support/tensors.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using ::testing::HasSubstr;

constexpr size_t kSize = 64 * kKiB;
constexpr size_t kLayers = 8;
constexpr DType kType = DType::kBFloat16;

// Layer i saves slice i of a fixed input, and backward copies what it gets back
// to the same slice of the output.
class Job {
 public:
  Job(Stream& stream, const SavedTensors::Options& options)
      : stream(&stream),
        io_(MakeEngine(stream.device())),
        engine(MakeEngine(stream.device())),
        policy(ValueOrDie(SavedTensors::Create(*engine, options))),
        input_(ValueOrDie(io_->allocator().Allocate(kLayers * kSize, stream))),
        output_(ValueOrDie(io_->allocator().Allocate(kLayers * kSize, stream))),
        buffers_(
            ValueOrDie(io_->allocator().Allocate(kLayers * kSize, stream))) {
    Load(Pattern::kGaussian);
  }

  void Load(Pattern pattern) {
    expected_ = MakeData(kType, pattern, input_.size(), ++loads_);
    FERRY_EXPECT_OK(io_->CopyFromHost(Tensor::Bytes(input_), expected_.data(),
                                      expected_.size(), *stream));
  }

  void ExpectOutput() {
    EXPECT_TRUE(Download<std::byte>(*io_, *stream, Tensor::Bytes(output_)) ==
                expected_);
  }

  Tensor CopyOf(const std::byte* data) const {
    Tensor copy = ValueOrDie(
        engine->allocator().AllocateTensor(kType, {kSize / 2}, *stream));
    FERRY_EXPECT_OK(stream->Copy({copy.data(), data, kSize}));
    return copy;
  }

  SavedTensor Pack(const Tensor& tensor) const {
    Savable savable(tensor);
    savable.may_change = may_change;
    return ValueOrDie(policy->Pack(savable, *stream));
  }

  void Forward() {
    for (size_t i = 0; i < layers; ++i) {
      if (polls) {
        FERRY_EXPECT_OK(internal::Tape(*policy, LendValue).Poll(*stream));
      }
      const std::byte* slice = input_.data() + i * kSize;
      Tensor x = keeps_buffers ? Buffer(i, slice) : CopyOf(slice);
      Recipe recipe;
      if (recomputes && i % 2 == 0) {
        Savable input(x);
        input.may_change = may_change;
        recipe = ValueOrDie(policy->Declare({input}, Copier(), *stream));
        x = CopyOf(x.data());
        FERRY_EXPECT_OK(recipe.Produces(0, x));
      }
      tape.push_back(Pack(x));
      Compute();
    }
    FERRY_EXPECT_OK(policy->Settle(*stream));
  }

  void Backward() {
    for (; !tape.empty(); tape.pop_back()) {
      const size_t offset = (tape.size() - 1) * kSize;
      const Tensor x = ValueOrDie(SavedTensors::Unpack(tape.back(), *stream));
      FERRY_EXPECT_OK(stream->Copy({output_.data() + offset, x.data(), kSize}));
      if (keeps_buffers) {
        FERRY_EXPECT_OK(stream->Fill(buffers_.data() + offset, 0, kSize));
      }
      Compute();
      Compute();
    }
  }

  void Steps(int count = 1) {
    for (int i = 0; i < count; ++i) {
      Forward();
      Backward();
    }
  }

  Replay Capture(int micro_batches = 1) {
    return ValueOrDie(CaptureGraph(*stream, [&] { Steps(micro_batches); }));
  }

  RecomputeFunction Copier() const {
    return [this](absl::Span<const Tensor> inputs,
                  Stream&) -> absl::StatusOr<std::vector<Tensor>> {
      return std::vector{CopyOf(inputs[0].data())};
    };
  }

  // Backward, but keeps the tape.
  void ReadTape() const {
    for (size_t i = tape.size(); i-- > 0;) {
      const Tensor x = ValueOrDie(SavedTensors::Unpack(tape[i], *stream));
      FERRY_EXPECT_OK(
          stream->Copy({output_.data() + i * kSize, x.data(), kSize}));
    }
  }

  const std::byte* input() const { return input_.data(); }
  uint64_t pinned() const { return engine->pinned_pool().stats().live_bytes; }

  Stream* stream;

 private:
  std::shared_ptr<TransferEngine> io_;

 public:
  std::shared_ptr<TransferEngine> engine;
  std::unique_ptr<SavedTensors> policy;
  std::vector<SavedTensor> tape;
  size_t layers = kLayers;
  bool recomputes = false;
  bool may_change = false;
  bool keeps_buffers = false;
  bool polls = false;
  int64_t layer_nanos = 0;  // On `sim`.

 private:
  Tensor Buffer(size_t layer, const std::byte* contents) const {
    std::byte* data = buffers_.data() + layer * kSize;
    FERRY_EXPECT_OK(stream->Copy({data, contents, kSize}));
    return ValueOrDie(Tensor::View(Storage::WrapDevice(data, kSize, *stream),
                                   kType, {kSize / 2}));
  }

  void Compute() const {
    if (layer_nanos == 0) return;
    static_cast<SimDevice&>(stream->device())
        .SpendStreamTime(*stream, layer_nanos);
  }

  Storage input_;
  Storage output_;
  Storage buffers_;
  Bytes expected_;
  uint64_t loads_ = 0;
};

class CaptureTest : public DeviceTest {
 protected:
  void SetUp() override {
    if (device().kind() == DeviceKind::kHost) GTEST_SKIP() << "no capture";
  }
};

TEST_P(CaptureTest, ReplaysAreExactAndWithinTheBudgetWhateverTheData) {
  for (uint32_t seed = 0; seed < 48; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const size_t budget = random() % 6 * kSize;
    const auto compression =
        random() % 2 == 0 ? Compression::kLossless : Compression::kOff;
    Job job(stream(), Budget(budget, compression));
    job.recomputes = random() % 2 == 0;
    job.may_change = random() % 2 == 0;
    job.keeps_buffers = random() % 4 == 0;
    job.polls = seed % 2 == 0;
    job.Steps(1 + static_cast<int>(random() % 4));
    job.policy->ResetPeaks();
    const Replay replay = job.Capture(1 + static_cast<int>(random() % 2));
    EXPECT_LE(job.policy->stats().peak_device_bytes, budget);
    EXPECT_EQ(job.policy->stats().passed_through, 0);
    EXPECT_EQ(job.policy->TakeWarning(), "");
    for (const Pattern pattern :
         {Pattern::kGaussian, Pattern::kNoise, Pattern::kZeros}) {
      job.Load(pattern);
      FERRY_ASSERT_OK(replay());
      if (random() % 2 == 0) {
        FERRY_ASSERT_OK(replay());
      }
      job.ExpectOutput();
      if (random() % 2 == 0) continue;
      job.Load(Pattern::kGated);
      job.Steps();
      job.ExpectOutput();
    }
  }
}

TEST_P(CaptureTest, AGraphOwnsItsPinnedMemoryAndMicroBatchesShareIt) {
  Job job(stream(), Budget(0));
  job.Steps(3);
  Replay replay = job.Capture(/*micro_batches=*/3);
  EXPECT_EQ(job.pinned(), kLayers * kSize);
  const std::weak_ptr<PinnedPool> pool =
      job.engine->pinned_pool().shared_from_this();
  job.policy = nullptr;
  job.engine = nullptr;
  job.Load(Pattern::kNoise);
  FERRY_ASSERT_OK(replay());
  EXPECT_FALSE(pool.expired());
  replay = nullptr;
  job.ExpectOutput();
  // CUDA tells of a graph's end from another thread.
  const auto other = MakeEngine(device());
  for (int i = 0; i < 1'000'000 && !pool.expired(); ++i) {
    FERRY_ASSERT_OK(device().SynchronizeAll());
    FERRY_ASSERT_OK(other->pinned_pool().Trim());
  }
  EXPECT_TRUE(pool.expired());
}

TEST_P(CaptureTest, AGraphTakesNoPinnedMemoryThatACopyStillUses) {
  Job job(stream(), Budget(0));
  job.Steps(3);
  FERRY_ASSERT_OK(job.policy->Profile().status());
  const std::shared_ptr<Stream> other = NewStream();
  const size_t size = job.engine->pinned_pool().stats().reserved_bytes;
  const Storage on_device =
      ValueOrDie(job.engine->allocator().Allocate(size, *other));
  FERRY_ASSERT_OK(device().SynchronizeAll());
  Delay(*other);
  for (const Storage& piece :
       ValueOrDie(job.engine->pinned_pool().AllocateScattered(size)).pieces) {
    FERRY_ASSERT_OK(job.engine->Bulk({{&piece, 0, &on_device, 0, piece.size()}},
                                     ValueOrDie(other->Record())));
  }
  const Replay replay = job.Capture();
  job.Load(Pattern::kNoise);
  FERRY_ASSERT_OK(replay());
  job.ExpectOutput();
}

TEST_P(CaptureTest, ThePlanKnowsWhatStepsInFlightMeasure) {
  if (sim() == nullptr)
    GTEST_SKIP() << "a GPU's times may not favour compression";
  Job job(stream(), Budget(2 * kSize, Compression::kLossless));
  job.Load(Pattern::kZeros);
  Delay(stream());
  job.Steps();
  const SavedTensors::Stats before = job.policy->stats();
  const Replay replay = job.Capture();
  const SavedTensors::Stats after = job.policy->stats();
  EXPECT_GT(after.codec_input_bytes, before.codec_input_bytes);
  EXPECT_LT(after.codec_output_bytes - before.codec_output_bytes, kSize);
}

TEST_P(CaptureTest, WhatAGraphMovesIsRefusedOutsideIt) {
  Job job(stream(), Budget(2 * kSize));
  job.keeps_buffers = true;
  job.Steps(3);
  const Replay replay =
      ValueOrDie(CaptureGraph(stream(), [&] { job.Forward(); }));
  FERRY_ASSERT_OK(replay());
  FERRY_EXPECT_OK(SavedTensors::Unpack(job.tape.back(), stream()));
  FERRY_EXPECT_ERROR(SavedTensors::Unpack(job.tape.front(), stream()),
                     kFailedPrecondition, "forward and backward in one graph");
  FERRY_EXPECT_OK(CaptureGraph(stream(), [&] {
    FERRY_EXPECT_ERROR(SavedTensors::Unpack(job.tape.front(), stream()),
                       kFailedPrecondition,
                       "forward and backward in one graph");
  }));
  // Steps outside the graph leave its saves where they are.
  const std::vector<SavedTensor> captured = std::exchange(job.tape, {});
  job.keeps_buffers = false;
  job.Steps(2);
  job.ExpectOutput();
  FERRY_EXPECT_OK(SavedTensors::Unpack(captured.back(), stream()));
}

TEST_P(CaptureTest, WhatIsRecomputedOutsideAGraphFollowsItsReplays) {
  for (const int warm_up : {0, 3}) {
    SCOPED_TRACE(warm_up);
    Job job(stream(), Budget(kUnlimited));
    // CUDA does not launch a graph again while its allocations are alive.
    job.recomputes = job.keeps_buffers = true;
    job.Steps(warm_up);
    const Replay forward =
        ValueOrDie(CaptureGraph(stream(), [&] { job.Forward(); }));
    for (int i = 0; i < 3; ++i) {
      job.Load(Pattern::kNoise);
      FERRY_ASSERT_OK(forward());
      job.ReadTape();
      job.ExpectOutput();
    }
    const Replay backward =
        ValueOrDie(CaptureGraph(stream(), [&] { job.ReadTape(); }));
    job.Load(Pattern::kNoise);
    FERRY_ASSERT_OK(forward());
    FERRY_ASSERT_OK(backward());
    job.ExpectOutput();
  }
}

TEST_P(CaptureTest, AStepThatDiffersFromItsWarmUpIsRightAndWarnsOnce) {
  Job job(stream(), Budget(2 * kSize));
  job.layers = 3;
  job.Steps(3);
  job.layers = kLayers;
  const Replay replay = job.Capture();
  EXPECT_THAT(job.policy->TakeWarning(), HasSubstr("differs from the steps"));
  EXPECT_EQ(job.policy->TakeWarning(), "");
  job.Load(Pattern::kNoise);
  FERRY_ASSERT_OK(replay());
  job.ExpectOutput();
}

TEST_P(CaptureTest, AFrameworkThatSkipsTheWarmUpIsWarned) {
  Job job(stream(), Budget(0));
  job.may_change = job.recomputes = true;
  const Replay replay = job.Capture();
  EXPECT_THAT(job.policy->TakeWarning(), HasSubstr("stays on the device"));
  FERRY_ASSERT_OK(replay());
  job.ExpectOutput();
}

TEST_P(CaptureTest, CopiesRunBesideCompute) {
  if (sim() == nullptr) GTEST_SKIP() << "needs a virtual clock";
  Job job(stream(), Budget(kLayers / 2 * kSize));
  // Each copy takes a little less than a layer.
  job.layer_nanos = 2 * static_cast<int64_t>(
                            1e9 * kSize / SimOptions().link_bytes_per_second) +
                    SimOptions().launch_ns;
  const auto nanos = [&](const Replay& replay) {
    const int64_t start = sim()->StreamTime(stream());
    FERRY_EXPECT_OK(replay());
    return sim()->StreamTime(stream()) - start;
  };
  job.Steps(3);
  const int64_t offloading = nanos(job.Capture());
  EXPECT_GE(job.policy->stats().offloaded_bytes, 2 * kLayers * kSize);
  job.policy =
      ValueOrDie(SavedTensors::Create(*job.engine, Budget(kUnlimited)));
  EXPECT_EQ(offloading, nanos(job.Capture()));
}

// The same step as a framework would report it, with a copy as its one
// operation. `variant` tells its operations from those of other steps.
void RecordedStep(Job& job, uint64_t variant) {
  internal::Tape tape(*job.policy, LendValue);
  for (size_t i = 0; i < kLayers; ++i) {
    const uint64_t site = ValueOrDie(tape.Begin(variant, true, *job.stream));
    const std::byte* slice = job.input() + i * kSize;
    Value y = {job.CopyOf(slice)};
    const auto again = [&job, slice](absl::Span<const Tensor>, Stream&) {
      return absl::StatusOr<std::vector<Tensor>>({job.CopyOf(slice)});
    };
    if (site != 0) {
      FERRY_EXPECT_OK(
          tape.Report({"copy", {}, {y.operand()}, false, again}, *job.stream));
    }
    internal::Loan loan = y.Lend();
    job.tape.push_back(ValueOrDie(
        internal::RawSaves::Pack(*job.policy, loan, y.tensor.layout(), 0,
                                 y.operand().identity, *job.stream)));
  }
  FERRY_EXPECT_OK(job.policy->Settle(*job.stream));
  job.Backward();
}

TEST_P(CaptureTest, OnlyProvenOperationsAreReplayedInAGraph) {
  for (const uint64_t variant : {0, 1}) {
    SavedTensors::Options options = Budget(0);
    options.recompute = RecomputeMode::kAuto;
    Job job(stream(), options);
    for (int i = 0; i < 3; ++i) RecordedStep(job, 0);
    const SavedTensors::Stats before = job.policy->stats();
    const Replay replay =
        ValueOrDie(CaptureGraph(stream(), [&] { RecordedStep(job, variant); }));
    const SavedTensors::Stats after = job.policy->stats();
    const size_t recomputed = after.recomputed_bytes - before.recomputed_bytes;
    const size_t offloaded = after.offloaded_bytes - before.offloaded_bytes;
    EXPECT_EQ(recomputed + offloaded, kLayers * kSize);
    if (variant != 0 || sim() != nullptr) {
      EXPECT_EQ(variant == 0 ? offloaded : recomputed, 0);
    }
    job.Load(Pattern::kNoise);
    FERRY_ASSERT_OK(replay());
    job.ExpectOutput();
  }
}

FERRY_INSTANTIATE_DEVICE_TESTS(CaptureTest);

}  // namespace
}  // namespace ferry::testing
