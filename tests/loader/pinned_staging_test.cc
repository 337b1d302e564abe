#include "ferry/loader/pinned_staging.h"

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <thread>
#include <utility>
#include <vector>

#include "ferry/memory/base/byte_size.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

template <typename T = int32_t>
std::vector<T> Count(size_t size, int first) {
  std::vector<T> values(size);
  std::iota(values.begin(), values.end(), first);
  return values;
}

class PinnedStagingTest : public DeviceTest {
 protected:
  std::unique_ptr<PinnedStaging> Make(int slots, size_t elements = 1000) {
    return ValueOrDie(PinnedStaging::Create(
        *engine_, {.slots = slots,
                   .fields = {{"a", DType::kInt32, elements},
                              {"b", DType::kInt64, elements},
                              {"c", DType::kUInt8, 10}}}));
  }

  template <typename T = int32_t>
  std::vector<T> Read(const Tensor& tensor) {
    return Download<T>(*engine_, stream(), tensor);
  }

  Tensor OnDevice(const std::vector<int32_t>& values) {
    return Upload(*engine_, stream(), values, DType::kInt32);
  }

  std::shared_ptr<TransferEngine> engine_ =
      MakeEngine(device(), {.express_limit = 64 * kKiB});
};

TEST_P(PinnedStagingTest, UploadsFieldsInAnyOrderWithOneTransfer) {
  const auto staging = Make(2);
  std::vector<int32_t> a = Count(6, 1);
  const std::vector<int64_t> b = Count<int64_t>(1000, -5);
  FERRY_ASSERT_OK_AND_ASSIGN(
      const Batch batch,
      staging->Upload(
          {HostField::Of("b", b), {"a", DType::kInt32, a.data(), {2, 3}}},
          stream()));
  a.assign(6, 0);

  EXPECT_EQ(engine_->stats().upload.transfers, 1);
  EXPECT_EQ(engine_->allocator().stats().allocations, 1);
  EXPECT_EQ(staging->stats().uploaded_bytes, 24 + 8000);
  EXPECT_EQ(batch[0].layout().ToString(), "int32[2, 3]");
  EXPECT_EQ(batch[2].layout().ToString(), "uint8[0]");
  EXPECT_EQ(Read(batch[0]), Count(6, 1));
  EXPECT_EQ(Read<int64_t>(ValueOrDie(batch.Get("b"))), b);
  FERRY_EXPECT_ERROR(batch.Get("d"), kNotFound, R"("a", "b", "c")");
}

TEST_P(PinnedStagingTest, FillsInPlaceAndCutsToLength) {
  const auto staging = Make(1);
  FERRY_ASSERT_OK_AND_ASSIGN(PinnedStaging::Slot slot, staging->Acquire());
  FERRY_ASSERT_OK_AND_ASSIGN(const auto a, slot.Resize<int32_t>("a", {1000}));
  FERRY_ASSERT_OK_AND_ASSIGN(const auto c, slot.Resize<uint8_t>("c", {}));
  std::iota(a.begin(), a.end(), 7);
  c[0] = 42;
  FERRY_ASSERT_OK(slot.Resize<int32_t>("a", {33}));
  FERRY_ASSERT_OK(slot.Resize<int64_t>("b", {0, 4}));
  FERRY_ASSERT_OK_AND_ASSIGN(const Batch batch,
                             staging->Submit(std::move(slot), stream()));
  EXPECT_EQ(Read(batch[0]), Count(33, 7));
  EXPECT_EQ(batch[1].layout().ToString(), "int64[0, 4]");
  EXPECT_EQ(Read<uint8_t>(batch[2]), std::vector<uint8_t>{42});
}

TEST_P(PinnedStagingTest, MoreBatchesThanSlotsArriveIntactOnAStalledStream) {
  // A plain copy, a kernel and the bulk path.
  for (const size_t size : {100, 10000, 20000}) {
    const auto staging = Make(3, size + 10);
    Delay(stream());
    std::vector<Batch> batches;
    batches.reserve(10);
    for (int i = 0; i < 10; ++i) {
      batches.push_back(ValueOrDie(
          staging->Upload({HostField::Of("a", Count(size + i, i))}, stream())));
    }
    for (int i = 0; i < 10; ++i) {
      EXPECT_EQ(Read(batches[i][0]), Count(size + i, i));
    }
    EXPECT_EQ(staging->stats().slots_replaced, 0);
  }
  EXPECT_GT(engine_->stats().upload.bulk_bytes, 10 * 80000);
}

