#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <thread>
#include <utility>

#include "ferry/loader/pinned_staging.h"
#include "ferry/loader/token_loader.h"
#include "ferry/tests/loader/token_files.h"
#include "ferry/tests/support/sim_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

class LoaderOrderingTest : public SimTest, public TempFolder {
 protected:
  LoaderOrderingTest() : SimTest({.stalls_block_host = true}) {}
  ~LoaderOrderingTest() override { sim()->ResumeAll(); }

  absl::StatusOr<Batch> Send(int32_t first, Stream& consumer,
                             absl::Span<const Destination> into = {}) {
    return staging_->Upload({HostField::Of("inputs", CountingTokens(8, first))},
                            consumer, into);
  }

  // Queues a kernel that expects the eight tokens from `first`.
  static void ExpectOn(Stream& stream, const Tensor& tensor, int32_t first) {
    const int32_t* data = tensor.data<int32_t>();
    FERRY_EXPECT_OK(stream.LaunchHostKernel(
        "step", {Access::Read(data, tensor.nbytes())},
        [=] { EXPECT_EQ(Tokens(data, data + 8), CountingTokens(8, first)); }));
  }

  Tensor Fixed(Stream& owner) {
    return Upload(*engine_, owner, CountingTokens(8, 500), DType::kInt32);
  }

  std::unique_ptr<TokenLoader> MakeLoader() {
    return ValueOrDie(TokenLoader::Create(
        *staging_, Source({CountingTokens(1000)}), {.batch_size = {8}}));
  }

  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
  std::unique_ptr<PinnedStaging> staging_ =
      ValueOrDie(PinnedStaging::Create(*engine_, {2, TokenFields(8, 4)}));
  std::shared_ptr<Stream> other_ = NewStream();
};

TEST_F(LoaderOrderingTest, TheHostRunsAWholeRingAheadWithOneCopyABatch) {
  sim()->Stall(stream());
  FERRY_ASSERT_OK(Send(0, stream()));
  FERRY_ASSERT_OK(staging_->Upload({HostField::Of("inputs", Tokens(3)),
                                    HostField::Of("cum_seqlens", Tokens(2))},
                                   stream()));
  EXPECT_EQ(sim()->counters().kernels + sim()->counters().engine_copies, 2);
  EXPECT_EQ(sim()->counters().host_waits, 0);
  FERRY_EXPECT_ERROR(staging_->Acquire(milliseconds(1)), kDeadlineExceeded,
                     "staging slot");
}

TEST_F(LoaderOrderingTest, ASlotThatTimedOutIsStillTheNextOne) {
  sim()->Stall(stream());
  sim()->Stall(*other_);
  FERRY_ASSERT_OK(Send(0, stream()));
  FERRY_ASSERT_OK(Send(1, *other_));
  EXPECT_FALSE(staging_->Acquire(milliseconds(1)).ok());
  sim()->Resume(stream());
  FERRY_EXPECT_OK(staging_->Acquire(seconds(5)));
}

TEST_F(LoaderOrderingTest, AFixedAddressWaitsForItsOwningStream) {
  const Tensor fixed = Fixed(*other_);
  Delay(*other_);
  ExpectOn(*other_, fixed, 500);
  FERRY_ASSERT_OK(Send(1, stream(), {{"inputs", fixed}}));
  ExpectOn(stream(), fixed, 1);
  FERRY_ASSERT_OK(stream().Synchronize());
}

TEST_F(LoaderOrderingTest, AFixedAddressWaitsForItsRecordedReaders) {
  const Tensor fixed = Fixed(stream());
  for (int32_t i = 0; i < 2; ++i) {
    FERRY_ASSERT_OK_AND_ASSIGN(const Batch batch,
                               Send(i, stream(), {{"inputs", fixed}}));
    FERRY_ASSERT_OK(batch.UseOn(*other_));
    Delay(*other_);
    ExpectOn(*other_, fixed, i);
  }
  FERRY_ASSERT_OK(other_->Synchronize());
}

TEST_F(LoaderOrderingTest, AFixedAddressWaitsForItsPreviousConsumer) {
  const Tensor fixed = Fixed(stream());
  Delay(*other_);
  FERRY_ASSERT_OK(Send(1, *other_, {{"inputs", fixed}}));
  ExpectOn(*other_, fixed, 1);
  FERRY_ASSERT_OK(Send(2, stream(), {{"inputs", fixed}}));
  FERRY_ASSERT_OK(stream().Synchronize());
}

