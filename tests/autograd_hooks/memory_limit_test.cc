// The memory limit, chained recompute functions and recorded operations, on
// every back end.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/raw_saves.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/autograd_hooks/tape.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/tests/autograd_hooks/lent_value.h"
#include "ferry/tests/autograd_hooks/toy_trainer.h"
#include "ferry/tests/support/device_test.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Tensors = absl::StatusOr<std::vector<Tensor>>;

constexpr size_t kSize = 64 * kKiB;

SavedTensors::Options Limit(size_t bytes) {
  SavedTensors::Options options;
  options.memory_limit.bytes = bytes;
  return options;
}

SavedTensors::Options Automatic(size_t budget) {
  SavedTensors::Options options = Budget(budget);
  options.recompute = RecomputeMode::kAuto;
  return options;
}

class MemoryLimitTest : public DeviceTest {
 protected:
  Storage Allocate(ToyTrainer& toy, size_t size) {
    return ValueOrDie(toy.engine().allocator().Allocate(size, stream()));
  }

  // A step whose logits take `logits` bytes for a moment.
  void Step(ToyTrainer& toy, size_t layers, size_t logits) {
    ToyTrainer::Tape tape;
    for (size_t i = 0; i < layers; ++i) tape.push_back(toy.Save(kSize));
    Allocate(toy, logits);
    toy.Backward(tape);
    FERRY_ASSERT_OK(toy.policy().Profile().status());
  }

  // A function whose result is a copy of its input.
  static RecomputeFunction Copy(ToyTrainer& toy) {
    return [&toy](absl::Span<const Tensor> in, Stream& stream) -> Tensors {
      FERRY_ASSIGN_OR_RETURN(const Tensor out,
                             toy.engine().allocator().AllocateTensor(
                                 in[0].dtype(), in[0].shape(), stream));
      FERRY_RETURN_IF_ERROR(stream.Copy({out.data(), in[0].data(), kSize}));
      return std::vector{out};
    };
  }

  const std::shared_ptr<const Bytes> bytes_ = std::make_shared<const Bytes>(
      MakeData(DType::kBFloat16, Pattern::kGaussian, kSize));
};

TEST_P(MemoryLimitTest, CoversWhatTheTrainerAllocatesToo) {
  constexpr size_t kLimit = 48 * kSize;
  ToyTrainer toy(stream(), Limit(kLimit));
  const Storage weights = Allocate(toy, 10 * kSize);
  Step(toy, 50, 12 * kSize);
  const Storage optimizer_state = Allocate(toy, 10 * kSize);
  for (int step = 0; step < 4; ++step) Step(toy, 50, 12 * kSize);
  EXPECT_LE(toy.peak_memory(), kLimit);

  toy.engine().allocator().ResetPeak();
  const uint64_t before = toy.stats().offloaded_bytes;
  Step(toy, 50, 12 * kSize);
  EXPECT_LE(toy.peak_memory(), kLimit);
  // The logits leave room for 16 tensors, less a margin.
  EXPECT_LE(toy.stats().offloaded_bytes - before, 37 * kSize);
  EXPECT_EQ(toy.stats().steps_over_limit, 0);
}

TEST_P(MemoryLimitTest, OnAFullCardEveryPassLeavesTheRoomOfTheLogits) {
  // The most saved tensors on the device in a pass that begins with `existing`
  // tensors of gradients.
  const auto most_kept = [&](size_t limit, size_t card, size_t existing) {
    ToyTrainer toy(stream(), Limit(limit * kSize));
    const double total =
        ValueOrDie(stream().device().QueryMemory()).total_bytes;
    DeviceAllocator& allocator = toy.engine().allocator();
    toy.policy().SetGauge([&allocator, share = card * kSize / total] {
      const DeviceAllocator::Stats stats = allocator.stats();
      return MemoryReading{.in_use = stats.live_bytes,
                           .peak_in_use = stats.peak_bytes,
                           .allocated_total = stats.allocated_bytes,
                           .usable_share = share};
    });
    for (int step = 0; step < 3; ++step) {
      Step(toy, 70, 20 * kSize);
      const Storage gradients = Allocate(toy, 16 * kSize);
      Step(toy, 70, 20 * kSize);
    }
    toy.policy().ResetPeaks();
    const Storage gradients = Allocate(toy, existing * kSize);
    Step(toy, 70, 20 * kSize);
    return toy.stats().peak_device_bytes / kSize;
  };
  // An eighth of the card is left for gaps, so both targets are 56 tensors.
  EXPECT_NEAR(most_kept(64, 64, 0), 56 - 20, 2);
  EXPECT_NEAR(most_kept(64, 64, 16), 56 - 16 - 20, 2);
  EXPECT_GE(most_kept(56, 256, 0), 52);
}

