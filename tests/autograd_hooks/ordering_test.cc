// The policy's waits and its timing, on `sim`.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <random>

#include "ferry/autograd_hooks/prediction.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/tests/autograd_hooks/toy_trainer.h"
#include "ferry/tests/support/sim_test.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using Tape = ToyTrainer::Tape;

// One size for each path: in the stream, bulk, and bulk with timed waits.
constexpr size_t kSizes[] = {4 * kKiB, 64 * kKiB, kMiB};  // NOLINT(*-c-arrays)

class OrderingTest : public SimTest {};

TEST_F(OrderingTest, SavedOnOneDelayedStreamAndUsedOnAnother) {
  const auto other = NewStream();
  for (const size_t size : kSizes) {
    for (const Compression compression :
         {Compression::kOff, Compression::kLossless}) {
      for (const size_t budget : {size_t{0}, 2 * size, kUnlimited}) {
        ToyTrainer toy(stream(), Budget(budget, compression));
        Delay(stream());
        Tape tape = toy.Forward(4, size);
        Delay(*other);
        // Each is fetched ahead on one stream, and used on the other.
        for (; !tape.empty(); tape.pop_back()) {
          toy.Use(tape.back(), tape.size() % 2 == 0 ? other.get() : &stream());
        }
      }
    }
  }
}

TEST_F(OrderingTest, SmallCopiesAreLaunchedTogether) {
  for (const size_t size : {kKiB, 20 * kKiB}) {
    ToyTrainer toy(stream(), Budget(64 * size));
    toy.Step(128, size);
    const TransferEngine::Stats before = toy.engine().stats();
    Delay(stream());
    toy.Step(128, size);
    const TransferEngine::Stats after = toy.engine().stats();
    EXPECT_EQ(toy.stats().cpu_copies, 128);
    EXPECT_EQ(after.download.transfers - before.download.transfers, 2);
    EXPECT_LE(after.upload.transfers - before.upload.transfers, 3);
    EXPECT_LE(toy.peak_memory(), 66 * size);
  }
}

TEST_F(OrderingTest, CopiesThatWaitInABatchSurviveAnyOrderOfUses) {
  const auto other = NewStream();
  std::mt19937 random(1);
  ToyTrainer toy(stream(), Budget(256 * kKiB));
  for (int step = 0; step < 12; ++step) {
    Tape tape;
    for (int i = 0; i < 40; ++i) {
      tape.push_back(toy.Save(i % 3 == 0 ? 40 * kKiB : 4 * kKiB));
    }
    // Two steps in three teach the plan that the third departs from.
    if (step % 3 == 2) std::ranges::shuffle(tape, random);
    for (; step % 3 == 2 && !tape.empty(); tape.pop_back()) {
      if (random() % 3 == 0) continue;
      toy.Use(tape.back(), random() % 2 == 0 ? other.get() : &stream());
    }
    toy.Backward(tape);
  }
  toy.Verify();
  EXPECT_EQ(toy.engine().allocator().stats().live_bytes, 0);
  EXPECT_EQ(toy.engine().pinned_pool().stats().live_bytes, 0);
}

TEST_F(OrderingTest, AnExcludedTensorIsOrderedAcrossStreamsToo) {
  const auto other = NewStream();
  ToyTrainer toy(stream(), Budget(0));
  const SavedTensors::Scope scope(toy.policy(), "", Placement::kExclude);
  Delay(stream());
  toy.Use(toy.Save(kKiB), other.get());
}

TEST_F(OrderingTest, ARestoredViewOutlivesItsHandleWhileComputeIsSlow) {
  ToyTrainer toy(stream(), Budget(0));
  Tape tape = toy.Forward(2, 64 * kKiB);
  const Tensor view =
      ValueOrDie(SavedTensors::Unpack(tape[1].handle, stream()));
  const auto expected = tape[1].expected;
  tape.pop_back();
  Delay(stream());
  toy.Backward(tape);
  toy.Step(3, 64 * kKiB);
  toy.Expect(view, expected, stream());
}

TEST_F(OrderingTest, PinnedBlocksAreReusedOnlyAfterASlowRestore) {
  const auto slow = NewStream();
  for (const size_t size : kSizes) {
    for (const Compression compression :
         {Compression::kOff, Compression::kLossless}) {
      ToyTrainer toy(stream(), Budget(0, compression));
      // Noise spills, so the decoder reads pinned memory too.
      toy.pattern = Pattern::kNoise;
      sim()->Stall(*slow);
      Tape tape = toy.Forward(1, size);
      FERRY_ASSERT_OK(stream().Synchronize());
      toy.pattern = Pattern::kGaussian;
      EXPECT_EQ(toy.stats().live_bytes, size);
      toy.Use(tape[0], slow.get());
      tape.clear();
      tape = toy.Forward(1, size);
      toy.Backward(tape);
    }
  }
}

