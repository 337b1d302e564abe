#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/runtime/readback/delayed_handler.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using Handler = DelayedDeviceHostHandler;
using Tags = std::vector<int64_t>;
using std::chrono::milliseconds;

std::vector<int32_t> Count(size_t size) {
  std::vector<int32_t> values(size);
  std::iota(values.begin(), values.end(), 1);
  return values;
}

std::vector<int32_t> Values(const NamedValues& values, const char* name) {
  const Tensor tensor = ValueOrDie(values.Get(name));
  EXPECT_TRUE(tensor.is_contiguous());
  return {tensor.data<int32_t>(), tensor.data<int32_t>() + tensor.numel()};
}

Tensor Strided(const Tensor& base, const Dims& shape, const Dims& strides) {
  return ValueOrDie(
      Tensor::View(base.storage(),
                   ValueOrDie(Layout::Strided(base.dtype(), shape, strides))));
}

template <typename Base>
class ReadbackFixture : public Base {
 protected:
  Tensor OnDevice(const std::vector<int32_t>& values) {
    return Upload(*engine_, this->stream(), values, DType::kInt32);
  }

  absl::StatusOr<FutureTensors> Start(NamedValues values) {
    return FutureTensors::DeviceToHost(*engine_, std::move(values),
                                       this->stream());
  }

  std::unique_ptr<Handler> Make(const Handler::Options& options) {
    return ValueOrDie(Handler::Create(*engine_, options));
  }

  // Records a result whose value should be its tag.
  auto Collect() {
    return [this](StepResult& result) {
      EXPECT_EQ(ValueOrDie(result.values.GetScalar()), result.tag);
      delivered_.push_back(result.tag);
      return result.tag == failing_tag_ ? absl::AbortedError("disk full")
                                        : absl::OkStatus();
    };
  }

  absl::Status Step(Handler& handler, int32_t tag) {
    return handler.Step(this->stream(), OnDevice({tag}), Collect(), tag);
  }

  std::shared_ptr<TransferEngine> engine_ =
      MakeEngine(this->device(), {.express_limit = 16 * kKiB});
  Tags delivered_;
  int64_t failing_tag_ = -1;
};

class ReadbackTest : public ReadbackFixture<DeviceTest> {};
class ReadbackSimTest : public ReadbackFixture<SimTest> {};

TEST_P(ReadbackTest, DeliversTheValuesOfStagingTimeThoughTheyAreOverwritten) {
  const Tensor small = OnDevice(Count(6));
  const Tensor large = OnDevice(Count(40000));
  NamedValues values;
  values.Add("small", small);
  values.AddValue("note", std::string("warm-up"));
  values.Add("large", large);
  values.Add("transposed", Strided(small, {3, 2}, {1, 3}));
  values.Add("broadcast", Strided(small, {2, 2}, {0, 1}));
  values.Add("gapped", Strided(large, {20000}, {2}));
  values.Add("empty", Strided(small, {0, 3}, {3, 1}));
  Delay(stream());
  FERRY_ASSERT_OK_AND_ASSIGN(FutureTensors future, Start(std::move(values)));
  FERRY_ASSERT_OK(stream().Fill(small.data(), 0, small.nbytes()));
  FERRY_ASSERT_OK(stream().Fill(large.data(), 0, large.nbytes()));

  FERRY_ASSERT_OK_AND_ASSIGN(const NamedValues host, future.Wait());
  EXPECT_EQ(Values(host, "small"), Count(6));
  EXPECT_EQ(Values(host, "large"), Count(40000));
  EXPECT_EQ(Values(host, "transposed"), (std::vector{1, 4, 2, 5, 3, 6}));
  EXPECT_EQ(Values(host, "broadcast"), (std::vector{1, 2, 1, 2}));
  EXPECT_EQ(Values(host, "gapped").back(), 39999);
  EXPECT_EQ(host[6].tensor.layout().ToString(), "int32[0, 3]");
  EXPECT_EQ(*host.FindValue<std::string>("note"), "warm-up");
  EXPECT_EQ(host.FindValue<int>("note"), nullptr);
  EXPECT_EQ(engine_->stats().download.bulk_bytes, 240000);
  FERRY_EXPECT_ERROR(host.Get("note"), kInvalidArgument, "host value");
  FERRY_EXPECT_ERROR(host.Get("tiny"), kNotFound, "\"small\", \"note\"");
  FERRY_EXPECT_ERROR(host.GetScalar("small"), kInvalidArgument, "int32[6]");
  FERRY_EXPECT_ERROR(future.Wait(), kFailedPrecondition, "already delivered");
}

