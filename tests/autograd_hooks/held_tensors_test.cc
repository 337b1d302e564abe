// Saved tensors that the trainer keeps and writes to, on `sim`.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/autograd_hooks/tape.h"
#include "ferry/tests/autograd_hooks/lent_value.h"
#include "ferry/tests/autograd_hooks/toy_trainer.h"
#include "ferry/tests/support/sim_test.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using Tape = ToyTrainer::Tape;

constexpr size_t kSize = 64 * kKiB;
constexpr Compression kCompressions[] = {  // NOLINT(*-c-arrays)
    Compression::kOff, Compression::kLossless};

class HeldTensorsTest : public SimTest {
 protected:
  Tensor New(ToyTrainer& toy, size_t size = kSize) {
    return ValueOrDie(toy.engine().allocator().AllocateTensor(
        DType::kBFloat16, {static_cast<int64_t>(size / 2)}, stream()));
  }

  static std::shared_ptr<const Bytes> Write(const Tensor& tensor, int value,
                                            Stream& on) {
    FERRY_EXPECT_OK(on.Fill(tensor.data(), value, tensor.nbytes()));
    return std::make_shared<Bytes>(tensor.nbytes(), std::byte(value));
  }

  static SavedTensor PackChanging(ToyTrainer& toy, const Tensor& tensor,
                                  Stream& on) {
    Savable savable(tensor);
    savable.may_change = true;
    return ValueOrDie(toy.policy().Pack(savable, on));
  }

  // Fills and saves each of `buffers`, as a step of a trainer that keeps them.
  Tape Forward(ToyTrainer& toy, const std::vector<Tensor>& buffers, int value) {
    Tape tape;
    for (const Tensor& buffer : buffers) {
      buffer.storage().MarkModified();
      const auto bytes = Write(buffer, value++, stream());
      tape.push_back({ValueOrDie(toy.policy().Pack(buffer, stream())), bytes});
    }
    return tape;
  }

  std::vector<Tensor> Buffers(ToyTrainer& toy, size_t count,
                              size_t size = kSize) {
    std::vector<Tensor> buffers;
    while (buffers.size() < count) buffers.push_back(New(toy, size));
    return buffers;
  }
};

TEST_F(HeldTensorsTest, BuffersAreReusedAfterBackwardOrADroppedGraph) {
  // Beyond 32, the policy drops buffers that the trainer still holds.
  for (const size_t count : {8, 40}) {
    for (const bool backward : {true, false}) {
      for (const Compression compression : kCompressions) {
        ToyTrainer toy(stream(), Budget(2 * kSize, compression));
        const std::vector<Tensor> buffers = Buffers(toy, count);
        for (int step = 0; step < 3; ++step) {
          Tape tape = Forward(toy, buffers, step);
          if (backward) toy.Backward(tape);
        }
        EXPECT_GT(toy.stats().offloaded_bytes, 0);
      }
    }
  }
}

TEST_F(HeldTensorsTest, ABufferTakesItsGradientRightAfterItsUse) {
  ToyTrainer toy(stream(), Budget(0));
  const std::vector<Tensor> buffers = Buffers(toy, 3);
  const Tape tape = Forward(toy, buffers, 1);
  for (size_t i = tape.size(); i-- > 0;) {
    toy.Use(tape[i]);
    Write(buffers[i], 9, stream());
  }
  EXPECT_EQ(toy.stats().offloaded_bytes, 3 * kSize);
}

TEST_F(HeldTensorsTest, ABufferUsedWhileAllFitIsNotCopiedWhenRoomRunsOut) {
  const auto other = NewStream();
  ToyTrainer toy(stream(), Budget(2 * kSize));
  const std::vector<Tensor> buffers = Buffers(toy, 1);
  const Tape used = Forward(toy, buffers, 1);
  toy.Use(used[0], other.get());
  Write(buffers[0], 9, *other);
  Tape tape = toy.Forward(3, kSize);
  EXPECT_EQ(toy.stats().cpu_copies, 1);
  toy.Backward(tape);
}

