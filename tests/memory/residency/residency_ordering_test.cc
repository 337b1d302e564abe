// The fixture fails a test in which `sim` finds a race.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/residency/residency.h"
#include "ferry/tests/support/sim_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using Bytes = std::vector<uint8_t>;
using enum MemorySpace;

constexpr size_t kSize = 1024;

class ResidencyOrderingTest : public SimTest {
 protected:
  // A new tree of weights "0", "1", ..., each filled with its number.
  void Build(size_t count, MemorySpace space, size_t size = kSize) {
    tree_ = ValueOrDie(WeightTree::Create(*engine_));
    groups_.clear();
    for (size_t i = 0; i < count; ++i) {
      const Storage storage = ValueOrDie(Storage::AllocatePageable(size));
      std::memset(storage.data(), static_cast<int>(i), size);
      FERRY_EXPECT_OK(tree_->Add(std::to_string(i), Tensor::Bytes(storage)));
      groups_.push_back({{std::to_string(i)}});
    }
    FERRY_EXPECT_OK(tree_->Move("", space, stream()));
  }
  std::unique_ptr<WeightStreamer> Open(size_t budget) {
    return ValueOrDie(
        WeightStreamer::Create(*tree_, groups_, {budget}, stream()));
  }
  Tensor Get(size_t i) { return ValueOrDie(tree_->Get(std::to_string(i))); }

  // Queues a slow kernel that expects every byte to be `value`.
  void Expect(const Tensor& tensor, uint8_t value, Stream& on) {
    const auto* data = tensor.data<uint8_t>();
    const size_t size = tensor.nbytes();
    Delay(on);
    FERRY_EXPECT_OK(on.LaunchHostKernel(
        "expect", {Access::Read(data, size)},
        [=] { EXPECT_EQ(std::count(data, data + size, value), size); }));
  }
  void Write(const Tensor& tensor, uint8_t value, Stream& on) {
    Delay(on);
    FERRY_EXPECT_OK(on.Fill(tensor.data(), value, tensor.nbytes()));
  }
  void ExpectOnHost(const Tensor& tensor, uint8_t value) {
    const auto* data = tensor.data<uint8_t>();
    if (tensor.space() == kPinned) {
      FERRY_EXPECT_OK(device().NoteHostAccess(
          "expect", Access::Read(data, tensor.nbytes())));
    }
    EXPECT_EQ(Bytes(data, data + tensor.nbytes()),
              Bytes(tensor.nbytes(), value));
  }

  // The virtual time of a forward and a backward pass.
  double TimeStep(WeightStreamer& streamer, int64_t compute_nanos) {
    const size_t groups = streamer.num_groups();
    const int64_t start = sim()->StreamTime(stream());
    for (size_t i = 0; i < 2 * groups; ++i) {
      const size_t group = i < groups ? i : 2 * groups - 1 - i;
      FERRY_EXPECT_OK(streamer.Acquire(
          group, i < groups ? Pass::kForward : Pass::kBackward, stream()));
      sim()->SpendStreamTime(stream(), compute_nanos);
      FERRY_EXPECT_OK(streamer.Release(group, stream()));
    }
    return static_cast<double>(sim()->StreamTime(stream()) - start);
  }
  static double FetchNanos(double bytes) {
    const SimOptions link;
    return 1e9 * bytes / link.link_bytes_per_second +
           static_cast<double>(link.launch_ns);
  }

  void TearDown() override { FERRY_EXPECT_OK(device().SynchronizeAll()); }

  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
  std::shared_ptr<Stream> other_ = NewStream();
  std::unique_ptr<WeightTree> tree_;
  std::vector<WeightGroup> groups_;
};

TEST_F(ResidencyOrderingTest, ASlowKernelSeesTheOldBytesOnEveryEvictionPath) {
  const std::vector<std::function<absl::Status()>> paths = {
      [&] { return tree_->Move("1", kPinned, stream(), {.blocking = false}); },
      [&] { return tree_->Move("1", kPageable, stream()); },
      [&] { return tree_->Replace("1", Tensor()); },
      [&] { return tree_->Zero("1"); },
      [&] { return tree_->Free("1"); },
      [&] {
        return WeightStreamer::Create(*tree_, groups_, {}, stream()).status();
      },
      [&] {
        tree_.reset();
        return absl::OkStatus();
      }};
  for (const auto& evict : paths) {
    for (Stream* reader : {&stream(), other_.get()}) {
      Build(2, kDevice);
      FERRY_ASSERT_OK(tree_->RecordStream("1", *reader));
      Expect(Get(1), 1, *reader);
      FERRY_ASSERT_OK(evict());
    }
  }
}

