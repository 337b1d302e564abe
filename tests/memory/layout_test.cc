// The parts of //memory that need no device.

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/free_list.h"
#include "ferry/memory/host_limits.h"
#include "ferry/memory/strided_plan.h"
#include "ferry/memory/tensor.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using internal::Extent;

TEST(DTypeTest, NamesReadBack) {
  for (int i = 0; i < kDTypeCount; ++i) {
    const auto dtype = static_cast<DType>(i);
    EXPECT_EQ(ValueOrDie(ParseDType(DTypeName(dtype))), dtype);
  }
  EXPECT_EQ(SizeOf(ValueOrDie(ParseDType("BF16"))), 2);
  FERRY_EXPECT_ERROR(ParseDType("half-ish"), kInvalidArgument, "bfloat16");
}

TEST(LayoutTest, MeasuresViews) {
  const Layout gapped =
      ValueOrDie(Layout::Strided(DType::kFloat32, {3, 2}, {10, 2}));
  EXPECT_EQ(gapped.nbytes(), 24);
  EXPECT_EQ(gapped.span_bytes(), 92);
  EXPECT_FALSE(gapped.is_contiguous());
  EXPECT_EQ(ValueOrDie(Layout::Strided(DType::kInt8, {9}, {0})).span_bytes(),
            1);
  EXPECT_TRUE(ValueOrDie(Layout::Strided(DType::kInt8, {1, 4}, {99, 1}))
                  .is_contiguous());
  EXPECT_EQ(ValueOrDie(Layout::Contiguous(DType::kInt64, {})).nbytes(), 8);
  EXPECT_EQ(ValueOrDie(Layout::Contiguous(DType::kInt64, {4, 0})).numel(), 0);
  EXPECT_EQ(ValueOrDie(Layout::Contiguous(DType::kBFloat16, {3 << 20, 1024}))
                .nbytes(),
            6 * kGiB);
}

TEST(LayoutTest, RefusesImpossibleViews) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  FERRY_EXPECT_ERROR(Layout::Contiguous(DType::kInt8, {kHuge, kHuge, kHuge}),
                     kInvalidArgument, "1 PiB");
  FERRY_EXPECT_ERROR(Layout::Strided(DType::kInt8, {kHuge}, {kHuge}),
                     kInvalidArgument, "1 PiB");
  FERRY_EXPECT_ERROR(Layout::Contiguous(DType::kInt8, {2, -1}),
                     kInvalidArgument, "negative");
  const Storage storage = ValueOrDie(Storage::AllocatePageable(16));
  FERRY_EXPECT_OK(Tensor::View(storage, DType::kInt32, {3}, 4));
  FERRY_EXPECT_ERROR(Tensor::View(storage, DType::kInt32, {3}, 8), kOutOfRange,
                     "has 16");
}

TEST(StridedPlanTest, MergesDimensionsAndWidensElements) {
  const Storage storage = ValueOrDie(Storage::AllocatePageable(kMiB));
  const auto view = [&](const Dims& strides) {
    return ValueOrDie(Tensor::View(
        storage,
        ValueOrDie(Layout::Strided(DType::kBFloat16, {4, 5, 64}, strides))));
  };
  const StridedCopy rows = ValueOrDie(
      internal::PlanStridedCopy(view({320, 64, 1}), view({640, 128, 1})));
  EXPECT_EQ(rows.element_size, 16);
  ASSERT_EQ(rows.rank, 2);
  EXPECT_EQ(rows.shape[0], 20);
  EXPECT_EQ(rows.shape[1], 8);
  EXPECT_TRUE(internal::IsFlat(ValueOrDie(
      internal::PlanStridedCopy(view({1, 4, 20}), view({1, 4, 20})))));
  FERRY_EXPECT_ERROR(
      internal::PlanStridedCopy(view({0, 64, 1}), view({320, 64, 1})),
      kInvalidArgument, "overlap");
}

TEST(FreeListTest, MergesWithinASlabAndTakesTheBestFit) {
  internal::FreeList list;
  list.Insert({0, 100, 0, {}});
  list.Insert({200, 100, 0, {}});
  list.Insert({300, 50, 300, {}});
  list.Insert({100, 100, 0, {}});
  EXPECT_EQ(list.count(), 2);
  EXPECT_FALSE(list.TakeBestFit(301));
  EXPECT_EQ(list.TakeBestFit(40).value_or(Extent()).address, 300);
  EXPECT_EQ(list.TakeUpTo(1000).value_or(Extent()).size, 300);
  EXPECT_EQ(list.bytes(), 10);
}

TEST(FreeListTest, SlabsWasteLittleAtAnyRequestSize) {
  for (int k = 10; k <= 30; ++k) {
    const size_t request = (size_t{1} << k) + 256;
    size_t reserved = 0;
    size_t capacity = 0;
    int slabs = 0;
    for (; capacity < 8 * kGiB; ++slabs) {
      const size_t size = internal::NextSlabSize(request, reserved, kMaxBytes);
      if (capacity > kGiB) {
        EXPECT_LE(reserved + size, (capacity + request) / 100 * 105) << k;
      }
      reserved += size;
      capacity += size / request * request;
    }
    EXPECT_LT(slabs, 180) << k;
  }
}

TEST(HostLimitsTest, TakesTheLeastLimitOfTheCgroupAndItsAncestors) {
  const std::string root = ::testing::TempDir() + "/cgroups";
  const auto write = [&](const std::string& path, const std::string& text) {
    std::filesystem::create_directories(
        std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  };
  write("/proc/self/cgroup", "0::/job/step\n");
  write("/sys/fs/cgroup/job/step/memory.max", "max\n");
  write("/sys/fs/cgroup/job/memory.max", "1048576\n");
  EXPECT_EQ(HostMemoryLimit(root), kMiB);
  write("/proc/self/cgroup", "5:cpu:/a\n4:memory:/docker/unseen\n");
  write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "2097152\n");
  EXPECT_EQ(HostMemoryLimit(root), 2 * kMiB);
}

// NOLINTBEGIN(concurrency-mt-unsafe): there is one thread.
TEST(HostLimitsTest, RanksShareTheHost) {
  const size_t alone = DefaultPinnedLimit();
  setenv("SLURM_STEP_TASKS_PER_NODE", "4(x2),3", 1);
  EXPECT_EQ(LocalRankCount(), 4);
  setenv("LOCAL_WORLD_SIZE", "8", 1);
  EXPECT_EQ(DefaultPinnedLimit(), RoundDown(alone / 8, kMiB));
  unsetenv("LOCAL_WORLD_SIZE");
  unsetenv("SLURM_STEP_TASKS_PER_NODE");
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace
}  // namespace ferry::testing