TEST_F(HeldTensorsTest, InterleavedViewsMayBeWrittenAfterTheFirstIsSaved) {
  constexpr int64_t kRows = 4;
  constexpr size_t kRow = kSize / kRows;
  for (const Compression compression : kCompressions) {
    ToyTrainer toy(stream(), Budget(0, compression));
    Storage qkv = New(toy, 3 * kSize).storage();
    const Layout layout = ValueOrDie(Layout::Strided(
        DType::kBFloat16, {kRows, kRow / 2}, {3 * kRow / 2, 1}));
    Tape tape;
    for (uint8_t part = 0; part < 3; ++part) {
      for (size_t row = 0; row < kRows; ++row) {
        FERRY_ASSERT_OK(
            stream().Fill(qkv.data() + (3 * row + part) * kRow, part, kRow));
      }
      const Tensor view = ValueOrDie(Tensor::View(qkv, layout, part * kRow));
      tape.push_back({ValueOrDie(toy.policy().Pack(view, stream())),
                      std::make_shared<Bytes>(kSize, std::byte(part))});
    }
    qkv.Reset();
    FERRY_ASSERT_OK(toy.policy().Settle(stream()));
    EXPECT_EQ(toy.stats().retained_bytes + toy.stats().device_coded_bytes, 0);
    EXPECT_EQ(toy.stats().cpu_copies, 1);
    toy.Backward(tape);
  }
}

TEST_F(HeldTensorsTest, ViewsOfOneStorageMayBeSavedOnDifferentStreams) {
  const auto other = NewStream();
  // The smaller storage is copied on the stream that first saved it.
  for (const size_t size : {kKiB, kSize}) {
    for (const Compression compression : kCompressions) {
      for (const size_t budget : {size_t{0}, kUnlimited}) {
        ToyTrainer toy(stream(), Budget(budget, compression));
        Storage both = New(toy, 2 * size).storage();
        FERRY_ASSERT_OK(other->WaitFor(stream()));
        Tape tape;
        for (Stream* on : {&stream(), other.get()}) {
          const Tensor view = ValueOrDie(Tensor::View(
              both, DType::kBFloat16, {static_cast<int64_t>(size / 2)},
              tape.size() * size));
          const auto bytes =
              Write(view, 1 + static_cast<int>(tape.size()), *on);
          tape.push_back({ValueOrDie(toy.policy().Pack(view, *on)), bytes});
        }
        both.Reset();
        FERRY_ASSERT_OK(toy.policy().Settle(*other));
        toy.Backward(tape);
      }
    }
  }
}

TEST_F(HeldTensorsTest, WhatMayChangeComesBackAsTheTrainerLeftIt) {
  // More than one call looks at.
  constexpr size_t kCount = 50;
  for (const Compression compression : kCompressions) {
    ToyTrainer toy(stream(), Budget(2 * kSize, compression));
    for (int step = 0; step < 3; ++step) {
      std::vector<Tensor> held = Buffers(toy, kCount);
      Tape tape;
      for (const Tensor& tensor : held) {
        tape.push_back({PackChanging(toy, tensor, stream()), nullptr});
      }
      for (size_t i = 0; i < kCount; ++i) {
        tape[i].expected = Write(held[i], step + static_cast<int>(i), stream());
      }
      EXPECT_EQ(toy.stats().retained_bytes, kCount * kSize);
      // The oldest go, and saves that follow notice without a Settle.
      held.erase(held.begin(), held.begin() + 30);
      for (int i = 0; i < 3; ++i) tape.push_back(toy.Save(kKiB));
      EXPECT_LE(toy.stats().retained_bytes, 24 * kSize);
      held.clear();
      FERRY_ASSERT_OK(toy.policy().Settle(stream()));
      EXPECT_LE(toy.stats().retained_bytes, 2 * kSize);
      toy.Backward(tape);
    }
    EXPECT_EQ(toy.stats().codec_input_bytes > 0,
              compression == Compression::kLossless);
  }
}

