#include "ferry/memory/residency/weight_streamer.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "ferry/memory/residency/residency.h"
#include "ferry/tests/memory/codec/samples.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using Bytes = std::vector<uint8_t>;

constexpr size_t kLayers = 6;
constexpr size_t kWeightSize = 4096;
constexpr size_t kBiasSize = 256;
constexpr size_t kLayerSize = kWeightSize + kBiasSize;

std::string Name(size_t layer, const std::string& leaf = ".w") {
  return "layers." + std::to_string(layer) + leaf;
}

class WeightStreamerTest : public DeviceTest {
 protected:
  WeightStreamerTest() {
    for (size_t i = 0; i < kLayers; ++i) {
      FERRY_EXPECT_OK(tree_->Add(Name(i), Seeded(kWeightSize, i)));
      FERRY_EXPECT_OK(tree_->Add(Name(i, ".b"), Seeded(kBiasSize, i)));
      groups_.push_back({{Name(i, "")}});
    }
  }

  Tensor Seeded(size_t size, uint64_t seed) {
    return Upload(*engine_, stream(), SeededBytes(size, seed));
  }
  Bytes Read(const Tensor& tensor) {
    return Download(*engine_, stream(), tensor);
  }
  std::unique_ptr<WeightStreamer> Open(size_t budget) {
    return ValueOrDie(
        WeightStreamer::Create(*tree_, groups_, {budget}, stream()));
  }

  // Queues a slow kernel that copies the weight, and returns the copy.
  Tensor Visit(WeightStreamer& streamer, size_t group, Pass pass,
               const std::string& name) {
    FERRY_EXPECT_OK(streamer.Acquire(group, pass, stream()));
    const Tensor weight = ValueOrDie(streamer.Get(name));
    Tensor seen = Tensor::Bytes(
        ValueOrDie(engine_->allocator().Allocate(weight.nbytes(), stream())));
    Delay(stream(), 200);
    FERRY_EXPECT_OK(stream().Copy({seen.data(), weight.data(), seen.nbytes()}));
    FERRY_EXPECT_OK(streamer.Release(group, stream()));
    return seen;
  }

  // Fills the weight with `value` under a hold of its own.
  void Change(WeightStreamer& streamer, size_t group, const std::string& name,
              uint8_t value) {
    FERRY_ASSERT_OK(streamer.Acquire(group, Pass::kBackward, stream()));
    const Tensor weight = ValueOrDie(streamer.Get(name));
    Delay(stream(), 200);
    FERRY_ASSERT_OK(stream().Fill(weight.data(), value, weight.nbytes()));
    FERRY_ASSERT_OK(streamer.MarkChanged(name));
    FERRY_ASSERT_OK(streamer.Release(group, stream()));
  }

  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
  std::unique_ptr<Residency> residency_ =
      ValueOrDie(Residency::Create(*engine_, {2 * kLayerSize}));
  std::unique_ptr<WeightTree> tree_ = residency_->NewTree();
  std::vector<WeightGroup> groups_;
};

TEST_P(WeightStreamerTest, EveryBudgetGivesTheRightBytesInBothPasses) {
  for (const size_t slots : {1, 2, 3, 4, 6}) {
    SCOPED_TRACE(slots);
    const ResidencyStats before = residency_->stats();
    const auto streamer = Open(slots * kLayerSize + 100);
    EXPECT_EQ(streamer->num_slots(), slots);
    EXPECT_EQ(engine_->allocator().stats().live_bytes, slots * kLayerSize);
    std::vector<size_t> order;
    std::vector<Tensor> seen;
    for (size_t i = 0; i < 4 * kLayers; ++i) {
      const bool forward = i / kLayers % 2 == 0;
      const size_t layer = forward ? i % kLayers : kLayers - 1 - i % kLayers;
      order.push_back(layer);
      seen.push_back(Visit(*streamer, layer,
                           forward ? Pass::kForward : Pass::kBackward,
                           Name(layer)));
    }
    for (size_t i = 0; i < seen.size(); ++i) {
      ASSERT_EQ(Read(seen[i]), SeededBytes(kWeightSize, order[i])) << i;
    }
    const ResidencyStats after = residency_->stats();
    EXPECT_EQ(after.demand_fetches - before.demand_fetches, 1);
    // The groups at either end stay for the pass that starts there.
    EXPECT_EQ(after.fetched_bytes - before.fetched_bytes,
              (slots + 4 * (kLayers - slots)) * kLayerSize);
    EXPECT_EQ(after.written_back_bytes, 0);
  }
  EXPECT_EQ(residency_->stats().device_bytes, 0);
  EXPECT_EQ(residency_->stats().peak_device_bytes, kLayers * kLayerSize);
}