TEST_P(PinnedStagingTest, ABadThirdFieldIsNamedAndCostsNoSlot) {
  const auto staging = Make(1);
  const std::vector<int32_t> a = Count(4, 0);
  const std::vector<int64_t> b(4);
  const auto upload = [&](const HostField& third) {
    return staging->Upload(
        {HostField::Of("a", a), HostField::Of("b", b), third}, stream());
  };
  FERRY_EXPECT_ERROR(upload(HostField::Of("c", std::vector<uint8_t>(11))),
                     kInvalidArgument,
                     "field \"c\" has 11 elements, but its slot holds 10; "
                     "raise loader.fields.max_elements");
  FERRY_EXPECT_ERROR(upload(HostField::Of("c", a)), kInvalidArgument,
                     "field \"c\" is int32, but its slot holds uint8");
  FERRY_EXPECT_ERROR(upload(HostField::Of("d", a)), kNotFound, "\"d\"");
  FERRY_EXPECT_ERROR(upload(HostField::Of("a", a)), kInvalidArgument, "twice");
  FERRY_EXPECT_ERROR(upload({"c", DType::kUInt8, nullptr, {3}}),
                     kInvalidArgument, "null");
  FERRY_EXPECT_ERROR(upload({"c", DType::kUInt8, a.data(), {-1}}),
                     kInvalidArgument, "field \"c\"");
  EXPECT_EQ(engine_->stats().upload.transfers, 0);
  EXPECT_EQ(staging->stats().batches, 0);
  FERRY_EXPECT_OK(upload(HostField::Of("c", std::vector<uint8_t>(10))));
}

TEST_P(PinnedStagingTest, WritesTheStartOfAFixedAddress) {
  const auto staging = Make(2);
  const Tensor fixed = OnDevice({-1, -1, -1, -1, -1});
  const Tensor inner =
      ValueOrDie(Tensor::View(fixed.storage(), DType::kInt32, {4}, 4));
  const std::vector<int64_t> b = {8, 9};
  FERRY_ASSERT_OK_AND_ASSIGN(
      const Batch batch,
      staging->Upload({HostField::Of("a", Count(3, 1)), HostField::Of("b", b)},
                      stream(), {{"a", inner}}));
  EXPECT_EQ(batch[0].data(), inner.data());
  EXPECT_EQ(Read(fixed), (std::vector<int32_t>{-1, 1, 2, 3, -1}));
  EXPECT_EQ(Read<int64_t>(batch[1]), b);
}

TEST_P(PinnedStagingTest, ABadDestinationLeavesTheSlotWithTheCaller) {
  const auto staging = Make(1);
  FERRY_ASSERT_OK_AND_ASSIGN(PinnedStaging::Slot slot, staging->Acquire());
  ValueOrDie(slot.Resize<int32_t>("a", {2}))[1] = 5;
  FERRY_ASSERT_OK(slot.Resize<int64_t>("b", {1}));
  const auto submit = [&](absl::Span<const Destination> into) {
    return staging->Submit(std::move(slot), stream(), into);
  };
  const Tensor good = OnDevice({0, 0});
  const Tensor alias =
      ValueOrDie(Tensor::View(good.storage(), DType::kInt64, {1}));
  FERRY_EXPECT_ERROR(submit({{"a", OnDevice({0})}}), kInvalidArgument,
                     "at least 2 elements");
  FERRY_EXPECT_ERROR(submit({{"b", good}}), kInvalidArgument,
                     "contiguous int64");
  FERRY_EXPECT_ERROR(submit({{"a", slot.host()[0]}}), kInvalidArgument,
                     "must be memory of");
  FERRY_EXPECT_ERROR(submit({{"a", good}, {"b", alias}}), kInvalidArgument,
                     "overlaps");
  FERRY_EXPECT_ERROR(submit({{"a", good}, {"a", good}}), kInvalidArgument,
                     "twice");
  FERRY_ASSERT_OK(submit({{"a", good}}));
  EXPECT_EQ(Read(good)[1], 5);
  FERRY_EXPECT_ERROR(submit({}), kInvalidArgument, "already been submitted");
}