TEST_P(MemoryLimitTest, AnAllocatorThatEmptiesItsCacheGetsALittleMoreRoom) {
  ToyTrainer toy(stream(), Limit(96 * kSize));
  const double total = ValueOrDie(stream().device().QueryMemory()).total_bytes;
  DeviceAllocator& allocator = toy.engine().allocator();
  bool retries = false;
  toy.policy().SetGauge([&] {
    const DeviceAllocator::Stats stats = allocator.stats();
    return MemoryReading{.in_use = stats.live_bytes,
                         .peak_in_use = stats.peak_bytes,
                         .allocated_total = stats.allocated_bytes,
                         .usable_share = 96 * kSize / total,
                         .retries = retries ? stats.allocated_bytes : 0};
  });
  const auto peak_after_steps = [&] {
    for (int step = 0; step < 6; ++step) {
      allocator.ResetPeak();
      Step(toy, 100, kSize);
    }
    return toy.peak_memory() / kSize;
  };
  const size_t calm = peak_after_steps();
  retries = true;
  EXPECT_NEAR(peak_after_steps(), calm - 4, 1);
}

TEST_P(MemoryLimitTest, PlansCountOnWhatOtherUploadsLeaveOfPcie) {
  const auto upload_rate = [&](size_t weight_bytes) {
    ToyTrainer toy(stream(), Limit(20 * kSize));
    TransferEngine& engine = toy.engine();
    const Storage home = ValueOrDie(engine.pinned_pool().Allocate(4 * kSize));
    const Storage slot = Allocate(toy, 4 * kSize);
    for (int step = 0; step < 3; ++step) {
      ToyTrainer::Tape tape;
      for (int i = 0; i < 30; ++i) tape.push_back(toy.Save(kSize));
      while (!tape.empty()) {
        ToyTrainer::Tape layer;
        layer.push_back(std::move(tape.back()));
        tape.pop_back();
        FERRY_EXPECT_OK(engine
                            .Bulk({{&slot, 0, &home, 0, weight_bytes}},
                                  ValueOrDie(stream().Record()))
                            .status());
        toy.Backward(layer);
      }
    }
    return ValueOrDie(toy.policy().Profile()).rates.upload;
  };
  if (sim() == nullptr) GTEST_SKIP() << "it needs times that repeat";
  EXPECT_LT(upload_rate(4 * kSize), upload_rate(0) / 2);
}

TEST_P(MemoryLimitTest, FailsOnceIfNoPlanFits) {
  ToyTrainer toy(stream(), Limit(20 * kSize));
  const Storage weights = Allocate(toy, 10 * kSize);
  Step(toy, 8, 16 * kSize);
  FERRY_EXPECT_ERROR(toy.policy().Pack(toy.Make(*bytes_), stream()),
                     kResourceExhausted, "The least limit that would do is");
  Step(toy, 8, kSize);
  Step(toy, 8, kSize);
}

TEST_P(MemoryLimitTest, WhatBackwardAllocatesAfterItsLastSaveCounts) {
  // Whether or not the step was over the limit before that, it counts once.
  for (const size_t logits : {kSize, 21 * kSize}) {
    ToyTrainer toy(stream(), Limit(20 * kSize));
    Step(toy, 8, logits);
    Allocate(toy, 50 * kSize);
    internal::RawSaves::EndBackward(toy.policy());
    EXPECT_EQ(toy.stats().steps_over_limit, 1);
    FERRY_EXPECT_ERROR(toy.policy().Pack(toy.Make(*bytes_), stream()),
                       kResourceExhausted, "working tensors 3.06 MiB");
  }
}

TEST_P(MemoryLimitTest, APeakFromBeforeTheStepIsNotBackwards) {
  ToyTrainer toy(stream(), Limit(20 * kSize));
  Allocate(toy, 50 * kSize);
  Step(toy, 8, kSize);
  internal::RawSaves::EndBackward(toy.policy());
  Step(toy, 8, kSize);
  EXPECT_EQ(toy.stats().steps_over_limit, 0);
}

TEST_P(MemoryLimitTest,
       AStepThatACompilerHasDisturbedIsNotHeldAgainstLaterOnes) {
  ToyTrainer toy(stream(), Limit(20 * kSize));
  DeviceAllocator& allocator = toy.engine().allocator();
  toy.policy().SetGauge([&allocator] {
    const DeviceAllocator::Stats stats = allocator.stats();
    return MemoryReading{.in_use = stats.live_bytes,
                         .peak_in_use = stats.peak_bytes,
                         .allocated_total = stats.allocated_bytes,
                         .disturbances = 1};
  });
  Step(toy, 8, 30 * kSize);
  Step(toy, 8, kSize);
  EXPECT_EQ(toy.stats().steps_over_limit, 0);
}