TEST_F(LoaderOrderingTest, ADroppedBatchStaysValidForASecondStream) {
  Delay(stream());
  {
    FERRY_ASSERT_OK_AND_ASSIGN(const Batch batch, Send(3, stream()));
    FERRY_ASSERT_OK(batch.UseOn(*other_));
    Delay(*other_);
    ExpectOn(*other_, batch[0], 3);
  }
  FERRY_ASSERT_OK(Send(4, stream()));
  FERRY_ASSERT_OK(other_->Synchronize());
}

TEST_F(LoaderOrderingTest, ASlotWaitsOnceForAStreamThatReadItsHostCopy) {
  Delay(*other_);
  {
    PinnedStaging::Slot slot = ValueOrDie(staging_->Acquire());
    const auto inputs = ValueOrDie(slot.Resize<int32_t>("inputs", {8}));
    std::ranges::copy(CountingTokens(8, 3), inputs.begin());
    const Batch host = slot.host();
    ExpectOn(*other_, host[0], 3);
    host[0].storage().RecordStream(*other_);
  }
  FERRY_ASSERT_OK(Send(4, stream()));

  sim()->Stall(*other_);
  FERRY_ASSERT_OK(other_->LaunchHostKernel("later work", {}, [] {}));
  FERRY_ASSERT_OK(Send(5, stream()));
  FERRY_EXPECT_OK(staging_->Acquire(seconds(5)));
}

TEST_F(LoaderOrderingTest, ACaptureSurvivesRefusalsAndTheLoadersThread) {
  const Tensor fixed = Fixed(stream());
  FERRY_ASSERT_OK(sim()->BeginCapture(stream()));
  const auto loader = MakeLoader();
  ASSERT_TRUE(loader->WaitReady(seconds(30)));
  FERRY_EXPECT_ERROR(Send(0, stream()), kFailedPrecondition, "CUDA graph");
  FERRY_EXPECT_ERROR(loader->Next(stream()), kFailedPrecondition, "CUDA graph");
  Tokens firsts;
  FERRY_ASSERT_OK(stream().LaunchHostKernel(
      "step", {Access::Read(fixed.data(), 4)},
      [&] { firsts.push_back(*fixed.data<int32_t>()); }));
  FERRY_ASSERT_OK_AND_ASSIGN(const auto graph, sim()->EndCapture(stream()));

  for (int i = 0; i < 6; ++i) {
    FERRY_ASSERT_OK(loader->Next(stream(), {{"inputs", fixed}}));
    FERRY_ASSERT_OK(sim()->Replay(*graph, stream()));
  }
  FERRY_ASSERT_OK(stream().Synchronize());
  EXPECT_EQ(firsts, (Tokens{0, 8, 16, 24, 32, 40}));
}

TEST_F(LoaderOrderingTest, ALoaderStopsAndDoesNotStarveBehindAStuckDevice) {
  sim()->Stall(stream());
  FERRY_ASSERT_OK(Send(0, stream()));
  FERRY_ASSERT_OK(Send(1, stream()));
  auto loader = MakeLoader();
  EXPECT_FALSE(loader->WaitReady(milliseconds(20)));
  EXPECT_EQ(loader->stats().starved_ns, 0);
  loader.reset();
}

TEST_F(LoaderOrderingTest, AStickyErrorWakesEveryWaiter) {
  AllowDeviceFailure();
  const PinnedStaging::Slot first = ValueOrDie(staging_->Acquire());
  const PinnedStaging::Slot second = ValueOrDie(staging_->Acquire());
  const auto loader = MakeLoader();
  std::thread acquirer(
      [&] { FERRY_EXPECT_ERROR(staging_->Acquire(), kInternal, "fell off"); });
  std::thread consumer([&] {
    FERRY_EXPECT_ERROR(loader->Next(stream()), kInternal, "fell off");
  });
  std::this_thread::sleep_for(milliseconds(20));
  device().Fail(absl::InternalError("fell off the bus"));
  acquirer.join();
  consumer.join();
}

TEST_F(LoaderOrderingTest, RunningOutOfDeviceMemoryConsumesNoBatch) {
  const auto loader = MakeLoader();
  sim()->FailAllocation(1);
  FERRY_EXPECT_ERROR(loader->Next(stream()), kResourceExhausted, "");
  ExpectOn(stream(), ValueOrDie(loader->Next(stream())).device[0], 0);
  FERRY_ASSERT_OK(stream().Synchronize());
}

TEST_F(LoaderOrderingTest, AForkedChildNeitherHangsNorReads) {
  auto loader = MakeLoader();
  ASSERT_TRUE(loader->WaitReady(seconds(30)));
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = !loader->Next(stream()).ok();
    loader.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  FERRY_EXPECT_OK(loader->Next(stream()));
}

}  // namespace
}  // namespace ferry::testing