TEST_F(HeldTensorsTest, ACopyThatStartsLateStillOverlapsCompute) {
  ToyTrainer toy(stream(), Budget(0));
  std::vector<SavedTensor> tape;
  for (int layer = 0; layer < 6; ++layer) {
    // A layer saves its input and a small mask at once, and then computes.
    const Tensor input = New(toy, kMiB);
    tape.push_back(PackChanging(toy, input, stream()));
    tape.push_back(PackChanging(toy, New(toy, kKiB), stream()));
    sim()->SpendStreamTime(stream(), 100'000);
  }
  FERRY_ASSERT_OK(device().SynchronizeAll());
  EXPECT_GE(toy.stats().offloaded_bytes, 5 * kMiB);
  EXPECT_EQ(toy.stats().offload_wait_ns, 0);
  EXPECT_LE(toy.peak_memory(), 3 * kMiB + kSize);
}

TEST_F(HeldTensorsTest, APollLetsWhatAGraphSavedLeaveDuringTheNextOne) {
  // How long compute waits for offloading in a step, once it has a plan.
  const auto waits = [&](bool polls) {
    SavedTensors::Options options;
    options.memory_limit.bytes = 11 * kMiB;
    ToyTrainer toy(stream(), options);
    internal::Tape graphs(toy.policy(), LendValue);
    int64_t before = 0;
    for (int step = 0; step < 6; ++step) {
      before = toy.stats().offload_wait_ns;
      Tape tape;
      for (int graph = 0; graph < 6; ++graph) {
        FERRY_EXPECT_OK(polls ? graphs.Poll(stream()) : absl::OkStatus());
        const Tensor result = New(toy, 4 * kMiB);
        const auto bytes = Write(result, step + graph, stream());
        sim()->SpendStreamTime(stream(), 200'000);
        tape.push_back({PackChanging(toy, result, stream()), bytes});
      }
      toy.Backward(tape);
      toy.Verify();
      FERRY_EXPECT_OK(ValueOrDie(toy.policy().Profile()).Validate());
    }
    EXPECT_EQ(toy.stats().saves, 36);
    EXPECT_EQ(toy.stats().steps, 6);
    EXPECT_EQ(toy.stats().steps_over_limit, 0);
    return toy.stats().offload_wait_ns - before;
  };
  EXPECT_GT(waits(false), 100'000);
  EXPECT_EQ(waits(true), 0);
}

TEST_F(HeldTensorsTest, ALaterUseSeesWhatAnEarlierOneWrote) {
  // With Settle the tensor has left, and without it its copy is under way.
  for (const bool settle : {true, false}) {
    ToyTrainer toy(stream(), Budget(0));
    ToyTrainer::Saved saved = {PackChanging(toy, New(toy), stream()), nullptr};
    const Tensor held = New(toy);
    const SavedTensor next = PackChanging(toy, held, stream());
    if (settle) {
      FERRY_ASSERT_OK(toy.policy().Settle(stream()));
    }
    saved.expected = Write(
        ValueOrDie(SavedTensors::UnpackForWriting(saved.handle, stream())), 7,
        stream());
    FERRY_ASSERT_OK(toy.policy().Settle(stream()));
    EXPECT_EQ(toy.stats().retained_bytes, kSize);
    toy.Use(saved);
  }
}

TEST_F(HeldTensorsTest, WhatAGraphSavesStaysWhereItsReplaysWriteIt) {
  for (const bool may_change : {false, true}) {
    ToyTrainer toy(stream(), Budget(kSize));
    Tensor tensor = New(toy);
    Savable savable(tensor);
    savable.may_change = may_change;
    FERRY_ASSERT_OK(sim()->BeginCapture(stream()));
    const auto bytes = Write(tensor, 5, stream());
    const ToyTrainer::Saved saved = {
        ValueOrDie(toy.policy().Pack(savable, stream())), bytes};
    const auto graph = ValueOrDie(sim()->EndCapture(stream()));
    tensor = Tensor();
    Tape tape = toy.Forward(2, kSize);
    FERRY_ASSERT_OK(sim()->Replay(*graph, stream()));
    toy.Use(saved);
    toy.Backward(tape);
  }
}

TEST_F(HeldTensorsTest, HoldsThatDefeatTheBudgetAreReportedOnce) {
  ToyTrainer toy(stream(), Budget(8 * kMiB));
  const auto step = [&](bool hold) {
    std::vector<Tensor> held;
    std::vector<SavedTensor> tape;
    for (int layer = 0; layer < 11; ++layer) {
      if (!hold) held.clear();
      tape.push_back(
          PackChanging(toy, held.emplace_back(New(toy, 4 * kMiB)), stream()));
    }
    FERRY_EXPECT_OK(toy.policy().Settle(stream()));
    return toy.policy().TakeWarning();
  };
  EXPECT_EQ(step(false), "");
  EXPECT_LE(toy.stats().peak_held_bytes, 4 * kMiB);
  const std::string warning = step(true);
  EXPECT_NE(warning.find("36.00 MiB of the 44.00 MiB"), std::string::npos)
      << warning;
  EXPECT_EQ(toy.stats().peak_device_bytes + toy.stats().peak_held_bytes,
            toy.peak_memory());
  EXPECT_EQ(step(true), "");
}

}  // namespace
}  // namespace ferry::testing