TEST_F(ResidencyOrderingTest, AMoveFollowsTheOwnersWrites) {
  for (const MemorySpace space : {kPinned, kPageable}) {
    Build(1, kDevice);
    Write(Get(0), 9, stream());
    FERRY_ASSERT_OK(tree_->Move("", space, *other_));
    ExpectOnHost(Get(0), 9);
  }
}

TEST_F(ResidencyOrderingTest, StreamsSeeAMoveThatDidNotBlock) {
  Build(2, kPinned);
  Delay(stream());
  FERRY_ASSERT_OK(tree_->Move("", kDevice, stream(), {.blocking = false}));
  Expect(Get(1), 1, stream());
  FERRY_ASSERT_OK(tree_->RecordStream("", *other_));
  Expect(Get(1), 1, *other_);
  FERRY_ASSERT_OK(tree_->Move("", kPinned, stream(), {.blocking = false}));
  EXPECT_EQ(sim()->counters().forced_waits, 0);
  FERRY_ASSERT_OK(tree_->Move("0", kPinned, *other_));
  ExpectOnHost(Get(0), 0);
}

TEST_F(ResidencyOrderingTest, UnpinningWaitsForTheMoveThatPinned) {
  Build(2, kDevice);
  Delay(stream());
  FERRY_ASSERT_OK(tree_->Move("", kPinned, stream(), {.blocking = false}));
  FERRY_ASSERT_OK(tree_->Move("", kPageable, *other_, {.blocking = false}));
  ExpectOnHost(Get(1), 1);
}

TEST_F(ResidencyOrderingTest, RunningOutOfMemoryHalfwayMovesNothing) {
  Build(4, kPinned);
  const std::byte* address = Get(0).data();
  sim()->FailAllocation(3);
  FERRY_EXPECT_ERROR(tree_->Move("", kDevice, stream()), kResourceExhausted,
                     "no weight was moved to device memory");
  sim()->FailAllocation(2);
  FERRY_EXPECT_ERROR(WeightStreamer::Create(*tree_, groups_, {}, stream()),
                     kResourceExhausted, "slots");
  EXPECT_EQ(Get(0).data(), address);
  for (uint8_t i = 0; i < 4; ++i) ExpectOnHost(Get(i), i);
  EXPECT_EQ(engine_->allocator().stats().live_bytes, 0);

  engine_ = MakeEngine(device(), {.pinned_pool = {.limit = 2 * kSize}});
  Build(4, kPageable);
  FERRY_EXPECT_ERROR(tree_->Pin(""), kResourceExhausted, "pinned_pool.limit");
  EXPECT_EQ(Get(0).space(), kPageable);
  EXPECT_EQ(engine_->pinned_pool().stats().live_bytes, 0);
}

TEST_F(ResidencyOrderingTest, NeitherMovesNorStreamingCanBeCaptured) {
  Build(2, kPinned);
  groups_.pop_back();
  const auto streamer = Open(kSize);
  FERRY_ASSERT_OK(sim()->BeginCapture(stream()));
  FERRY_EXPECT_ERROR(tree_->Move("1", kDevice, stream()), kFailedPrecondition,
                     "graph");
  FERRY_EXPECT_ERROR(streamer->Acquire(0, Pass::kForward, stream()),
                     kFailedPrecondition, "graph");
  FERRY_EXPECT_OK(sim()->EndCapture(stream()));
}

TEST_F(ResidencyOrderingTest, StreamingStartsAfterWritesToPinnedWeights) {
  Build(1, kPinned);
  FERRY_ASSERT_OK(tree_->RecordStream("", *other_));
  Write(Get(0), 5, *other_);
  const auto streamer = Open(kSize);
  FERRY_ASSERT_OK(streamer->Acquire(0, Pass::kForward, stream()));
  Expect(ValueOrDie(streamer->Get("0")), 5, stream());
}