TEST_F(OrderingTest, ASpillIsReusedOnlyAfterASlowDecode) {
  const auto slow = NewStream();
  // There is pinned memory for just one spill.
  ToyTrainer toy(stream(), Budget(kMiB, Compression::kLossless), 24 * kKiB);
  const ToyTrainer::Saved keeps_the_step_open = toy.Save(15 * kKiB);
  Tape tape = toy.Forward(1, 64 * kKiB);
  FERRY_ASSERT_OK(stream().Synchronize());
  EXPECT_EQ(toy.stats().spilled_bytes, 0);
  sim()->Stall(*slow);
  // The result is held, so that no free orders the two streams.
  const Tensor held = ValueOrDie(SavedTensors::Unpack(tape[0].handle, *slow));
  const auto third = NewStream();
  const Tensor next = ValueOrDie(toy.engine().allocator().AllocateTensor(
      DType::kBFloat16, {32 * kKiB}, *third));
  FERRY_ASSERT_OK(third->Fill(next.data(), 0, next.nbytes()));
  FERRY_ASSERT_OK(toy.policy().Pack(next, *third));
  EXPECT_EQ(toy.stats().codec_input_bytes, 128 * kKiB);
}

TEST_F(OrderingTest, AStorageOfAnotherStreamIsNotFreedWhileItIsCoded) {
  const auto owner = NewStream();
  ToyTrainer toy(stream(), Budget(kMiB, Compression::kLossless));
  const Tensor tensor = ValueOrDie(toy.engine().allocator().AllocateTensor(
      DType::kBFloat16, {32 * kKiB}, *owner));
  FERRY_ASSERT_OK(owner->Fill(tensor.data(), 0, tensor.nbytes()));
  FERRY_ASSERT_OK(stream().WaitFor(*owner));
  Delay(stream());
  FERRY_ASSERT_OK(toy.policy().Pack(tensor, stream()));
  EXPECT_EQ(toy.stats().codec_input_bytes, 64 * kKiB);
}

TEST_F(OrderingTest, ASaveThatFailsAtAnyCallLeavesNothingInFlight) {
  uint64_t call = 1;
  for (bool failed = true; failed; ++call) {
    const auto sim = SimDevice::Create();
    const auto stream = ValueOrDie(sim->CreateStream());
    {
      ToyTrainer toy(*stream, Budget(kMiB, Compression::kLossless));
      const Tensor tensor =
          toy.Make(MakeData(DType::kBFloat16, Pattern::kGaussian, 32 * kKiB));
      sim->FailCall(call);
      const auto saved = toy.policy().Pack(tensor, *stream);
      failed = sim->counters().injected_faults > 0;
      sim->FailCall(0);
      EXPECT_EQ(toy.stats().live_bytes, saved.ok() ? 32 * kKiB : 0);
      FERRY_EXPECT_OK(toy.engine().pinned_pool().Allocate(16 * kKiB));
    }
    EXPECT_TRUE(sim->races().empty()) << "call " << call;
  }
  EXPECT_GT(call, 4);
}

TEST_F(OrderingTest, AHostFarAheadNeverWaitsAndReservesNoMore) {
  for (const Compression compression :
       {Compression::kOff, Compression::kLossless}) {
    ToyTrainer toy(stream(), Budget(64 * kKiB, compression));
    const uint64_t forced = sim()->counters().forced_waits;
    sim()->Stall(stream());
    for (int step = 0; step < 100; ++step) toy.Step(6, 32 * kKiB);
    EXPECT_EQ(sim()->counters().forced_waits, forced);
    EXPECT_LE(toy.peak_memory(), 5 * 32 * kKiB);
    EXPECT_EQ(toy.engine().pinned_pool().stats().slabs_pinned, 1);
    sim()->Resume(stream());
  }
}

TEST_F(OrderingTest, AHostAheadKeepsNoSpillsOfEarlierSteps) {
  ToyTrainer toy(stream(), Budget(256 * kKiB, Compression::kLossless));
  sim()->Stall(stream());
  toy.Step(16, 64 * kKiB);
  const PinnedPool::Stats first = toy.engine().pinned_pool().stats();
  EXPECT_GT(toy.stats().codec_input_bytes, 0);
  EXPECT_LE(first.live_bytes, 4 * kKiB);
  for (int step = 0; step < 3; ++step) toy.Step(16, 64 * kKiB);
  EXPECT_LE(toy.engine().pinned_pool().stats().peak_live_bytes,
            first.peak_live_bytes + 64 * kKiB);
  sim()->Resume(stream());
}

TEST_F(OrderingTest, AnIdlePolicyHoldsNoPinnedMemory) {
  ToyTrainer toy(stream(), Budget(256 * kKiB, Compression::kLossless));
  toy.Step(16, 64 * kKiB);
  FERRY_ASSERT_OK(device().SynchronizeAll());
  EXPECT_GT(toy.stats().codec_input_bytes, 0);
  FERRY_ASSERT_OK(toy.engine().pinned_pool().Trim());
  EXPECT_EQ(toy.engine().pinned_pool().stats().reserved_bytes, 0);
}