TEST_P(PinnedStagingTest, AHeldHostCopyIsNeverRewritten) {
  const auto staging = Make(1);
  FERRY_ASSERT_OK_AND_ASSIGN(PinnedStaging::Slot slot, staging->Acquire());
  ValueOrDie(slot.Resize<int32_t>("a", {1}))[0] = 77;
  const Batch host = slot.host();
  FERRY_ASSERT_OK(staging->Submit(std::move(slot), stream()));
  for (int i = 0; i < 3; ++i) {
    FERRY_ASSERT_OK(
        staging->Upload({HostField::Of("a", Count(9, i))}, stream()));
  }
  EXPECT_EQ(*host[0].data<int32_t>(), 77);
  EXPECT_EQ(staging->stats().slots_replaced, 1);
}

TEST_P(PinnedStagingTest, AskingForMoreSlotsThanThereAreFailsInsteadOfHanging) {
  const auto staging = Make(1);
  {
    FERRY_ASSERT_OK_AND_ASSIGN(PinnedStaging::Slot slot, staging->Acquire());
    FERRY_EXPECT_ERROR(staging->Acquire(), kFailedPrecondition, "loader.slots");
    FERRY_EXPECT_ERROR(staging->Acquire(std::chrono::milliseconds(1)),
                       kDeadlineExceeded, "lent");
    FERRY_EXPECT_ERROR(Make(1)->Submit(std::move(slot), stream()),
                       kInvalidArgument, "another staging object");
  }
  FERRY_EXPECT_OK(staging->Acquire());
}

TEST_P(PinnedStagingTest, MoreThreadsThanSlotsTakeTurns) {
  const auto staging = Make(2);
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([&, t] {
      const std::shared_ptr<Stream> own = NewStream();
      for (int i = 0; i < 20; ++i) {
        const std::vector<int32_t> a = Count(50, 100 * t + i);
        const Batch batch =
            ValueOrDie(staging->Upload({HostField::Of("a", a)}, *own));
        EXPECT_EQ(Download<int32_t>(*engine_, *own, batch[0]), a);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(staging->stats().batches, 80);
}

TEST_P(PinnedStagingTest, BatchesAndSlotsOutliveTheRing) {
  auto staging = Make(2);
  Delay(stream());
  const Batch batch =
      ValueOrDie(staging->Upload({HostField::Of("a", Count(9, 3))}, stream()));
  PinnedStaging::Slot slot = ValueOrDie(staging->Acquire());
  staging.reset();
  engine_ = MakeEngine(device());
  ValueOrDie(slot.Resize<int32_t>("a", {1}))[0] = 1;
  EXPECT_EQ(Read(batch[0]), Count(9, 3));
}

TEST_P(PinnedStagingTest, SteadyStateAsksTheDriverForNothing) {
  const auto staging = Make(2);
  const auto step = [&](int i) {
    FERRY_ASSERT_OK(staging->Upload(
        {HostField::Of("a", Count(1000 >> i % 4, 0))}, stream()));
  };
  for (int i = 0; i < 4; ++i) step(i);
  const DeviceStats before = device().stats();
  for (int i = 4; i < 50; ++i) step(i);
  EXPECT_EQ(device().stats().driver_allocations, before.driver_allocations);
  EXPECT_EQ(device().stats().device_synchronizations,
            before.device_synchronizations);
}

TEST_P(PinnedStagingTest, RefusesBadOptions) {
  engine_ = MakeEngine(device(), {.pinned_pool = {.limit = 8 * kMiB}});
  const auto create = [&](int slots, std::vector<FieldSpec> fields) {
    return PinnedStaging::Create(*engine_, {slots, std::move(fields)});
  };
  const FieldSpec a = {"a", DType::kInt32, kMiB};
  FERRY_EXPECT_ERROR(create(0, {a}), kInvalidArgument, "loader.slots is 0");
  FERRY_EXPECT_ERROR(create(1, {}), kInvalidArgument, "loader.fields");
  FERRY_EXPECT_ERROR(create(1, {a, a}), kInvalidArgument, "listed twice");
  FERRY_EXPECT_ERROR(create(1, {{"", DType::kInt32, 1}}), kInvalidArgument,
                     "needs a name");
  FERRY_EXPECT_ERROR(create(1, {{"a", DType::kInt32, 0}}), kInvalidArgument,
                     "max_elements");
  FERRY_EXPECT_ERROR(create(1, {{"a", DType::kInt64, size_t{1} << 61}}),
                     kInvalidArgument, "lower loader.fields.max_elements");
  FERRY_EXPECT_ERROR(create(3, {a}), kResourceExhausted, "pinned_pool.limit");
  EXPECT_EQ(engine_->pinned_pool().stats().reserved_bytes, 0);
}

FERRY_INSTANTIATE_DEVICE_TESTS(PinnedStagingTest);

}  // namespace
}  // namespace ferry::testing