TEST_P(ReadbackTest, AStridedTensorAloneIsWaitedFor) {
  for (const int64_t size : {2, 20000}) {
    const Tensor gapped = Strided(OnDevice(Count(2 * size)), {size}, {2});
    Delay(stream());
    const NamedValues host = ValueOrDie(ValueOrDie(Start(gapped)).Wait());
    EXPECT_EQ(Values(host, "").back(), 2 * size - 1);
  }
}

TEST_P(ReadbackTest, HostTensorsAreSnapshottedToo) {
  std::vector<int32_t> data = Count(4);
  const Tensor base = ValueOrDie(
      Tensor::View(Storage::WrapPageable(data.data(), 16), DType::kInt32, {4}));
  NamedValues values;
  values.Add("dense", base);
  values.Add("transposed", Strided(base, {2, 2}, {1, 2}));
  FERRY_ASSERT_OK_AND_ASSIGN(FutureTensors future, Start(std::move(values)));
  data.assign(4, 0);
  FERRY_ASSERT_OK_AND_ASSIGN(const NamedValues host, future.Wait());
  EXPECT_EQ(Values(host, "dense"), Count(4));
  EXPECT_EQ(Values(host, "transposed"), (std::vector{1, 3, 2, 4}));
}

TEST_P(ReadbackTest, DeliversEachResultLagStepsLaterInOrder) {
  for (const int lag : {0, 1, 3}) {
    const auto handler = Make({.lag = lag});
    delivered_.clear();
    Tags due;
    for (int32_t step = 0; step < 8; ++step) {
      if (step >= lag && (step - lag) % 3 != 1) due.push_back(step - lag);
      const auto compute = [&]() -> absl::StatusOr<NamedValues> {
        EXPECT_TRUE(lag == 0 || delivered_ == due);
        if (step % 3 == 1) return NamedValues();
        return OnDevice({step});
      };
      FERRY_ASSERT_OK(handler->Step(stream(), compute, Collect()));
      EXPECT_EQ(delivered_, due);
    }
    FERRY_ASSERT_OK(handler->Flush(Collect()));
    EXPECT_EQ(delivered_, (Tags{0, 2, 3, 5, 6}));
    EXPECT_EQ(handler->stats().steps, 8);
    EXPECT_EQ(handler->stats().staged_bytes, 20);
  }
}

TEST_P(ReadbackTest, AFailedPostprocessIsReportedOnceAndLosesNothing) {
  const auto handler = Make({});
  failing_tag_ = 10;
  FERRY_ASSERT_OK(Step(*handler, 10));
  FERRY_EXPECT_ERROR(Step(*handler, 20), kAborted, "disk full");
  FERRY_ASSERT_OK(Step(*handler, 30));
  const auto broken = []() -> absl::StatusOr<NamedValues> {
    return absl::InternalError("no kernel");
  };
  failing_tag_ = 30;
  FERRY_EXPECT_ERROR(handler->Step(stream(), broken, Collect()), kInternal,
                     "(disk full), and then: no kernel");
  FERRY_ASSERT_OK(Step(*handler, 40));
  FERRY_ASSERT_OK(handler->Flush(Collect()));
  EXPECT_EQ(delivered_, (Tags{10, 20, 30, 40}));
}

