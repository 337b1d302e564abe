// What the policy promises on every back end.

#include "ferry/autograd_hooks/saved_tensors.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "ferry/tests/autograd_hooks/toy_trainer.h"
#include "ferry/tests/support/capture.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

constexpr size_t kSize = 64 * kKiB;
using Tape = ToyTrainer::Tape;

Bytes Data(size_t size, uint64_t seed = 1) {
  return MakeData(DType::kBFloat16, Pattern::kGaussian, size, seed);
}

class SavedTensorsTest : public DeviceTest {};

TEST_P(SavedTensorsTest, HoldsEveryBudgetStepAfterStep) {
  for (const Compression compression :
       {Compression::kOff, Compression::kLossless}) {
    for (const size_t kept : {0, 1, 5, 12}) {
      ToyTrainer toy(stream(), Budget(kept * kSize, compression));
      for (int step = 0; step < 4; ++step) {
        Delay(stream(), 500);
        toy.Step(12, kSize);
        EXPECT_EQ(toy.stats().live_bytes, 0);
      }
      // One storage is being saved while the next is made; a coded one exists
      // twice for a moment.
      const size_t excess = compression == Compression::kOff ? 2 : 3;
      EXPECT_LE(toy.peak_memory(), (kept + excess) * kSize);
      EXPECT_LE(toy.stats().peak_device_bytes, kept * kSize);
      EXPECT_EQ(toy.stats().planned_steps, 3);
      if (compression == Compression::kOff) {
        EXPECT_EQ(toy.stats().offloaded_bytes, 4 * (12 - kept) * kSize);
        EXPECT_EQ(toy.stats().restored_bytes, toy.stats().offloaded_bytes);
      }
    }
  }
}

TEST_P(SavedTensorsTest, ViewsKeepTheirLayoutAndTheirStorageMovesOnce) {
  ToyTrainer toy(stream(), Budget(0));
  std::vector<SavedTensor> handles;
  std::vector<Layout> layouts;
  std::vector<std::vector<uint8_t>> values;
  std::vector<uintptr_t> alignments;
  {
    const Tensor base = toy.Make(Data(kSize));
    const auto save = [&](const Dims& shape, const Dims& strides, size_t at) {
      layouts.push_back(
          ValueOrDie(Layout::Strided(DType::kBFloat16, shape, strides)));
      const Tensor view =
          ValueOrDie(Tensor::View(base.storage(), layouts.back(), at));
      values.push_back(Download(toy.engine(), stream(), view));
      alignments.push_back(reinterpret_cast<uintptr_t>(view.data()) % 16);
      handles.push_back(ValueOrDie(toy.policy().Pack(view, stream())));
    };
    save({128, 256}, {1, 128}, 0);  // Transposed.
    save({100}, {1}, 6);            // Offset.
    save({50, 7}, {600, 3}, 2);     // Gapped.
    save({40, 40}, {1, 1}, 10);     // Overlapping.
    save({9, 30}, {0, 1}, 64);      // Broadcast.
  }
  FERRY_ASSERT_OK(toy.policy().Settle(stream()));
  EXPECT_EQ(toy.engine().allocator().stats().live_bytes, 0);
  for (size_t i = 0; i < handles.size(); ++i) {
    const Tensor back = ValueOrDie(SavedTensors::Unpack(handles[i], stream()));
    EXPECT_TRUE(back.layout() == layouts[i]);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(back.data()) % 16, alignments[i]);
    EXPECT_EQ(Download(toy.engine(), stream(), back), values[i]);
  }
  EXPECT_EQ(toy.stats().offloaded_bytes, kSize);
  EXPECT_EQ(toy.stats().peak_live_bytes, kSize);
}