TEST_F(ResidencyOrderingTest, TheHostReadsAfterFlushAndWritesAfterEvict) {
  Build(3, kPinned);
  const auto streamer = Open(2 * kSize);
  FERRY_ASSERT_OK(streamer->Acquire(0, Pass::kForward, *other_));
  Write(ValueOrDie(streamer->Get("0")), 8, *other_);
  FERRY_ASSERT_OK(streamer->MarkChanged("0"));
  FERRY_ASSERT_OK(streamer->Release(0, *other_));
  FERRY_ASSERT_OK(streamer->Flush());
  ExpectOnHost(ValueOrDie(streamer->Locate("0")).host, 8);

  FERRY_ASSERT_OK(streamer->Evict());
  const Tensor home = ValueOrDie(streamer->Locate("2")).host;
  FERRY_ASSERT_OK(
      device().NoteHostAccess("load", Access::Write(home.data(), kSize)));
  std::memset(home.data(), 6, kSize);
  FERRY_ASSERT_OK(streamer->Acquire(2, Pass::kForward, *other_));
  Expect(ValueOrDie(streamer->Get("2")), 6, *other_);
}

TEST_F(ResidencyOrderingTest, AHomeIsReadThroughItsHoldOnlyWhileUnchanged) {
  Build(2, kPinned);
  const auto streamer = Open(kSize);
  FERRY_ASSERT_OK(streamer->Acquire(0, Pass::kForward, stream()));
  FERRY_EXPECT_OK(streamer->UseHome("0", /*write=*/false, nullptr));
  FERRY_EXPECT_OK(streamer->UseHome("1", /*write=*/true, nullptr));
  FERRY_EXPECT_ERROR(streamer->UseHome("0", /*write=*/true, nullptr),
                     kFailedPrecondition, "is held");
  FERRY_ASSERT_OK(streamer->MarkChanged("0"));
  FERRY_EXPECT_ERROR(streamer->UseHome("0", /*write=*/false, &stream()),
                     kFailedPrecondition, "is held");
}

// One stream and the host use weights in slots and at home, in a random order.
// Every read must see the latest write, and sim must find no race.
TEST_F(ResidencyOrderingTest, UsesOfHomesAndOfSlotsTakeEffectInProgramOrder) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    Build(4, kPinned);
    groups_.pop_back();
    groups_[0].paths.emplace_back("3");
    groups_[2].paths.emplace_back("3");
    const auto streamer = Open((2 + seed % 3) * kSize);
    Bytes values = {0, 1, 2, 3};
    for (int step = 0; step < 60; ++step) {
      const size_t i = random() % 4;
      const std::string name = std::to_string(i);
      const WeightStreamer::Homes homes = ValueOrDie(streamer->Locate(name));
      const bool write = random() % 2 == 0;
      if (write) values[i] = static_cast<uint8_t>(10 + step);
      const auto use = [&](const Tensor& tensor) {
        write ? Write(tensor, values[i], stream())
              : Expect(tensor, values[i], stream());
      };
      const auto place = random() % 5;
      if (place < 2) {
        FERRY_ASSERT_OK(streamer->Acquire(i % 3, Pass::kForward, stream()));
        if (write) {
          FERRY_ASSERT_OK(streamer->MarkChanged(name));
        }
        use(homes.device);
        FERRY_ASSERT_OK(streamer->Release(i % 3, stream()));
      } else if (place < 4) {
        FERRY_ASSERT_OK(streamer->UseHome(name, write, &stream()));
        use(homes.host);
      } else {
        FERRY_ASSERT_OK(streamer->UseHome(name, write, nullptr));
        if (write) {
          FERRY_ASSERT_OK(device().NoteHostAccess(
              "write", Access::Write(homes.host.data(), kSize)));
          std::memset(homes.host.data(), values[i], kSize);
        }
        ExpectOnHost(homes.host, values[i]);
      }
    }
    FERRY_ASSERT_OK(streamer->Close());
    for (size_t i = 0; i < 4; ++i) ExpectOnHost(Get(i), values[i]);
  }
}