TEST_P(ReadbackTest, FlushDeliversTheRestInOrderAndResumesAfterAnError) {
  const auto handler = Make({.lag = 10});
  Delay(stream());
  for (const int32_t tag : {7, 5, 9}) FERRY_ASSERT_OK(Step(*handler, tag));
  failing_tag_ = 5;
  FERRY_EXPECT_ERROR(handler->Flush(Collect()), kAborted, "disk full");
  EXPECT_EQ(handler->stats().pending, 1);
  FERRY_ASSERT_OK(handler->Flush(Collect()));
  EXPECT_EQ(delivered_, (Tags{7, 5, 9}));
}

TEST_P(ReadbackTest, FuturesAndHandlersMayBeDroppedUnread) {
  const Tensor large = OnDevice(Count(40000));
  Delay(stream());
  for (int32_t i = 0; i < 4; ++i) {
    FERRY_ASSERT_OK(Start(large));
    FERRY_ASSERT_OK(Step(*Make({}), i));
  }
  FutureTensors survivor = ValueOrDie(Start(large));
  engine_.reset();
  EXPECT_EQ(Values(ValueOrDie(survivor.Wait()), ""), Count(40000));
}

TEST_P(ReadbackTest, AResultThatIsKeptNeverChangesAndTheRestAreReused) {
  const auto handler = Make({});
  FERRY_ASSERT_OK(handler->Stage(stream(), OnDevice({99})));
  const StepResult kept = *ValueOrDie(handler->TakeDue());
  for (int32_t i = 0; i < 5; ++i) FERRY_ASSERT_OK(Step(*handler, i));
  const DeviceStats before = device().stats();
  for (int32_t i = 0; i < 50; ++i) FERRY_ASSERT_OK(Step(*handler, i));
  EXPECT_EQ(device().stats().driver_allocations, before.driver_allocations);
  EXPECT_EQ(ValueOrDie(kept.values.GetScalar()), 99);
}

FERRY_INSTANTIATE_DEVICE_TESTS(ReadbackTest);

TEST_F(ReadbackSimTest, ManySmallTensorsTakeOneLaunchAndNoWait) {
  NamedValues values;
  for (int32_t i = 0; i < 100; ++i) values.Add(absl::StrCat(i), OnDevice({i}));
  sim()->Stall(stream());
  const SimCounters before = sim()->counters();
  FERRY_ASSERT_OK_AND_ASSIGN(FutureTensors future, Start(std::move(values)));
  EXPECT_EQ(sim()->counters().kernels, before.kernels + 1);
  EXPECT_EQ(sim()->counters().engine_copies, before.engine_copies);
  EXPECT_EQ(sim()->counters().host_waits, before.host_waits);
  sim()->Resume(stream());
  EXPECT_EQ(ValueOrDie(ValueOrDie(future.Wait()).GetScalar("99")), 99);
}

TEST_F(ReadbackSimTest, PollsAndTimeoutsLeaveTheResultPending) {
  const auto handler = Make({.timeout = milliseconds(1)});
  const Tensor value = OnDevice({4});
  sim()->Stall(stream());
  FERRY_ASSERT_OK(handler->Stage(stream(), value, 4));
  EXPECT_FALSE(ValueOrDie(handler->Poll()));
  FERRY_EXPECT_ERROR(handler->Wait(), kDeadlineExceeded, "step 4");
  FERRY_EXPECT_ERROR(handler->Flush(Collect()), kDeadlineExceeded, "step 4");
  FERRY_EXPECT_ERROR(handler->Step(stream(), value, Collect()),
                     kDeadlineExceeded, "step 4");
  EXPECT_EQ(handler->stats().steps, 1);
  EXPECT_GT(handler->stats().wait_ns, 0);

  sim()->Resume(stream());
  FERRY_ASSERT_OK(handler->Stage(stream(), value, 5));
  EXPECT_EQ(ValueOrDie(handler->Wait(milliseconds(5000)))->tag, 4);
  FERRY_ASSERT_OK(stream().Synchronize());
  EXPECT_EQ(ValueOrDie(handler->Poll())->tag, 5);
  EXPECT_FALSE(ValueOrDie(handler->Wait()));
}