TEST_P(MemoryLimitTest, ChainedFunctionsAreCutWhereTheBudgetAllows) {
  constexpr size_t kLength = 60;
  ToyTrainer toy(stream(), Automatic(24 * kSize), /*pinned_limit=*/8 * kSize);
  uint64_t recomputed = 0;
  for (int step = 0; step < 5; ++step) {
    recomputed = toy.stats().recomputed_bytes;
    ToyTrainer::Tape tape;
    Tensor x = toy.Make(*bytes_);
    for (size_t i = 0; i < kLength; ++i) {
      const Recipe recipe =
          ValueOrDie(toy.policy().Declare({x}, Copy(toy), stream()));
      x = ValueOrDie(Copy(toy)({x}, stream())).front();
      FERRY_ASSERT_OK(recipe.Produces(0, x));
      tape.push_back({ValueOrDie(toy.policy().Pack(x, stream())), bytes_});
    }
    x = Tensor();
    toy.Backward(tape);
    FERRY_ASSERT_OK(toy.policy().Profile().status());
  }
  FERRY_EXPECT_OK(toy.policy().CheckRecomputed());
  EXPECT_LE(toy.stats().peak_device_bytes, 24 * kSize);
  EXPECT_GE(toy.stats().recomputed_bytes - recomputed, 28 * kSize);
  EXPECT_LE(toy.stats().recomputed_bytes - recomputed, kLength * kSize);
}

class TapeTest : public MemoryLimitTest {
 protected:
  // Runs a step of six copies, and saves every second result. `meddle` may
  // write to each result unseen.
  template <typename Meddle>
  void Copies(ToyTrainer& toy, Meddle meddle) {
    internal::Tape tape(toy.policy(), LendValue);
    std::vector<ToyTrainer::Saved> saves;
    Value x = {toy.Make(*bytes_)};
    std::shared_ptr<const Bytes> expected = bytes_;
    for (int i = 0; i < 6; ++i) {
      const uint64_t site = ValueOrDie(tape.Begin(1, true, stream()));
      Value y = {ValueOrDie(Copy(toy)({x.tensor}, stream())).front()};
      if (site != 0) {
        FERRY_ASSERT_OK(tape.Report(
            {"copy", {x.operand()}, {y.operand()}, false, Copy(toy)},
            stream()));
      }
      x = std::move(y);
      meddle(i, x.tensor, expected);
      if (i % 2 == 0) continue;
      internal::Loan loan = x.Lend();
      saves.push_back({ValueOrDie(internal::RawSaves::Pack(
                           toy.policy(), loan, x.tensor.layout(), 0,
                           x.operand().identity, stream())),
                       expected});
    }
    x = {};
    FERRY_ASSERT_OK(toy.policy().Settle(stream()));
    toy.Backward(saves);
    FERRY_ASSERT_OK(toy.policy().Profile().status());
    FERRY_EXPECT_OK(toy.policy().CheckRecomputed());
  }
};

TEST_P(TapeTest, ReplaysOperationsThroughValuesThatNobodySaved) {
  ToyTrainer toy(stream(), Automatic(0), /*pinned_limit=*/5 * kSize / 2);
  for (int step = 0; step < 5; ++step) Copies(toy, [](auto&&...) {});
  const SavedTensors::Stats stats = toy.stats();
  ASSERT_EQ(stats.recomputed.size(), 1);
  EXPECT_GE(stats.recomputed.front().runs, 5 * 2);
  EXPECT_THAT(stats.not_recomputed, ElementsAre());
  EXPECT_EQ(stats.live_bytes, 0);
  EXPECT_EQ(toy.engine().allocator().stats().live_bytes, 0);
}

TEST_P(TapeTest, AnUnseenWriteRefutesTheOperationsThatItAffects) {
  ToyTrainer toy(stream(), Automatic(0));
  const auto zero_third = [&](int i, const Tensor& result, auto& expected) {
    if (i != 2) return;
    FERRY_EXPECT_OK(stream().Fill(result.data(), 0, kSize));
    expected = std::make_shared<const Bytes>(kSize);
  };
  for (int step = 0; step < 5; ++step) Copies(toy, zero_third);
  EXPECT_THAT(
      toy.stats().not_recomputed,
      ElementsAre(HasSubstr("does not see"), HasSubstr("does not see")));
}

FERRY_INSTANTIATE_DEVICE_TESTS(MemoryLimitTest);
FERRY_INSTANTIATE_DEVICE_TESTS(TapeTest);

}  // namespace
}  // namespace ferry::testing