// Where compression pays even for small storages.
class SlowLinkTest : public SimTest {
 protected:
  SlowLinkTest() : SimTest({.link_bytes_per_second = 1e8}) {}
};

TEST_F(SlowLinkTest, ASettledPoolDoesNotGrowWhateverTheDataDoes) {
  ToyTrainer toy(stream(), Budget(100 * kKiB, Compression::kLossless));
  PinnedPool& pool = toy.engine().pinned_pool();
  const auto steps = [&](int count, Pattern pattern, bool host_waits) {
    toy.pattern = pattern;
    for (int step = 0; step < count; ++step) {
      Tape tape;
      for (const size_t kib : {96, 16, 48, 96, 32, 80, 16, 96, 64}) {
        tape.push_back(toy.Save(kib * kKiB));
      }
      toy.Backward(tape);
      if (host_waits) toy.Verify();
    }
  };
  steps(1, Pattern::kGaussian, true);
  FERRY_ASSERT_OK(toy.policy().Profile());  // Measures the bandwidth.
  // Leaves the policy nothing of the pool's first slabs to grow into.
  const auto filler = ValueOrDie(pool.AllocateScattered(
      pool.stats().reserved_bytes - pool.stats().live_bytes));
  steps(105, Pattern::kGaussian, true);
  const PinnedPool::Stats settled = pool.stats();
  // And of the next, less slack than a new kind of step would be given.
  const size_t spare =
      settled.reserved_bytes - settled.peak_live_bytes - 64 * kKiB;
  const auto rest = ValueOrDie(pool.AllocateScattered(spare));
  const uint64_t coded = toy.stats().codec_input_bytes;
  for (const Pattern pattern :
       {Pattern::kSparse, Pattern::kRelu, Pattern::kGated, Pattern::kNoise}) {
    steps(4, pattern, true);
    steps(4, pattern, false);
  }
  EXPECT_GT(toy.stats().codec_input_bytes, coded);
  EXPECT_EQ(pool.stats().slabs_pinned, settled.slabs_pinned);
}

TEST_F(OrderingTest, ALearnedStepHidesItsCopiesAsPredicted) {
  ToyTrainer toy(stream(), Budget(9 * kMiB));
  toy.layer_nanos = 30'000;
  const auto step = [&] {
    const SavedTensors::Stats before = toy.stats();
    toy.Step(12, kMiB);
    FERRY_EXPECT_OK(stream().Synchronize());
    return toy.stats().offload_wait_ns - before.offload_wait_ns;
  };
  // Three copies of 21 microseconds each.
  EXPECT_GT(step(), 60'000);
  EXPECT_EQ(step(), 0);
  EXPECT_EQ(toy.stats().demand_fetches, 0);

  toy.Step(12, kMiB);
  const StepProfile profile = ValueOrDie(toy.policy().Profile());
  ToyTrainer tight(stream(), Budget(0));
  tight.layer_nanos = toy.layer_nanos;
  tight.Step(12, kMiB);
  const int64_t start = sim()->StreamTime(stream());
  tight.Step(12, kMiB);
  const auto measured =
      static_cast<double>(sim()->StreamTime(stream()) - start);
  EXPECT_NEAR(ValueOrDie(PredictStep(profile, Budget(0))).step_nanos, measured,
              0.1 * measured);
  FERRY_ASSERT_OK(stream().Synchronize());
  EXPECT_GT(tight.stats().restore_wait_ns, 24 * 20'000);
}

TEST_F(OrderingTest, AProfileHasTimesAndRatesEvenIfNothingMoved) {
  ToyTrainer toy(stream(), Budget(kUnlimited));
  FERRY_EXPECT_ERROR(toy.policy().Profile(), kFailedPrecondition, "no profile");
  toy.layer_nanos = 1'000'000;
  Delay(stream());
  toy.Step(4, 64 * kKiB);
  const StepProfile profile = ValueOrDie(toy.policy().Profile());
  const StepPrediction prediction = ValueOrDie(PredictStep(profile, {}));
  EXPECT_NEAR(prediction.compute_nanos, 10e6, 1e5);
  EXPECT_EQ(prediction.needed_bytes, 256 * kKiB);
  // The model's 50 GB/s, less the time that each copy takes to start.
  EXPECT_NEAR(profile.rates.download, 49.7e9, 0.1e9);
}

TEST_F(OrderingTest, StepsAreRecognisedWhileAnOldGraphIsHeld) {
  ToyTrainer toy(stream(), Budget(256 * kKiB));
  std::optional<ToyTrainer::Saved> stale;
  for (int step = 0; step < 6; ++step) {
    Tape tape = toy.Forward(step % 2 == 0 ? 12 : 9, 64 * kKiB);
    stale = toy.Save(kKiB);
    toy.Backward(tape);
  }
  EXPECT_EQ(toy.stats().steps, 5);
  EXPECT_EQ(toy.stats().planned_steps, 3);
}

}  // namespace
}  // namespace ferry::testing