TEST_F(ReadbackSimTest, OnlyAWaitWithNoLaterStepQueuedCountsAsADrain) {
  const Tensor value = OnDevice({0});
  const auto drains = [&](int lag, bool already_queued) {
    const auto handler = Make({.lag = lag});
    const auto compute = [&]() -> absl::StatusOr<NamedValues> {
      Delay(stream());
      return value;
    };
    for (int step = 0; step < 4; ++step) {
      FERRY_EXPECT_OK(already_queued
                          ? handler->Step(stream(), *compute(), Collect(), 0)
                          : handler->Step(stream(), compute, Collect(), 0));
    }
    EXPECT_GT(handler->stats().waits, 0);
    return handler->stats().drains;
  };
  EXPECT_EQ(drains(0, true), 4);
  EXPECT_EQ(drains(1, false), 3);
  EXPECT_EQ(drains(1, true), 0);
  EXPECT_EQ(drains(2, false), 0);
}

TEST_F(ReadbackSimTest, RefusesCaptureAndLeavesItIntact) {
  const auto handler = Make({});
  const Tensor value = OnDevice({1});
  FERRY_ASSERT_OK(Step(*handler, 0));
  FERRY_ASSERT_OK(sim()->BeginCapture(stream()));
  FERRY_EXPECT_ERROR(Start(value), kFailedPrecondition, "CUDA graph");
  FERRY_EXPECT_ERROR(handler->Step(stream(), value, Collect()),
                     kFailedPrecondition, "CUDA graph");
  EXPECT_TRUE(delivered_.empty());
  FERRY_ASSERT_OK(handler->Flush(Collect()));
  FERRY_EXPECT_OK(sim()->EndCapture(stream()));
  EXPECT_EQ(delivered_, Tags{0});
}

TEST_F(ReadbackSimTest, ReportsAStickyErrorInsteadOfStaleValues) {
  AllowDeviceFailure();
  const auto handler = Make({});
  FERRY_ASSERT_OK(Step(*handler, 0));
  device().Fail(absl::InternalError("illegal address"));
  FERRY_EXPECT_ERROR(handler->Flush(Collect()), kInternal, "illegal address");
  EXPECT_TRUE(delivered_.empty());
}

TEST_F(ReadbackSimTest, RefusesBadOptions) {
  FERRY_EXPECT_ERROR(Handler::Create(*engine_, {.lag = -1}), kInvalidArgument,
                     "readback.lag is -1");
  FERRY_EXPECT_ERROR(Handler::Create(*engine_, {.timeout = milliseconds(-1)}),
                     kInvalidArgument, "negative");
}

TEST(NamedValuesTest, ReadsScalarsOfNarrowTypes) {
  const auto scalar = [](DType dtype, uint64_t bits) {
    const Storage storage = Storage::WrapPageable(&bits, sizeof(bits));
    return ValueOrDie(
        NamedValues(ValueOrDie(Tensor::View(storage, dtype, {}))).GetScalar());
  };
  EXPECT_EQ(scalar(DType::kBFloat16, 0xc020), -2.5);
  EXPECT_EQ(scalar(DType::kFloat16, 0x7bff), 65504);
  EXPECT_EQ(scalar(DType::kFloat16, 0x0001), std::ldexp(1, -24));
  EXPECT_EQ(scalar(DType::kFloat16, 0xfc00),
            -std::numeric_limits<double>::infinity());
  EXPECT_EQ(scalar(DType::kFloat8E4M3, 0x7e), 448);
  EXPECT_TRUE(std::isnan(scalar(DType::kFloat8E4M3, 0xff)));
  EXPECT_EQ(scalar(DType::kFloat8E5M2, 0xfb), -57344);
  EXPECT_EQ(scalar(DType::kInt8, 0xff), -1);
}

}  // namespace
}  // namespace ferry::testing
