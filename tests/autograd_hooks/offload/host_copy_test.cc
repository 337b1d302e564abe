#include "ferry/autograd_hooks/offload/host_copy.h"

#include <cstddef>
#include <memory>
#include <vector>

#include "ferry/memory/pinned_pool.h"
#include "ferry/tests/support/sim_test.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using internal::HostCopy;
using internal::HostCopyAllocator;

constexpr size_t kBlock = HostCopyAllocator::kSharedBlockSize;

class HostCopyTest : public SimTest {
 protected:
  std::shared_ptr<PinnedPool> Pool(size_t limit, size_t reserve) {
    return ValueOrDie(PinnedPool::Create(shared_device(),
                                         {.limit = limit, .reserve = reserve}));
  }

  FenceSet after_;
};

TEST_F(HostCopyTest, SmallCopiesShareABlockThatGoesWithTheLast) {
  const auto pool = Pool(kGiB, kMiB);
  HostCopyAllocator allocator(*pool);
  std::vector<HostCopy> copies;
  const std::byte* end = nullptr;
  for (size_t used = 0; used < kBlock; used += 4 * kKiB) {
    copies.push_back(ValueOrDie(allocator.Allocate(4 * kKiB - 3, after_)));
    ASSERT_EQ(copies.back().pieces.size(), 1);
    const auto& [storage, offset, size] = copies.back().pieces.front();
    EXPECT_EQ(size, 4 * kKiB - 3);
    EXPECT_GE(storage.data() + offset, end);
    end = storage.data() + offset + size;
  }
  EXPECT_EQ(pool->stats().live_bytes, kBlock);
  copies.push_back(ValueOrDie(allocator.Allocate(1, after_)));
  EXPECT_EQ(pool->stats().live_bytes, 2 * kBlock);
  copies.erase(copies.begin() + 1, copies.end());
  EXPECT_EQ(pool->stats().live_bytes, kBlock);
  copies.clear();
  EXPECT_EQ(pool->stats().live_bytes, 0);
}

TEST_F(HostCopyTest, EveryCopyInABlockFollowsItsEarlierUsers) {
  const auto pool = Pool(kGiB, kBlock);
  HostCopyAllocator allocator(*pool);
  sim()->Stall(stream());
  ValueOrDie(pool->Allocate(kBlock)).RecordFence(ValueOrDie(stream().Record()));
  std::vector<HostCopy> copies;
  for (int i = 0; i < 2; ++i) {
    FenceSet after;
    copies.push_back(ValueOrDie(allocator.Allocate(kKiB, after)));
    EXPECT_FALSE(after.empty());
  }
  EXPECT_EQ(pool->stats().reserved_bytes, kBlock);
  sim()->Resume(stream());
}

TEST_F(HostCopyTest, ATightPoolLosesNothingToSharing) {
  const auto pool = Pool(2 * kBlock, 2 * kBlock);
  HostCopyAllocator allocator(*pool);
  const HostCopy small = ValueOrDie(allocator.Allocate(4 * kKiB, after_));
  FERRY_EXPECT_OK(allocator.Allocate(2 * kBlock - 4 * kKiB, after_));
}

}  // namespace
}  // namespace ferry::testing
