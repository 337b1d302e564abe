#include "ferry/memory/pinned_pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "ferry/memory/base/byte_size.h"
#include "ferry/tests/support/sim_test.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

class PinnedPoolTest : public SimTest {
 protected:
  std::shared_ptr<PinnedPool> MakePool(size_t limit = kGiB) {
    return ValueOrDie(PinnedPool::Create(shared_device(), {.limit = limit}));
  }

  // Has the device write `block` some time from now.
  void WriteSlowly(const Storage& block) {
    Delay(stream());
    FERRY_ASSERT_OK(stream().Fill(block.data(), 7, block.size()));
    block.RecordFence(ValueOrDie(stream().Record()));
  }
};

TEST_F(PinnedPoolTest, SizesJustAboveAPowerOfTwoWasteLittle) {
  const auto pool = MakePool();
  std::vector<Storage> blocks;
  blocks.reserve(128);
  for (int i = 0; i < 128; ++i) {
    blocks.push_back(ValueOrDie(pool->Allocate(4 * kMiB + 1)));
  }
  EXPECT_LE(pool->stats().reserved_bytes, 512 * kMiB / 100 * 105);
}

TEST_F(PinnedPoolTest, AForkedChildReadsTheBlocksThatTheHostMayRead) {
  const auto pool = MakePool();
  // It leaves free memory in a slab that a child does not inherit.
  FERRY_ASSERT_OK(pool->AllocateScattered(kKiB).status());
  const Storage for_host = ValueOrDie(pool->Allocate(kKiB));
  const Storage download =
      ValueOrDie(pool->AllocateForDownload(kKiB)).pieces.front();
  *for_host.data() = std::byte{3};
  *download.data() = std::byte{4};
  const pid_t child = fork();
  if (child == 0) _exit(static_cast<int>(*for_host.data() | *download.data()));
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_TRUE(WIFEXITED(status));
  EXPECT_EQ(WEXITSTATUS(status), 7);
}

TEST_F(PinnedPoolTest, TheSlabThatReachesTheLimitServesTheHostToo) {
  const auto pool = MakePool(kMiB);
  const auto held = ValueOrDie(pool->AllocateScattered(kKiB));
  FERRY_EXPECT_OK(pool->Allocate(kKiB).status());
}

TEST_F(PinnedPoolTest, ABlockInFlightIsNotLentToTheHost) {
  const auto pool = MakePool();
  Storage block = ValueOrDie(pool->Allocate(2 * kMiB));
  const std::byte* address = block.data();
  WriteSlowly(block);
  block.Reset();
  EXPECT_NE(ValueOrDie(pool->Allocate(2 * kMiB)).data(), address);
  EXPECT_EQ(sim()->counters().forced_waits, 0);
}

TEST_F(PinnedPoolTest, StreamsTakeOverBlocksInFlight) {
  const auto pool = MakePool();
  WriteSlowly(ValueOrDie(pool->Allocate(2 * kMiB)));
  const auto other = NewStream();
  for (const bool whole : {true, false}) {
    const PinnedPool::Scattered block = ValueOrDie(
        whole ? pool->AllocateForStreams(kMiB) : pool->AllocateScattered(kMiB));
    FERRY_ASSERT_OK(other->WaitFor(block.after));
    FERRY_ASSERT_OK(other->Fill(block.pieces[0].data(), 1, kMiB));
    block.pieces[0].RecordStream(*other);
  }
  EXPECT_EQ(pool->stats().slabs_pinned, 1);
  EXPECT_EQ(sim()->counters().forced_waits, 0);
}

TEST_F(PinnedPoolTest, AtTheLimitItWaitsIfThatHelpsAndOtherwiseExplains) {
  const auto pool = MakePool(2 * kMiB);
  WriteSlowly(ValueOrDie(pool->Allocate(2 * kMiB)));
  const Storage held = ValueOrDie(pool->Allocate(kMiB + kKiB));
  EXPECT_EQ(pool->stats().limit_waits, 1);
  FERRY_EXPECT_ERROR(pool->Allocate(kMiB), kResourceExhausted,
                     "raise pinned_pool.limit");
  FERRY_EXPECT_ERROR(pool->AllocateScattered(kMiB), kResourceExhausted,
                     "of the limit of 2.00 MiB");
  FERRY_EXPECT_OK(pool->Allocate(kKiB));
}

TEST_F(PinnedPoolTest, IdleSlabsGiveWayToALargerBlock) {
  const auto pool = MakePool(8 * kMiB);
  FERRY_ASSERT_OK(pool->Allocate(3 * kMiB));
  FERRY_ASSERT_OK(pool->Allocate(7 * kMiB));
  EXPECT_LE(pool->stats().peak_reserved_bytes, 8 * kMiB);
}

TEST_F(PinnedPoolTest, TrimReturnsAllButWhatIsInFlight) {
  const auto pool = MakePool();
  std::vector<Storage> blocks(4);
  for (Storage& block : blocks) block = ValueOrDie(pool->Allocate(16 * kMiB));
  sim()->Stall(stream());
  WriteSlowly(blocks[1]);
  blocks.clear();
  FERRY_ASSERT_OK(pool->Trim());
  EXPECT_EQ(pool->stats().reserved_bytes, 16 * kMiB);
  FERRY_ASSERT_OK(stream().Synchronize());
  FERRY_ASSERT_OK(pool->Trim());
  EXPECT_EQ(pool->stats().reserved_bytes, 0);
}

