// That `sim` catches each kind of fault, and raises no false alarm.

#include "ferry/tests/support/sim_test.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/open.h"
#include "ferry/memory/device/sim/sim_device.h"
#include "ferry/tests/memory/device/blocks.h"

namespace ferry::testing {
namespace {

class Sim : public SimTest {
 protected:
  Sim() : SimTest({.link_bytes_per_second = 1e9, .launch_ns = 0}) {
    FERRY_EXPECT_OK(other_->WaitFor(stream()));
  }
  ~Sim() override { FERRY_EXPECT_OK(device().SynchronizeAll()); }

  absl::Status Read(Stream& on, size_t at = 0, size_t size = kSize) const {
    return on.LaunchHostKernel("reader", {Access::Read(data() + at, size)}, {});
  }
  absl::Status Write(Stream& on, size_t at = 0, size_t size = kSize) const {
    return on.LaunchHostKernel("writer", {Access::Write(data() + at, size)},
                               {});
  }
  void ExpectCaught(const absl::Status& status, const std::string& text) {
    FERRY_EXPECT_ERROR(status, kInternal, text);
    EXPECT_EQ(sim()->TakeRaces(), std::vector{std::string(status.message())});
  }
  uint8_t* data() const { return block_.data(); }
  uint8_t* pinned() const { return pinned_.data(); }
  Stream& other() const { return *other_; }

  static constexpr size_t kSize = 1000;

