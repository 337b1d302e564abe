// Where the host's time is charged, and which part of a run counts as recent.
// No case depends on how fast the machine is.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ferry/loader/token_loader.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/device/host/host_device.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/proto/stats.pb.h"
#include "ferry/runtime/runtime.h"
#include "ferry/runtime/stats/explain.h"
#include "ferry/runtime/stats/recent_window.h"
#include "ferry/tests/runtime/scratch.h"
#include "ferry/tests/support/status_matchers.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::internal {
namespace {

using enum HostWork;
using testing::ValueOrDie;

constexpr int64_t kMillisecond = 1'000'000;
constexpr int64_t kSecond = 1000 * kMillisecond;

// Returns how long it really took.
int64_t Pass(int milliseconds = 1) {
  const int64_t start_ns = MonotonicNanos();
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
  return MonotonicNanos() - start_ns;
}

HostClock::Totals Of(const HostClock& clock, HostWork work) {
  return clock.totals()[static_cast<size_t>(work)];
}

TEST(HostClockTest, ChargesEachMomentOnce) {
  HostClock clock;
  int64_t unpack = 0;
  int64_t waiting = 0;
  int64_t recompute = 0;
  int64_t pack = 0;
  int64_t callback = 0;
  const int64_t start_ns = MonotonicNanos();
  {
    const HostScope outer(clock, kUnpack);
    unpack += Pass();
    {
      const HostScope copy(clock, kCopies);
      unpack += Pass();
      const HostScope blocked{HostScope::WaitingForDevice()};
      waiting += Pass();
    }
    {
      const HostScope function(clock, kRecompute);
      recompute += Pass();
      const HostScope save(clock, kPack);
      pack += Pass();
    }
    const HostScope trainer(clock, kCallback);
    const HostScope blocked{HostScope::WaitingForDevice()};
    callback += Pass(5);
  }
  const int64_t elapsed = MonotonicNanos() - start_ns;

  EXPECT_GE(Of(clock, kUnpack).work_ns, unpack);
  EXPECT_GE(Of(clock, kUnpack).device_wait_ns, waiting);
  EXPECT_GE(Of(clock, kRecompute).work_ns, recompute);
  EXPECT_GE(Of(clock, kPack).work_ns, pack);
  EXPECT_EQ(Of(clock, kUnpack).calls, 1);
  EXPECT_EQ(Of(clock, kCopies).calls, 0);
  int64_t charged = 0;
  for (const HostClock::Totals& totals : clock.totals()) {
    charged += totals.work_ns + totals.device_wait_ns;
  }
  EXPECT_LE(charged, elapsed - callback);
}

TEST(HostClockTest, LeavesOutAHelperThreadButNotItsOwner) {
  HostClock clock;
  const HostScope next(clock, kBatches);
  std::thread([&] {
    const HostScope helper(clock, kBackground);
    const HostScope reading(clock, kData);
    const HostScope copy(clock, kCopies);
    Pass();
  }).join();
  std::thread([&] { const HostScope backward(clock, kUnpack); }).join();
  EXPECT_EQ(Of(clock, kData).calls + Of(clock, kCopies).calls, 0);
  EXPECT_EQ(Of(clock, kData).work_ns + Of(clock, kCopies).work_ns, 0);
  EXPECT_EQ(Of(clock, kBatches).calls, 1);
  EXPECT_EQ(Of(clock, kUnpack).calls, 1);
}

// A made-up run whose steps each start with one call into Ferry.
class RecentWindowTest : public ::testing::Test {
 protected:
  void Steps(int count, int64_t step_ns, int64_t inside_ns) {
    for (int i = 0; i < count; ++i) {
      window_.Sample(totals_);
      last_call_ns_ = totals_.elapsed_ns + inside_ns;
      totals_.elapsed_ns += step_ns;
      totals_.host[0].work_ns += inside_ns;
      totals_.device["upload"].nanos += inside_ns;
    }
  }
  void Pause(int64_t nanos) { totals_.elapsed_ns += nanos; }

  TimeSpent Recent() const { return window_.Recent(totals_, last_call_ns_); }
  double Share() const {
    TimeSpent recent = Recent();
    EXPECT_EQ(recent.device["upload"].nanos, recent.host[0].work_ns);
    return static_cast<double>(recent.host[0].work_ns) / recent.elapsed_ns;
  }