TEST_P(WeightStreamerTest, AnOptimizersPassWastesNoFetch) {
  const auto streamer = Open(2 * kLayerSize);
  const auto step = [&] {
    for (const Pass pass : {Pass::kForward, Pass::kBackward, Pass::kForward}) {
      for (size_t i = 0; i < kLayers; ++i) {
        const size_t layer = pass == Pass::kForward ? i : kLayers - 1 - i;
        Visit(*streamer, layer, pass, Name(layer));
      }
    }
    return residency_->stats();
  };
  step();
  const ResidencyStats before = step();
  const ResidencyStats after = step();
  EXPECT_EQ(after.demand_fetches, before.demand_fetches);
  EXPECT_EQ(after.fetched_bytes - before.fetched_bytes,
            (3 * kLayers - 2 * streamer->num_slots()) * kLayerSize);
}

TEST_P(WeightStreamerTest, OnlyChangedWeightsAreWrittenBack) {
  const auto streamer =
      ValueOrDie(residency_->NewStreamer(*tree_, groups_, stream()));
  Change(*streamer, 2, Name(2, ".b"), 7);
  Visit(*streamer, 4, Pass::kForward, Name(4));
  EXPECT_EQ(Read(Visit(*streamer, 2, Pass::kForward, Name(2, ".b"))),
            Bytes(kBiasSize, 7));
  EXPECT_EQ(residency_->stats().written_back_bytes, kBiasSize);
  FERRY_ASSERT_OK(streamer->Close());
  FERRY_EXPECT_OK(streamer->Close());
  EXPECT_EQ(Read(ValueOrDie(tree_->Get(Name(2, ".b")))), Bytes(kBiasSize, 7));
  EXPECT_EQ(Read(ValueOrDie(tree_->Get(Name(2)))), SeededBytes(kWeightSize, 2));
}

TEST_P(WeightStreamerTest, AWeightTiedAcrossGroupsHasOneCopy) {
  {
    const Tensor tied = Seeded(512, 99);
    FERRY_ASSERT_OK(tree_->Add(Name(0, ".tied"), tied));
    FERRY_ASSERT_OK(tree_->Add(Name(5, ".tied"), tied));
  }
  auto streamer = Open(2 * kLayerSize + 512);
  EXPECT_EQ(streamer->device_bytes(), 2 * kLayerSize + 512);
  EXPECT_EQ(streamer->device_storages().size(), 3);
  EXPECT_EQ(streamer->num_groups(), kLayers);
  EXPECT_EQ(Read(Visit(*streamer, 5, Pass::kForward, Name(5, ".tied"))),
            SeededBytes(512, 99));
  Change(*streamer, 0, Name(0, ".tied"), 3);
  Change(*streamer, 5, Name(5, ".tied"), 4);
  FERRY_ASSERT_OK(streamer->Evict());
  EXPECT_EQ(Read(Visit(*streamer, 0, Pass::kForward, Name(0, ".tied"))),
            Bytes(512, 4));
  streamer.reset();
  EXPECT_EQ(ValueOrDie(tree_->Get(Name(0, ".tied"))).data(),
            ValueOrDie(tree_->Get(Name(5, ".tied"))).data());
}

TEST_P(WeightStreamerTest, StreamsCompositesCutFromOneFlatStorage) {
  const Storage flat = Upload(*engine_, stream(), Bytes{1, 2, 3, 4}).storage();
  const auto byte = [&](size_t i) {
    return ValueOrDie(Tensor::View(flat, DType::kBytes, {1}, i));
  };
  FERRY_ASSERT_OK(tree_->AddComposite("a", {{"x", byte(0)}, {"y", byte(1)}}));
  FERRY_ASSERT_OK(tree_->AddComposite("b", {{"x", byte(2)}, {"y", byte(3)}}));
  groups_ = {{{"a"}}, {{"b"}}, {}};
  const auto streamer = Open(4);
  tree_.reset();
  for (const size_t group : {1, 0}) {
    FERRY_ASSERT_OK(streamer->Acquire(group, Pass::kBackward, stream()));
    EXPECT_EQ(Read(ValueOrDie(streamer->Get(group == 0 ? "a" : "b", "y"))),
              Bytes{static_cast<uint8_t>(2 * group + 2)});
    FERRY_ASSERT_OK(streamer->Release(group, stream()));
  }
  FERRY_EXPECT_OK(streamer->Acquire(2, Pass::kForward, stream()));
}