 private:
  std::shared_ptr<Stream> other_ = NewStream();
  PinnedBlock pinned_{device(), kSize};
  DeviceBlock block_{stream(), kSize};
};

TEST_F(Sim, ARaceNamesBothAccessesAndStreams) {
  FERRY_ASSERT_OK(Write(stream()));
  ExpectCaught(Read(other(), 10, 5),
               "race: \"reader\" on stream \"other\" reads bytes [10, 15) of a "
               "device block of 1000 without waiting for \"writer\" on stream "
               "\"compute\", which writes them");
  ExpectCaught(Write(other()), "which writes");
  FERRY_ASSERT_OK(other().WaitFor(stream()));
  FERRY_EXPECT_OK(Read(other()));
}

TEST_F(Sim, AWriteWaitsForEveryReader) {
  FERRY_ASSERT_OK(Read(other(), 999, 1));
  FERRY_ASSERT_OK(Read(stream()));
  ExpectCaught(Write(stream()), "which reads");
  ExpectCaught(stream().NoteAccess("reset", Access::Write(data(), kSize)),
               "\"reset\"");
  FERRY_EXPECT_OK(Write(stream(), 0, 999));
}

TEST_F(Sim, WorkThatHappensToHaveRunStillRaces) {
  FERRY_ASSERT_OK(Write(stream()));
  sim()->RunReadyWork();
  ExpectCaught(Read(other()), "race");
}

TEST_F(Sim, AFenceCoversOnlyEarlierWork) {
  const Fence early = ValueOrDie(stream().Record());
  FERRY_ASSERT_OK(Write(stream()));
  FERRY_ASSERT_OK(other().WaitFor(early));
  ExpectCaught(Read(other()), "race");
}

TEST_F(Sim, OrderPassesThroughOtherStreamsAndTheHost) {
  const std::shared_ptr<Stream> third = NewStream();
  FERRY_ASSERT_OK(Write(stream()));
  FERRY_ASSERT_OK(third->WaitFor(stream()));
  FERRY_ASSERT_OK(other().WaitFor(*third));
  FERRY_ASSERT_OK(Write(other()));
  const Fence fence = ValueOrDie(other().Record());
  while (!ValueOrDie(fence.IsDone())) {
  }
  FERRY_EXPECT_OK(Write(stream()));
}

TEST_F(Sim, InterleavedLayoutsDoNotRace) {
  StridedCopy copy{.dst = data(),
                   .src = pinned(),
                   .rank = 2,
                   .shape = {10, 4},
                   .dst_strides = {8, 1},
                   .src_strides = {4, 1}};
  FERRY_ASSERT_OK(stream().CopyStrided(copy));
  copy.dst = data() + 4;
  FERRY_EXPECT_OK(other().CopyStrided(copy));
  ExpectCaught(Read(other(), 75, 1), "strided copy");
}

TEST_F(Sim, AllocatingAndFreeingAreWrites) {
  void* block = ValueOrDie(device().Allocate(8, stream()));
  ExpectCaught(other().Fill(block, 0, 8), "\"allocation\"");
  FERRY_ASSERT_OK(other().WaitFor(stream()));
  FERRY_ASSERT_OK(other().Copy({pinned(), block, 8}));
  ExpectCaught(device().Free(block, 8, stream()), "\"free\"");
  FERRY_ASSERT_OK(stream().WaitFor(other()));
  FERRY_ASSERT_OK(device().Free(block, 8, stream()));
  ExpectCaught(stream().Fill(block, 0, 8), "use after free");
  ExpectCaught(device().Free(block, 8, stream()), "freed twice");

  const DeviceBlock reused(stream(), 8);
  EXPECT_EQ(reused.data(), block);
  ExpectCaught(other().Copy({pinned(), block, 8}), "\"allocation\"");
}

TEST_F(Sim, TheHostRacesToo) {
  FERRY_ASSERT_OK(stream().Copy({data(), pinned(), 100}));
  FERRY_EXPECT_OK(device().NoteHostAccess("peek", Access::Read(pinned(), 100)));
  FERRY_EXPECT_OK(
      device().NoteHostAccess("next", Access::Write(pinned() + 100, 100)));
  ExpectCaught(device().NoteHostAccess("refill", Access::Write(pinned(), 1)),
               "\"refill\" on the host");
  FERRY_EXPECT_ERROR(device().NoteHostAccess("peek", Access::Read(data(), 1)),
                     kInvalidArgument, "device memory");
  ExpectCaught(device().Unpin(pinned(), kSize), "\"unpin\"");
  FERRY_ASSERT_OK(device().Pin(pinned(), kSize));
}

TEST_F(Sim, BadRangesAreRefused) {
  std::array<uint8_t, 8> ordinary{};
  FERRY_EXPECT_ERROR(stream().Copy({data(), ordinary.data(), 8}),
                     kInvalidArgument, "pageable");
  FERRY_EXPECT_ERROR(Write(stream(), 1), kOutOfRange, "bounds");
  FERRY_EXPECT_ERROR(stream().Copy({data(), data() + 4, 8}), kInvalidArgument,
                     "overlaps");
  FERRY_EXPECT_ERROR(
      stream().CopyByKernel({{data(), pinned(), 8}, {data() + 7, pinned(), 8}}),
      kInvalidArgument, "overlaps");
}

TEST_F(Sim, FreshAndFreedMemoryIsPoisoned) {
  const uint8_t* freed = nullptr;
  {
    const DeviceBlock block(stream(), 8);
    freed = block.data();
    FERRY_ASSERT_OK(stream().Copy({pinned(), block.data(), 8}));
    FERRY_ASSERT_OK(stream().Fill(block.data(), 0, 8));
  }
  EXPECT_EQ(pinned()[7], 0) << "work runs late";
  FERRY_ASSERT_OK(stream().Synchronize());
  EXPECT_EQ(pinned()[7], SimDevice::kPoison);
  EXPECT_EQ(freed[7], SimDevice::kPoison);
}

TEST_F(Sim, AStallHoldsWorkAndItsWaitersUntilForcedOrResumed) {
  const Fence before = ValueOrDie(stream().Record());
  sim()->Stall(stream());
  FERRY_ASSERT_OK(other().WaitFor(stream()));
  const Fence behind = ValueOrDie(other().Record());
  for (int i = 0; i < 500; ++i) ASSERT_FALSE(ValueOrDie(behind.IsDone()));
  FERRY_ASSERT_OK(before.Synchronize());
  EXPECT_EQ(sim()->counters().forced_waits, 0);
  FERRY_ASSERT_OK(behind.Synchronize());
  EXPECT_EQ(sim()->counters().forced_waits, 1);

  const Fence later = ValueOrDie(stream().Record());
  sim()->RunReadyWork();
  EXPECT_FALSE(ValueOrDie(later.IsDone()));
  sim()->Resume(stream());
  sim()->RunReadyWork();
  EXPECT_TRUE(ValueOrDie(later.IsDone()));
}

TEST_F(Sim, VirtualTimeFollowsRatesWaitsAndTheLink) {
  sim()->SetKernelTime("reader", 5000);
  const Fence start = ValueOrDie(stream().RecordTimed());
  FERRY_ASSERT_OK(Read(stream(), 0, 1));
  FERRY_ASSERT_OK(stream().Copy({data() + 100, pinned(), 400}));
  EXPECT_EQ(sim()->StreamTime(stream()), 5400);
  // The link is free before that copy, but not during it.
  FERRY_ASSERT_OK(other().Copy({data() + 500, pinned(), 300}));
  EXPECT_EQ(sim()->StreamTime(other()), 300);
  sim()->SpendStreamTime(other(), 4600);
  FERRY_ASSERT_OK(other().Copy({data() + 500, pinned(), 300}));
  FERRY_ASSERT_OK(stream().WaitFor(other()));
  const Fence end = ValueOrDie(stream().RecordTimed());
  FERRY_EXPECT_ERROR(end.NanosSince(start), kFailedPrecondition, "done");
  FERRY_ASSERT_OK(end.Synchronize());
  EXPECT_EQ(ValueOrDie(end.NanosSince(start)), 5700);
  sim()->SpendHostTime(300);
  EXPECT_EQ(sim()->HostTime(), 6000);
  EXPECT_EQ(sim()->counters().uploaded_bytes, 1000);
}

TEST_F(Sim, ReplaysAreChecked) {
  std::shared_ptr<SimGraph> graph;
  {
    const DeviceBlock block(stream(), 8);
    FERRY_ASSERT_OK(sim()->BeginCapture(stream()));
    FERRY_ASSERT_OK(stream().Copy({block.data(), data(), 8}));
    graph = ValueOrDie(sim()->EndCapture(stream()));
    FERRY_ASSERT_OK(Write(other()));
    ExpectCaught(sim()->Replay(*graph, stream()), "race");
  }
  ExpectCaught(sim()->Replay(*graph, stream()), "use after free");
}

TEST_F(Sim, FaultsStrikeOnceUnlessSticky) {
  sim()->FailAllocation(2);
  const DeviceBlock first(stream(), 8);
  FERRY_EXPECT_ERROR(device().Allocate(8, stream()), kResourceExhausted, "");
  const DeviceBlock third(stream(), 8);
  sim()->FailCall(2);
  FERRY_EXPECT_OK(Write(stream()));
  FERRY_EXPECT_ERROR(stream().Record(), kUnavailable, "Stream::Record");
  FERRY_EXPECT_OK(stream().Synchronize());
  EXPECT_EQ(sim()->counters().injected_faults, 2);
}

TEST(SimDeviceTest, AHardStallBlocksUntilResumedOrFailed) {
  for (const bool fail : {false, true}) {
    const auto sim = SimDevice::Create({.stalls_block_host = true});
    const auto stream = ValueOrDie(sim->CreateStream());
    bool ran = false;
    sim->Stall(*stream);
    FERRY_ASSERT_OK(stream->LaunchHostKernel("k", {}, [&] { ran = true; }));
    absl::Status waited;
    std::thread waiter([&] { waited = stream->Synchronize(); });
    while (sim->counters().forced_waits == 0) std::this_thread::yield();
    if (fail) {
      sim->FailCall(1, /*sticky=*/true);
      FERRY_EXPECT_ERROR(stream->Record(), kUnavailable, "injected");
    } else {
      sim->Resume(*stream);
    }
    waiter.join();
    EXPECT_EQ(waited.ok(), !fail);
    EXPECT_EQ(ran, !fail);
  }
}

TEST(SimDeviceTest, TheSeedPicksTheOrder) {
  const auto order = [](uint64_t seed) {
    const auto sim = SimDevice::Create({.seed = seed});
    std::string seen;
    for (const std::string names : {"ab", "cd"}) {
      const auto stream = ValueOrDie(sim->CreateStream());
      for (const char name : names) {
        FERRY_EXPECT_OK(
            stream->LaunchHostKernel("k", {}, [&, name] { seen += name; }));
      }
    }
    FERRY_EXPECT_OK(sim->SynchronizeAll());
    return seen;
  };
  std::set<std::string> orders;
  for (uint64_t seed = 0; seed < 100; ++seed) {
    EXPECT_EQ(order(seed), order(seed));
    orders.insert(order(seed));
  }
  EXPECT_EQ(orders, (std::set<std::string>{"abcd", "acbd", "acdb", "cabd",
                                           "cadb", "cdab"}));
}

TEST(SimDeviceTest, KeepsItsLimitAndReportsLeaks) {
  constexpr size_t kBlocks = 20'000;
  const auto sim = SimDevice::Create({.memory_limit = kBlocks});
  const auto stream = ValueOrDie(sim->CreateStream({.name = "main"}));
  std::vector<void*> blocks(kBlocks);
  for (void*& block : blocks) block = ValueOrDie(sim->Allocate(1, *stream));
  FERRY_EXPECT_ERROR(sim->Allocate(1, *stream), kResourceExhausted, "0 B free");
  blocks.pop_back();
  for (void* block : blocks) FERRY_ASSERT_OK(sim->Free(block, 1, *stream));
  EXPECT_EQ(sim->leaks(),
            std::vector<std::string>{"1 bytes allocated on stream \"main\""});
}

TEST(SimDeviceTest, AKernelMayOwnDeviceMemory) {
  const auto sim = SimDevice::Create();
  const auto stream = ValueOrDie(sim->CreateStream());
  FERRY_ASSERT_OK(stream->LaunchHostKernel(
      "k", {}, [block = std::make_shared<DeviceBlock>(*stream, 8)] {}));
  FERRY_ASSERT_OK(stream->Synchronize());
  EXPECT_TRUE(sim->leaks().empty());
}

TEST(SimDeviceTest, LeavesOutTheWaitThatTheEnvironmentNames) {
  const CallSite site = CallSite::current();
  // NOLINTBEGIN(concurrency-mt-unsafe)
  setenv("FERRY_SIM_OMIT_WAIT",
         absl::StrCat("device/sim_test.cc:", site.line()).c_str(), 1);
  const auto sim = SimDevice::Create();
  unsetenv("FERRY_SIM_OMIT_WAIT");
  // NOLINTEND(concurrency-mt-unsafe)
  const auto stream = ValueOrDie(sim->CreateStream());
  FERRY_ASSERT_OK(stream->Synchronize(site));
  EXPECT_EQ(sim->counters().host_waits, 0);
  FERRY_ASSERT_OK(stream->Synchronize());
  EXPECT_EQ(sim->counters().host_waits, 1);
}

TEST(OpenDeviceTest, SaysWhatItOpenedAndWhy) {
  EXPECT_EQ(ValueOrDie(OpenDevice(" Host\n"))->kind(), DeviceKind::kHost);
  std::string why_host;
  const bool on_host =
      ValueOrDie(OpenDevice("auto", &why_host))->kind() == DeviceKind::kHost;
  EXPECT_EQ(why_host.empty(), !on_host);
  EXPECT_EQ(OpenDevice("cuda").status().message(), why_host);
  for (const char* name : {"", "gpu", "cuda:", "cuda:-1", "cuda:99999999999"}) {
    FERRY_EXPECT_ERROR(OpenDevice(name), kInvalidArgument, "cuda:N or host");
  }
}

}  // namespace
}  // namespace ferry::testing