 private:
  RecentWindow window_;
  TimeSpent totals_;
  int64_t last_call_ns_ = 0;
};

TEST_F(RecentWindowTest, LeavesOutStartUpCompilationAndAFinalPause) {
  Pause(100 * kSecond);
  EXPECT_EQ(Recent().elapsed_ns, 100 * kSecond);
  Steps(1, 20 * kSecond, 0);
  Steps(4, 90 * kMillisecond, 60 * kMillisecond);
  EXPECT_DOUBLE_EQ(Share(), 2.0 / 3);
  Pause(10 * kSecond);
  EXPECT_DOUBLE_EQ(Share(), 2.0 / 3);
}

TEST_F(RecentWindowTest, FollowsAChangeLateInALongRun) {
  Steps(3000, kSecond, 0);
  Steps(31, kSecond, kSecond / 2);
  EXPECT_DOUBLE_EQ(Share(), 0.5);
  EXPECT_GE(Recent().elapsed_ns, RecentWindow::kLongestNanos);
}

TEST_F(RecentWindowTest, CoversManyStepsEvenIfTheyAreSlow) {
  Steps(100, 60 * kSecond, kSecond);
  EXPECT_EQ(Recent().elapsed_ns, 60 * kSecond * RecentWindow::kFewestSamples);
}

RuntimeStats Stats(const std::string& recent) {
  RuntimeStats stats;
  FERRY_EXPECT_OK(ReadMessage(
      "saved_tensors { restore_wait_ns: 1e11 } loader { starved_ns: 1e11 } "
      "timing { elapsed_ns: 1e12 compute_wait_ns: 1e11 } "
      "recent { elapsed_ns: 3e9 " +
          recent + "}",
      "stats", stats));
  return stats;
}

TEST(HostTimeReportTest, SpeaksOfRecentStepsOnly) {
  EXPECT_TRUE(Recommend(Stats("")).empty());
  const RuntimeStats stats = Stats(
      "host_work_ns: 2e9 host_device_wait_ns: 3e8 data_wait_ns: 6e8 "
      "data_waits: 9 host { cause: 'batches' calls: 9 work_ns: 2e9 } "
      "compute_wait_ns: 6e7 waits { cause: 'restore' wait_ns: 6e7 }");
  FERRY_EXPECT_CONTAINS(
      Summarize(stats),
      "compute waited 2.0% (most on restore) | host in Ferry 66.7% (most on "
      "batches), and 10.0% blocked on the device | loader starved 20.0%");
  const std::vector<Recommendation> advice = Recommend(stats);
  ASSERT_EQ(advice.size(), 3);
  FERRY_EXPECT_CONTAINS(
      advice[0].text,
      "2.00 s (66.7% of recent steps) inside Ferry, most of all on staging");
  FERRY_EXPECT_CONTAINS(advice[1].text, "more workers");
  FERRY_EXPECT_CONTAINS(advice[2].text, "(2.0% of recent steps) for saved");
}

TEST(HostTimeReportTest, AdvisesOnEveryCauseButNotOnOneCallOrOnWaiting) {
  for (const std::string cause : {"batches", "readback", "pack", "unpack",
                                  "recompute", "weights", "copies"}) {
    const auto advice = [&](const std::string& total, const std::string& its) {
      return Recommend(Stats(absl::StrCat(total, " host { cause: '", cause,
                                          "' ", its, "}")))
          .size();
    };
    EXPECT_EQ(advice("host_work_ns: 1e9", "calls: 9 work_ns: 1e9"), 1) << cause;
    EXPECT_EQ(advice("host_work_ns: 1e9", "calls: 1 work_ns: 1e9"), 0);
    EXPECT_EQ(advice("host_work_ns: 1e8", "calls: 9 work_ns: 1e8"), 0);
    EXPECT_EQ(
        advice("host_device_wait_ns: 2e9", "calls: 9 device_wait_ns: 2e9"), 0);
  }
}

class HostTimeTest : public ::testing::Test {
 protected:
  TimingStats::Host Host(const std::string& cause) const {
    const RuntimeStats stats = runtime_->stats();
    for (const TimingStats::Host& host : stats.timing().host()) {
      if (host.cause() == cause) return host;
    }
    return {};
  }

  std::unique_ptr<Runtime> runtime_ = ValueOrDie(Runtime::Create(
      "saved_tensors { device_budget: '0' }", {.device = CreateHostDevice()}));
  std::shared_ptr<Stream> stream_ =
      ValueOrDie(runtime_->device().CreateStream());
};

TEST_F(HostTimeTest, CopiesAndReadbacksCountThemselvesFromTheFirstCall) {
  const int64_t start_up = Pass(30);
  const Tensor values =
      testing::Upload(runtime_->engine(), *stream_, std::vector<float>(8));
  EXPECT_EQ(Host("copies").calls(), 1);
  FERRY_ASSERT_OK(runtime_->readback().Stage(*stream_, values));
  FERRY_ASSERT_OK(runtime_->readback().Wait());
  EXPECT_EQ(Host("readback").calls(), 2);
  EXPECT_EQ(Host("copies").calls(), 1);

  const RuntimeStats stats = runtime_->stats();
  EXPECT_EQ(stats.timing().host_work_ns(),
            Host("copies").work_ns() + Host("readback").work_ns());
  EXPECT_LE(stats.recent().elapsed_ns(),
            stats.timing().elapsed_ns() - start_up);
  FERRY_EXPECT_CONTAINS(runtime_->Summary(), "host in Ferry");
}

TEST_F(HostTimeTest, AWaitForTheDeviceIsSetApartOnlyInsideFerry) {
  FERRY_ASSERT_OK(stream_->Synchronize());
  EXPECT_EQ(runtime_->stats().timing().host_device_wait_ns(), 0);
  {
    const HostScope scope(runtime_->engine().host_clock(), kWeights);
    FERRY_ASSERT_OK(stream_->Synchronize());
  }
  EXPECT_GT(Host("weights").device_wait_ns(), 0);
}

TEST_F(HostTimeTest, ATokenLoaderCountsReadingOnlyOnTheTrainersThread) {
  const auto source = ValueOrDie(
      TokenSource::Open(testing::WriteScratch("text", std::string(4096, 'a'))));
  const auto staging = ValueOrDie(runtime_->NewStagingFor(TokenFields(16)));
  const auto take_three = [&](int prefetch) {
    TokenLoader::Options options = {.batch_size = {16, 8}};
    options.prefetch = prefetch;
    const auto loader =
        ValueOrDie(TokenLoader::Create(*staging, source, options));
    for (int i = 0; i < 3; ++i) FERRY_EXPECT_OK(loader->Next(*stream_));
  };
  take_three(2);
  const RuntimeStats ahead = runtime_->stats();
  EXPECT_EQ(Host("batches").calls(), 3);
  EXPECT_EQ(Host("copies").calls(), 0);
  EXPECT_EQ(ahead.timing().data_wait_ns(), ahead.loader().starved_ns());
  take_three(0);
  EXPECT_EQ(runtime_->stats().timing().data_waits(),
            ahead.timing().data_waits() + 3);
}

}  // namespace
}  // namespace ferry::internal
