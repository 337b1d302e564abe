// The comparison of recomputed tensors with the saved ones, on every back end.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/recompute/checksum.h"
#include "ferry/autograd_hooks/recompute/checksum_word.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/tests/autograd_hooks/toy_trainer.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/sim_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using internal::Checksum;
using Data = std::vector<uint8_t>;

constexpr size_t kSize = 4 * kKiB;

class RecipeChecksTest : public DeviceTest {
 protected:
  uint64_t Sum(const Tensor& tensor) {
    const Checksum checksum =
        ValueOrDie(Checksum::Take(tensor, *engine_, stream()));
    FERRY_EXPECT_OK(checksum.done().Synchronize());
    return ValueOrDie(checksum.Read());
  }

  // Saves `first` as the result of a recipe that gives `again`, and uses it.
  void Recompute(ToyTrainer& toy, const Data& first, const Data& again) {
    const auto function =
        [&](absl::Span<const Tensor>,
            Stream& on) -> absl::StatusOr<std::vector<Tensor>> {
      return std::vector{Upload(*engine_, on, again)};
    };
    const Recipe recipe =
        ValueOrDie(toy.policy().Declare({}, function, stream()));
    const Tensor result = Upload(*engine_, stream(), first);
    FERRY_ASSERT_OK(recipe.Produces(0, result));
    const SavedTensor saved = ValueOrDie(toy.policy().Pack(result, stream()));
    Delay(stream());
    FERRY_ASSERT_OK(SavedTensors::Unpack(saved, stream()));
  }

  const std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
};

TEST_P(RecipeChecksTest, AChecksumIsTheSumOverItsWordsAtAnyAddress) {
  // On a GPU, the last size takes the kernel through each of its loops.
  const size_t large =
      device().kind() == DeviceKind::kCuda ? 11 * kMiB : 40 * kKiB;
  for (const size_t size : {size_t{1}, size_t{8}, size_t{1001}, large + 5}) {
    const Data data = SeededBytes(size + 8, size);
    const Storage storage = Upload(*engine_, stream(), data).storage();
    for (const size_t offset : {0, 3, 8}) {
      uint64_t expected = 0;
      for (size_t i = 0; 8 * i < size; ++i) {
        expected += internal::ChecksumTerm(
            internal::UnalignedWord(data.data() + offset, size, i), i);
      }
      EXPECT_EQ(
          Sum(ValueOrDie(Tensor::View(storage, DType::kBytes,
                                      {static_cast<int64_t>(size)}, offset))),
          expected)
          << size << " bytes at " << offset;
    }
  }
}

TEST_P(RecipeChecksTest, TheGapsOfAViewDoNotCount) {
  const Layout layout = ValueOrDie(Layout::Strided(DType::kBytes, {3}, {2}));
  const auto sum = [&](const Data& data) {
    return Sum(ValueOrDie(
        Tensor::View(Upload(*engine_, stream(), data).storage(), layout)));
  };
  EXPECT_EQ(sum({1, 0, 2, 0, 3}), sum({1, 9, 2, 9, 3}));
  EXPECT_NE(sum({1, 0, 2, 0, 3}), sum({1, 0, 2, 0, 4}));
}

TEST_P(RecipeChecksTest, OneBitOrAnotherOrderIsReportedOnce) {
  const Data first = SeededBytes(kSize, 1);
  Data flipped = first;
  flipped.back() ^= 1;
  Data rotated = first;
  std::ranges::rotate(rotated, rotated.begin() + 8);
  ToyTrainer toy(stream(), Budget(kUnlimited));
  for (const Data& again : {flipped, rotated}) {
    Recompute(toy, first, again);
    FERRY_EXPECT_ERROR(toy.policy().CheckRecomputed(), kDataLoss,
                       "not deterministic");
    Recompute(toy, first, first);
    FERRY_EXPECT_OK(toy.policy().CheckRecomputed());
  }
}

TEST_P(RecipeChecksTest, ATrainerThatNeverAsksIsToldByALaterCall) {
  ToyTrainer toy(stream(), Budget(kUnlimited));
  Recompute(toy, SeededBytes(kSize, 1), SeededBytes(kSize, 2));
  FERRY_ASSERT_OK(stream().Synchronize());
  FERRY_EXPECT_ERROR(toy.policy().Settle(stream()), kDataLoss, "differs");
}

FERRY_INSTANTIATE_DEVICE_TESTS(RecipeChecksTest);

TEST(ChecksumOrderingTest, NothingIsReusedUnderAChecksumEvenIfACallFails) {
  uint64_t call = 1;
  for (bool failed = true; failed; ++call) {
    const auto sim = SimDevice::Create();
    const auto owner = ValueOrDie(sim->CreateStream());
    const auto reader = ValueOrDie(sim->CreateStream());
    const auto engine = MakeEngine(*sim);
    {
      const Tensor tensor = ValueOrDie(
          engine->allocator().AllocateTensor(DType::kBytes, {kSize}, *owner));
      FERRY_ASSERT_OK(reader->WaitFor(*owner));
      sim->Delay(*reader);
      sim->FailCall(call);
      const bool taken = Checksum::Take(tensor, *engine, *reader).ok();
      failed = sim->counters().injected_faults > 0;
      sim->FailCall(0);
      EXPECT_EQ(taken, !failed);
    }
    const Storage next = ValueOrDie(engine->pinned_pool().Allocate(8));
    FERRY_EXPECT_OK(owner->Fill(next.data(), 0, next.size()));
    FERRY_EXPECT_OK(sim->SynchronizeAll());
    EXPECT_TRUE(sim->races().empty()) << "call " << call;
  }
  EXPECT_GT(call, 3);
}

}  // namespace
}  // namespace ferry::testing