TEST_F(ResidencyOrderingTest, FetchingHidesBehindComputeOrFillsTheLink) {
  constexpr size_t kGroups = 12;
  constexpr size_t kSlots = 3;
  Build(kGroups, kPinned, kMiB);
  const auto streamer = Open(kSlots * kMiB);
  const auto step = [&](int64_t compute_nanos) {
    return TimeStep(*streamer, compute_nanos);
  };
  step(1000);
  const uint64_t allocations = device().stats().driver_allocations;
  EXPECT_LE(step(100'000), 1.03 * 2 * kGroups * 100'000);
  EXPECT_LE(step(1000), 1.05 * 2 * (kGroups - kSlots) * FetchNanos(kMiB));
  EXPECT_EQ(device().stats().driver_allocations, allocations);
}

// While the group at either end runs its two passes, every slot holds a group
// that is needed before any other, so there is nothing to fetch.
TEST_F(ResidencyOrderingTest, TheLinkRestsOnlyWhileAnEndGroupRuns) {
  constexpr size_t kGroups = 8;
  constexpr int64_t kComputeNanos = 5000;
  for (const size_t slots : {2, 3, 4}) {
    Build(kGroups, kPinned, kMiB);
    const auto streamer = Open(slots * kMiB);
    TimeStep(*streamer, kComputeNanos);
    EXPECT_NEAR(TimeStep(*streamer, kComputeNanos),
                2.0 * (kGroups - slots) * FetchNanos(kMiB) + 4 * kComputeNanos,
                100)
        << slots;
  }
}

TEST_F(ResidencyOrderingTest, RandomUseWithFaultsMatchesAPlainModel) {
  constexpr size_t kGroups = 5;
  for (uint32_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Build(kGroups + 1, kPinned);
    groups_.pop_back();
    groups_[0].paths.emplace_back("5");
    groups_[3].paths.emplace_back("5");
    Bytes model = {0, 1, 2, 3, 4, 5};
    auto streamer = Open((2 + seed % 4) * kSize);
    for (int i = 0; i < 30; ++i) {
      const size_t group = random() % kGroups;
      const size_t weight = group % 3 == 0 && random() % 2 == 0 ? 5 : group;
      const std::string name = std::to_string(weight);
      Stream& on = random() % 2 == 0 ? stream() : *other_;
      const Pass pass = random() % 2 == 0 ? Pass::kForward : Pass::kBackward;
      sim()->FailCall(random() % 3 == 0 ? 1 + random() % 12 : 0);
      const absl::Status acquired = streamer->Acquire(group, pass, on);
      sim()->FailCall(0);
      if (!acquired.ok()) {
        ASSERT_EQ(acquired.code(), absl::StatusCode::kUnavailable);
        continue;
      }
      const Tensor tensor = ValueOrDie(streamer->Get(name));
      Expect(tensor, model[weight], on);
      if (random() % 3 == 0) {
        Write(tensor, ++model[weight], on);
        FERRY_ASSERT_OK(streamer->MarkChanged(name));
      }
      sim()->FailCall(random() % 3 == 0 ? 1 + random() % 12 : 0);
      const bool released = streamer->Release(group, on).ok();
      sim()->FailCall(0);
      if (released) continue;
      FERRY_ASSERT_OK(streamer->Release(group, on));
    }
    streamer.reset();
    for (size_t i = 0; i < model.size(); ++i) ExpectOnHost(Get(i), model[i]);
  }
}

TEST_F(ResidencyOrderingTest, TwoThreadsShareAStreamer) {
  Build(4, kPinned);
  const auto streamer = Open(2 * kSize);
  const auto work = [&](size_t first, Stream& on) {
    for (size_t i = 0; i < 20; ++i) {
      const auto group = static_cast<uint8_t>(first + i % 2 * 2);
      FERRY_ASSERT_OK(streamer->Acquire(group, Pass::kForward, on));
      Expect(ValueOrDie(streamer->Get(std::to_string(group))), group, on);
      FERRY_ASSERT_OK(streamer->Release(group, on));
    }
  };
  std::thread thread([&] { work(0, *other_); });
  work(1, stream());
  thread.join();
}

TEST(ResidencyFailureTest, AChangeThatNeverGotHomeIsNotServedStale) {
  DeviceFixture fixture(SimDevice::Create());
  fixture.AllowDeviceFailure();
  Stream& stream = fixture.stream();
  const auto engine = MakeEngine(fixture.device());
  const auto tree = ValueOrDie(WeightTree::Create(*engine));
  FERRY_ASSERT_OK(tree->Add("w", Upload(*engine, stream, Bytes{1})));
  const std::vector<WeightGroup> groups = {{{"w"}}};
  auto streamer = ValueOrDie(WeightStreamer::Create(*tree, groups, {}, stream));
  FERRY_ASSERT_OK(streamer->Acquire(0, Pass::kForward, stream));
  FERRY_ASSERT_OK(streamer->MarkChanged("w"));
  fixture.device().Fail(absl::InternalError("broken"));
  FERRY_EXPECT_ERROR(streamer->Close(), kInternal, "broken");
  streamer.reset();
  FERRY_EXPECT_ERROR(tree->Get("w"), kFailedPrecondition, "freed");
}

}  // namespace
}  // namespace ferry::testing