TEST_P(SavedTensorsTest, ASmallViewMovesOnlyItsSpan) {
  const Bytes bytes = Data(kSize);
  uint64_t identity = 1;
  const auto save = [&](ToyTrainer& toy, const Storage& storage, size_t at) {
    const Tensor view =
        ValueOrDie(Tensor::View(storage, DType::kBFloat16, {500}, at));
    return ToyTrainer::Saved{
        ValueOrDie(toy.policy().Pack({view, identity}, stream())),
        std::make_shared<Bytes>(&bytes[at], &bytes[at + 1000])};
  };
  ToyTrainer one(stream(), Budget(0));
  Tape tape = {save(one, one.Make(bytes).storage(), 10'002)};
  FERRY_ASSERT_OK(one.policy().Settle(stream()));
  one.Backward(tape);
  EXPECT_EQ(one.stats().restored_bytes, 1024);

  // A later view outside that span takes the rest along. The next step knows.
  ToyTrainer two(stream(), Budget(0));
  for (int step = 0; step < 2; ++step) {
    Storage storage = two.Make(bytes).storage();
    ++identity;
    for (const size_t at : {10'002, 60'000, 4}) {
      tape.push_back(save(two, storage, at));
    }
    storage.Reset();
    FERRY_ASSERT_OK(two.policy().Settle(stream()));
    two.Backward(tape);
  }
  EXPECT_EQ(two.stats().offloaded_bytes, 1024 + 2 * kSize);
}

TEST_P(SavedTensorsTest, ViewsOfAnArenaMayBeWrittenOneAfterAnother) {
  for (const Compression compression :
       {Compression::kOff, Compression::kLossless}) {
    ToyTrainer toy(stream(), Budget(0, compression));
    for (int step = 0; step < 2; ++step) {
      Storage arena = toy.Make(Data(4 * kSize)).storage();
      Tape tape;
      for (const uint8_t part : {0, 3, 1, 2}) {
        const Tensor view = ValueOrDie(
            Tensor::View(arena, DType::kBFloat16, {kSize / 2}, part * kSize));
        FERRY_ASSERT_OK(stream().Fill(view.data(), part + 1, kSize));
        tape.push_back({ValueOrDie(toy.policy().Pack(view, stream())),
                        std::make_shared<Bytes>(kSize, std::byte(part + 1))});
      }
      arena.Reset();
      FERRY_ASSERT_OK(toy.policy().Settle(stream()));
      EXPECT_EQ(toy.stats().retained_bytes, 0);
      toy.Backward(tape);
    }
  }
}

TEST_P(SavedTensorsTest, TwoIdentitiesOfOneStorageDoNotKeepEachOther) {
  ToyTrainer toy(stream(), Budget(0));
  std::vector<SavedTensor> handles;
  {
    const Tensor tensor = toy.Make(Data(kSize));
    for (const uint64_t identity : {1, 2, 3}) {
      handles.push_back(
          ValueOrDie(toy.policy().Pack({tensor, identity}, stream())));
    }
  }
  FERRY_ASSERT_OK(toy.policy().Settle(stream()));
  EXPECT_EQ(toy.engine().allocator().stats().live_bytes, 0);
}

TEST_P(SavedTensorsTest, ALaterSaveCanPinAStorageDown) {
  ToyTrainer toy(stream(), Budget(0, Compression::kLossless));
  for (int step = 0; step < 3; ++step) {
    const auto bytes = std::make_shared<const Bytes>(Data(kSize));
    Tensor tensor = toy.Make(*bytes);
    Tape tape = {{ValueOrDie(toy.policy().Pack(tensor, stream())), bytes}};
    const SavedTensors::Scope scope(toy.policy(), "", Placement::kKeep);
    tape.push_back({ValueOrDie(toy.policy().Pack(tensor, stream())), bytes});
    tensor = Tensor();
    FERRY_ASSERT_OK(toy.policy().Settle(stream()));
    EXPECT_EQ(toy.stats().retained_bytes, kSize);
    toy.Backward(tape);
  }
  EXPECT_EQ(toy.stats().planned_steps, 2);
}

TEST_P(SavedTensorsTest, PlacedOffloadLeavesAgainAfterItsUse) {
  ToyTrainer toy(stream(), Budget(kUnlimited));
  const SavedTensors::Scope scope(toy.policy(), "", Placement::kOffload);
  const Tape tape = toy.Forward(10, kSize);
  for (size_t i = tape.size(); i-- > 0;) toy.Use(tape[i]);
  EXPECT_LE(toy.peak_memory(), 4 * kSize);
  FERRY_ASSERT_OK(toy.policy().Settle(stream()));
  EXPECT_EQ(toy.stats().retained_bytes, 0);
}

TEST_P(SavedTensorsTest, UnpackingAtOnceMakesNoRoundTrip) {
  ToyTrainer toy(stream(), Budget(0));
  Delay(stream());
  toy.Use(toy.Save(kSize));
  EXPECT_EQ(toy.stats().restored_bytes, 0);
}

TEST_P(SavedTensorsTest, WhatTheTrainerHoldsIsNotMovedAgain) {
  ToyTrainer toy(stream(), Budget(0));
  const Tensor held = toy.Make(Data(kSize));
  for (int step = 0; step < 5; ++step) {
    const SavedTensor saved = ValueOrDie(toy.policy().Pack(held, stream()));
    toy.Step(2, kSize);
    EXPECT_EQ(ValueOrDie(SavedTensors::Unpack(saved, stream())).data(),
              held.data());
  }
  EXPECT_EQ(toy.stats().cpu_copies, 1 + 5 * 2);

  // If the trainer lets go after all, the budget applies at the next call.
  const ToyTrainer::Saved let_go = toy.Save(kSize);
  FERRY_ASSERT_OK(toy.policy().Settle(stream()));
  EXPECT_EQ(toy.stats().retained_bytes, 0);
  toy.Use(let_go);
}

TEST_P(SavedTensorsTest, ANewStorageAtAnOldAddressIsANewStorage) {
  ToyTrainer toy(stream(), Budget(0));
  const Tensor memory = toy.Make(Data(kSize));
  Tape tape;
  for (const uint8_t value : {1, 2}) {
    FERRY_ASSERT_OK(stream().Fill(memory.data(), value, kSize));
    tape.push_back(
        {ValueOrDie(toy.policy().Pack(
             Tensor::Bytes(Storage::WrapDevice(memory.data(), kSize, stream())),
             stream())),
         std::make_shared<Bytes>(kSize, std::byte{value})});
    FERRY_ASSERT_OK(toy.policy().Settle(stream()));
  }
  EXPECT_EQ(toy.stats().live_bytes, 2 * kSize);
  toy.Backward(tape);
}

TEST_P(SavedTensorsTest, AChangeAfterSavingIsAnErrorAtEveryBudget) {
  for (const size_t budget : {size_t{0}, kUnlimited}) {
    ToyTrainer toy(stream(), Budget(budget));
    Tensor tensor = toy.Make(Data(kSize));
    const SavedTensor saved = ValueOrDie(toy.policy().Pack(tensor, stream()));
    tensor.storage().MarkModified();
    tensor = Tensor();
    toy.Step(2, kSize);
    FERRY_EXPECT_ERROR(SavedTensors::Unpack(saved, stream()),
                       kFailedPrecondition, "modified before backward");
  }
}

TEST_P(SavedTensorsTest, ResidentEmptyAndHostTensorsPassThrough) {
  ToyTrainer toy(stream(), Budget(0));
  const Tensor weight = toy.Make(Data(kSize));
  toy.policy().RegisterResident(weight.storage());
  for (const Tensor& tensor :
       {weight, Tensor(),
        Tensor::Bytes(ValueOrDie(Storage::AllocatePageable(9)))}) {
    const SavedTensor saved = ValueOrDie(toy.policy().Pack(tensor, stream()));
    EXPECT_EQ(ValueOrDie(SavedTensors::Unpack(saved, stream())).data(),
              tensor.data());
  }
  EXPECT_EQ(toy.stats().resident_hits, 1);
  EXPECT_EQ(toy.stats().passed_through, 2);
  EXPECT_EQ(toy.stats().peak_live_bytes, 0);
  toy.policy().UnregisterResident(weight.storage());
  FERRY_ASSERT_OK(toy.policy().Pack(weight, stream()));
  EXPECT_EQ(toy.stats().peak_live_bytes, kSize);
}

TEST_P(SavedTensorsTest, DroppedGraphsAndUnusedBranchesLeaveNothingBehind) {
  ToyTrainer toy(stream(), Budget(2 * kSize));
  for (int step = 0; step < 100; ++step) {
    Tape tape = toy.Forward(5, kSize);
    if (step % 3 == 0) toy.Use(tape[step % 5]);
    if (step % 10 == 0) toy.Verify();
  }
  EXPECT_EQ(toy.stats().live_bytes, 0);
  EXPECT_EQ(toy.engine().allocator().stats().live_bytes, 0);
  EXPECT_EQ(toy.engine().pinned_pool().stats().live_bytes, 0);
}

TEST_P(SavedTensorsTest, InterleavedMicroBatchesStayWithinTheBudget) {
  ToyTrainer toy(stream(), Budget(5 * kSize));
  SavedTensors::Stats before;
  for (int step = 0; step < 3; ++step) {
    before = toy.stats();
    Tape first = toy.Forward(4, kSize);
    Tape second = toy.Forward(4, kSize);
    toy.Backward(first);
    Tape third = toy.Forward(4, kSize);
    toy.Use(second.back());
    toy.Use(toy.Save(kSize));  // Saving during backward.
    toy.Backward(second);
    toy.Backward(third);
  }
  EXPECT_LE(toy.peak_memory(), 7 * kSize);
  // Once learned, nothing is fetched twice, or late.
  const SavedTensors::Stats after = toy.stats();
  EXPECT_EQ(after.demand_fetches, before.demand_fetches);
  EXPECT_EQ(after.restored_bytes - before.restored_bytes,
            after.offloaded_bytes - before.offloaded_bytes);
}

TEST_P(SavedTensorsTest, ARetainedGraphCanBeUsedAgainWithinTheBudget) {
  for (const Compression compression :
       {Compression::kOff, Compression::kLossless}) {
    ToyTrainer toy(stream(), Budget(2 * kSize, compression));
    const Tape tape = toy.Forward(8, kSize);
    for (int pass = 0; pass < 3; ++pass) {
      for (size_t i = tape.size(); i-- > 0;) toy.Use(tape[i]);
    }
    EXPECT_LE(toy.peak_memory(), 5 * kSize);
    EXPECT_LE(toy.stats().cpu_copies, 8);
  }
}

TEST_P(SavedTensorsTest, ChangingShapesPinNothingAfterTheLargest) {
  ToyTrainer toy(stream(), Budget(4 * kSize));
  toy.Step(12, 4 * kSize);
  const uint64_t slabs = toy.engine().pinned_pool().stats().slabs_pinned;
  std::mt19937 random(1);
  for (int step = 0; step < 20; ++step) {
    toy.Step(12, 2 * (1 + random() % (2 * kSize)));
    toy.Verify();
  }
  EXPECT_EQ(toy.engine().pinned_pool().stats().slabs_pinned, slabs);
  EXPECT_LE(toy.peak_memory(), 12 * kSize);
  EXPECT_EQ(toy.stats().planned_steps, 20);
}

TEST_P(SavedTensorsTest, AtThePinnedLimitItExplainsAndStillWorks) {
  ToyTrainer toy(stream(), Budget(kSize), 3 * kSize);
  Tape tape = toy.Forward(4, kSize);
  const auto refused = toy.policy().Pack(toy.Make(Data(kSize)), stream());
  FERRY_EXPECT_ERROR(refused, kResourceExhausted,
                     "64.00 KiB of pinned memory are needed");
  FERRY_EXPECT_ERROR(refused, kResourceExhausted,
                     "raise pinned_pool.limit or saved_tensors.device_budget");
  EXPECT_EQ(toy.stats().live_bytes, 4 * kSize);
  toy.Backward(tape);
  // The next steps reuse blocks that are still in flight.
  Delay(stream());
  for (int step = 0; step < 3; ++step) toy.Step(4, kSize);
}

TEST_P(SavedTensorsTest, ScopesRulesAndMinSizePlaceTensors) {
  SavedTensors::Options options = Budget(0);
  options.min_size = 2 * kKiB;
  options.rules = {{"atten*", Placement::kKeep}, {"a/b", Placement::kExclude}};
  ToyTrainer toy(stream(), options);
  Tape tape = {toy.Save(kKiB)};
  {
    const SavedTensors::Scope outer(toy.policy(), "a");
    tape.push_back(toy.Save(4 * kKiB));
    {
      const SavedTensors::Scope inner(toy.policy(), "b");
      tape.push_back(toy.Save(8 * kKiB));
    }
    const SavedTensors::Scope inner(toy.policy(), "attention");
    tape.push_back(toy.Save(16 * kKiB));
    std::thread([&] { tape.push_back(toy.Save(32 * kKiB)); }).join();
    const SavedTensors::Scope forced(toy.policy(), "", Placement::kOffload);
    tape.push_back(toy.Save(64 * kKiB));
  }
  FERRY_ASSERT_OK(toy.policy().Settle(stream()));
  EXPECT_EQ(toy.stats().retained_bytes, (1 + 16) * kKiB);
  EXPECT_EQ(toy.stats().host_bytes, (4 + 32 + 64) * kKiB);
  EXPECT_EQ(toy.stats().passed_through, 1);
  toy.Backward(tape);
  options.rules = {{"", Placement::kKeep}};
  FERRY_EXPECT_ERROR(SavedTensors::Create(toy.engine(), options),
                     kInvalidArgument, "rules[0] has no tag");
}

TEST_P(SavedTensorsTest, PlacedOffloadMovesWithoutABudgetAndIsFetchedAhead) {
  ToyTrainer toy(stream(), Budget(kUnlimited));
  const SavedTensors::Scope scope(toy.policy(), "", Placement::kOffload);
  toy.Step(10, kSize);
  EXPECT_LE(toy.peak_memory(), 3 * kSize);
  EXPECT_EQ(toy.stats().demand_fetches, 1);
  EXPECT_EQ(toy.stats().prefetches, 9);
}

TEST_P(SavedTensorsTest, HandlesOutliveThePolicyAndTheEngine) {
  std::optional<ToyTrainer> first(std::in_place, stream(), Budget(0));
  Delay(stream());
  Tape tape = first->Forward(3, kSize);
  first.reset();
  ToyTrainer(stream(), Budget(0)).Backward(tape);
}

TEST_P(SavedTensorsTest, ThreadsShareOnePolicy) {
  ToyTrainer owner(stream(), Budget(3 * kSize, Compression::kLossless));
  const auto train = [&](uint64_t seed) {
    const auto own = NewStream();
    ToyTrainer toy(*own, Budget(0));
    const auto bytes = std::make_shared<const Bytes>(Data(kSize, seed));
    for (int step = 0; step < 5; ++step) {
      Tape tape(6);
      for (ToyTrainer::Saved& saved : tape) {
        saved = {ValueOrDie(owner.policy().Pack(toy.Make(*bytes), *own)),
                 bytes};
      }
      toy.Backward(tape);
    }
  };
  std::thread other(train, 1);
  train(2);
  other.join();
  EXPECT_LE(owner.stats().peak_device_bytes, 3 * kSize);
  EXPECT_EQ(owner.stats().live_bytes, 0);
}

TEST_P(SavedTensorsTest, UnderCaptureOnlyMovingIsRefused) {
  if (device().kind() == DeviceKind::kHost) GTEST_SKIP() << "no capture";
  ToyTrainer roomy(stream(), Budget(kSize));
  ToyTrainer tight(stream(), Budget(0));
  const Tensor tensor = roomy.Make(Data(kSize));
  FERRY_EXPECT_OK(CaptureGraph(stream(), [&] {
    const SavedTensor saved = ValueOrDie(roomy.policy().Pack(tensor, stream()));
    FERRY_EXPECT_OK(SavedTensors::Unpack(saved, stream()));
    FERRY_EXPECT_ERROR(tight.policy().Pack(tensor, stream()),
                       kFailedPrecondition, "cannot be captured");
  }));
  tight.Step(2, kSize);
}

FERRY_INSTANTIATE_DEVICE_TESTS(SavedTensorsTest);

}  // namespace
}  // namespace ferry::testing