TEST_F(PinnedPoolTest, ABlockOutlivesItsPoolAndThePoolItsTransfers) {
  Storage block = ValueOrDie(MakePool()->Allocate(kKiB));
  WriteSlowly(block);
  block.Reset();
  EXPECT_TRUE(sim()->leaks().empty());
  EXPECT_EQ(sim()->counters().forced_waits, 1);
}

TEST_F(PinnedPoolTest, ChangingSizesDoNotGrowIt) {
  const auto pool = MakePool();
  FERRY_ASSERT_OK(pool->AllocateScattered(8 * kMiB));
  std::mt19937 random(1);
  std::vector<PinnedPool::Scattered> held(8);
  for (int i = 0; i < 2000; ++i) {
    PinnedPool::Scattered& slot = held[random() % held.size()];
    slot = {};
    slot = ValueOrDie(pool->AllocateScattered(kMiB - random() % (kMiB / 2)));
  }
  EXPECT_EQ(pool->stats().reserved_bytes, 8 * kMiB);
}

TEST_F(PinnedPoolTest, ALargeRequestInPiecesPinsOnlyWhatIsMissing) {
  const auto pool = MakePool();
  FERRY_ASSERT_OK(pool->AllocateScattered(64 * kMiB));
  FERRY_ASSERT_OK(pool->AllocateScattered(65 * kMiB));
  EXPECT_EQ(pool->stats().reserved_bytes, 66 * kMiB);
}

TEST_F(PinnedPoolTest, TryingTakesOnlyWhatIsPinnedAlready) {
  const auto pool = MakePool();
  WriteSlowly(ValueOrDie(pool->Allocate(2 * kMiB)));
  FERRY_EXPECT_ERROR(pool->TryAllocateForStreams(3 * kMiB), kResourceExhausted,
                     "no free piece");
  EXPECT_FALSE(ValueOrDie(pool->TryAllocateForStreams(kMiB)).after.empty());
  EXPECT_EQ(pool->stats().slabs_pinned, 1);
  EXPECT_EQ(sim()->counters().forced_waits, 0);
}

TEST_F(PinnedPoolTest, KeepsBytesFreeAsFarAsTheLimitAllows) {
  const auto pool = MakePool(8 * kMiB);
  const Storage held = ValueOrDie(pool->Allocate(2 * kMiB));
  for (int again = 0; again < 2; ++again) {
    FERRY_ASSERT_OK(pool->KeepFree(3 * kMiB));
    EXPECT_EQ(pool->stats().reserved_bytes, 5 * kMiB);
  }
  FERRY_ASSERT_OK(pool->KeepFree(kGiB));
  EXPECT_EQ(pool->stats().reserved_bytes, 8 * kMiB);
  EXPECT_EQ(pool->stats().peak_live_bytes, 2 * kMiB);
}

TEST_F(PinnedPoolTest, MemoryKeptFreeAlsoServesLargerBlocksLater) {
  const auto pool = MakePool();
  const auto step = [&](size_t count, size_t size) {
    std::vector<PinnedPool::Scattered> blocks;
    for (size_t i = 0; i < count; ++i) {
      blocks.push_back(ValueOrDie(pool->AllocateForStreams(size)));
      FERRY_ASSERT_OK(pool->KeepFree(40 * kMiB));
    }
  };
  step(16, 11 * kMiB);
  const size_t reserved = pool->stats().reserved_bytes;
  step(14, 12 * kMiB);
  EXPECT_EQ(pool->stats().reserved_bytes, reserved);
}

TEST_F(PinnedPoolTest, ReservesAtOnceWithinTheLimit) {
  EXPECT_EQ(ValueOrDie(PinnedPool::Create(shared_device(),
                                          {.limit = kGiB, .reserve = kMiB}))
                ->stats()
                .reserved_bytes,
            kMiB);
  FERRY_EXPECT_ERROR(
      PinnedPool::Create(shared_device(), {.limit = kKiB, .reserve = kMiB}),
      kInvalidArgument, "pinned_pool.reserve");
}

TEST_F(PinnedPoolTest, ThreadsGrowAndTrimAtOnce) {
  const auto pool = ValueOrDie(
      PinnedPool::Create(device().shared_from_this(), {.limit = kGiB}));
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (size_t id = 0; id < 4; ++id) {
    threads.emplace_back([&, id] {
      for (int round = 0; round < 30; ++round) {
        FERRY_EXPECT_OK(pool->Allocate((2 + id) * kMiB));
        FERRY_EXPECT_OK(pool->AllocateScattered(5 * kMiB));
        FERRY_EXPECT_OK(pool->KeepFree(kMiB));
        FERRY_EXPECT_OK(pool->Trim());
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(pool->stats().live_bytes, 0);
  EXPECT_EQ(pool->stats().reserved_bytes, 0);
}

TEST_F(PinnedPoolTest, ThreadsGetDistinctBlocks) {
  const auto pool = MakePool();
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (uint8_t id = 0; id < 4; ++id) {
    threads.emplace_back([&, id] {
      for (size_t i = 1; i <= 100; ++i) {
        const Storage block = ValueOrDie(pool->Allocate(i * 9000));
        std::memset(block.data(), id, block.size());
        std::this_thread::yield();
        EXPECT_EQ(block.data()[block.size() / 2], std::byte{id});
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(pool->stats().live_bytes, 0);
}

}  // namespace
}  // namespace ferry::testing