TEST_P(WeightStreamerTest, WhatIsNotResidentIsAnError) {
  FERRY_EXPECT_ERROR(WeightStreamer::Create(*tree_, groups_, {100}, stream()),
                     kInvalidArgument, "device_budget");
  FERRY_EXPECT_OK(tree_->GetResident(Name(0)));
  const auto streamer = Open(2 * kLayerSize);
  FERRY_ASSERT_OK(streamer->Acquire(0, Pass::kForward, stream()));
  FERRY_EXPECT_ERROR(streamer->Get(Name(1)), kFailedPrecondition,
                     "acquire group 1");
  FERRY_EXPECT_ERROR(streamer->MarkChanged(Name(1)), kFailedPrecondition,
                     "not resident");
  FERRY_EXPECT_ERROR(streamer->Get("nothing"), kNotFound, "no streamed group");
  FERRY_EXPECT_ERROR(streamer->Acquire(2, Pass::kForward, stream()),
                     kFailedPrecondition, "group 0 is held");
  FERRY_EXPECT_ERROR(streamer->Acquire(6, Pass::kForward, stream()),
                     kOutOfRange, "the last is 5");
  FERRY_EXPECT_ERROR(streamer->Release(1, stream()), kFailedPrecondition,
                     "not held");
  FERRY_EXPECT_ERROR(streamer->Evict(), kFailedPrecondition, "held");
  FERRY_EXPECT_ERROR(tree_->Get(Name(0)), kFailedPrecondition, "streamed");
  FERRY_EXPECT_ERROR(tree_->Free(""), kFailedPrecondition, "streamed");
  FERRY_EXPECT_ERROR(tree_->Zero(""), kFailedPrecondition, "streamed");
  FERRY_EXPECT_ERROR(WeightStreamer::Create(*tree_, groups_, {}, stream()),
                     kFailedPrecondition, "streamed");
  FERRY_ASSERT_OK(streamer->Close());
  FERRY_EXPECT_ERROR(streamer->Get(Name(0)), kFailedPrecondition, "closed");
}

TEST_P(WeightStreamerTest, CompressedWeightsCrossInFewerBytesUntilTheyChange) {
  constexpr DType kType = DType::kBFloat16;
  constexpr size_t kSize = 300'002;
  std::vector<Bytes> expected;
  for (size_t i = 0; i < kLayers; ++i) {
    const auto data = MakeData(
        kType, i == 3 ? Pattern::kNoise : Pattern::kGaussian, kSize, i + 1);
    std::memcpy(expected.emplace_back(kSize).data(), data.data(), kSize);
    FERRY_ASSERT_OK(tree_->Add(Name(i, ".big"),
                               Upload(*engine_, stream(), expected[i], kType)));
  }
  const auto streamer = Open(2 * (kLayerSize + kSize + 256));
  const auto uploaded_by_a_pass = [&] {
    const uint64_t before = engine_->stats().upload.bulk_bytes;
    std::vector<Tensor> seen;
    seen.reserve(kLayers);
    for (size_t i = 0; i < kLayers; ++i) {
      seen.push_back(Visit(*streamer, i, Pass::kForward, Name(i, ".big")));
    }
    for (size_t i = 0; i < kLayers; ++i) EXPECT_EQ(Read(seen[i]), expected[i]);
    return engine_->stats().upload.bulk_bytes - before;
  };
  uploaded_by_a_pass();
  uploaded_by_a_pass();
  const uint64_t plain = uploaded_by_a_pass();
  for (size_t i = 0; i < kLayers; ++i) {
    FERRY_ASSERT_OK(streamer->Compress(Name(i, ".big")));
  }
  EXPECT_LT(uploaded_by_a_pass(), plain * 4 / 5);
  EXPECT_EQ(streamer->device_bytes(), residency_->stats().device_bytes);

  Change(*streamer, 2, Name(2, ".big"), 7);
  std::ranges::fill(expected[2], 7);
  const auto write_home = [&](size_t layer) {
    const Tensor home = ValueOrDie(streamer->Locate(Name(layer, ".big"))).host;
    std::memset(home.data(), 9, kSize);
    std::ranges::fill(expected[layer], 9);
  };
  FERRY_ASSERT_OK(streamer->UseHome(Name(4, ".big"), true, nullptr));
  write_home(4);
  uploaded_by_a_pass();
  uploaded_by_a_pass();
  FERRY_ASSERT_OK(streamer->Evict());
  write_home(5);
  uploaded_by_a_pass();

  FERRY_ASSERT_OK(streamer->Acquire(0, Pass::kForward, stream()));
  FERRY_EXPECT_ERROR(streamer->Compress(Name(0)), kFailedPrecondition, "held");
  FERRY_ASSERT_OK(streamer->Close());
  EXPECT_EQ(residency_->stats().device_bytes, 0);
}

FERRY_INSTANTIATE_DEVICE_TESTS(WeightStreamerTest);

}  // namespace
}  // namespace ferry::testing
