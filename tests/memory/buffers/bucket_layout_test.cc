#include "ferry/memory/buffers/bucket_layout.h"

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using Ranges = std::vector<std::pair<size_t, size_t>>;

template <typename T>
Ranges RangesOf(const std::vector<T>& parts) {
  Ranges ranges;
  ranges.reserve(parts.size());
  for (const T& part : parts) {
    ranges.emplace_back(part.start, part.start + part.numel);
  }
  return ranges;
}

BucketLayout Plan(const std::vector<ParamSpec>& params,
                  const BucketOptions& options) {
  return ValueOrDie(BucketLayout::Plan(params, options));
}

std::vector<ParamSpec> FourParams() {
  return {{"a", {10, 10}}, {"b", {30}}, {"c", {7, 10}}, {"d", {}}};
}

TEST(BucketLayoutTest, ReversesAndCutsWithoutPadding) {
  const BucketLayout layout = Plan(FourParams(), {.bucket_size = 71});
  EXPECT_EQ(RangesOf(layout.params),
            (Ranges{{101, 201}, {71, 101}, {1, 71}, {0, 1}}));
  EXPECT_EQ(RangesOf(layout.buckets), (Ranges{{0, 71}, {71, 201}}));
  EXPECT_EQ(layout.buckets[0].params, (std::vector<size_t>{3, 2}));
  EXPECT_EQ(layout.numel, 201);
}

TEST(BucketLayoutTest, PadsForTheDistributedOptimizer) {
  BucketOptions options = {.data_parallel_size = 3,
                           .bucket_size = 100,
                           .use_distributed_optimizer = true};
  const BucketLayout layout = Plan(FourParams(), options);
  EXPECT_EQ(RangesOf(layout.params),
            (Ranges{{448, 548}, {384, 414}, {64, 134}, {0, 1}}));
  EXPECT_EQ(RangesOf(layout.buckets), (Ranges{{0, 384}, {384, 768}}));
  options.pad_for_bandwidth = true;
  EXPECT_EQ(RangesOf(Plan(FourParams(), options).buckets),
            (Ranges{{0, 196608}, {196608, 393216}}));
}

TEST(BucketLayoutTest, OnlyTheDistributedOptimizerSetsASharedEmbeddingApart) {
  std::vector<ParamSpec> params = FourParams();
  params[1].shared_embedding = true;
  EXPECT_EQ(RangesOf(Plan(params, {}).buckets), (Ranges{{0, 201}}));
  EXPECT_EQ(RangesOf(Plan(params, {.bucket_size = 100}).buckets),
            RangesOf(Plan(FourParams(), {.bucket_size = 100}).buckets));
  const BucketLayout sharded =
      Plan(params, {.use_distributed_optimizer = true});
  ASSERT_EQ(sharded.buckets.size(), 3);
  EXPECT_EQ(sharded.buckets[1].params, std::vector<size_t>{1});
}

TEST(BucketLayoutTest, DefaultBucketSizeGrowsWithTheRanks) {
  const std::vector<ParamSpec> params(6000, {"p", {1'000'000}});
  EXPECT_EQ(Plan(params, {.data_parallel_size = 8}).buckets[0].numel,
            40'000'000);
  const BucketLayout wide = Plan(params, {.data_parallel_size = 64});
  EXPECT_EQ(wide.buckets[0].numel, 64'000'000);
  EXPECT_EQ(wide.numel, 6'000'000'000);
}

TEST(BucketLayoutTest, RefusesNonsense) {
  const auto plan = [](const std::vector<ParamSpec>& params,
                       const BucketOptions& options) {
    return BucketLayout::Plan(params, options);
  };
  FERRY_EXPECT_ERROR(plan({}, {.data_parallel_size = 0}), kInvalidArgument,
                     "data_parallel_size");
  FERRY_EXPECT_ERROR(plan({}, {.bucket_size = 0}), kInvalidArgument,
                     "bucket_size");
  FERRY_EXPECT_ERROR(plan({}, {.pad_for_bandwidth = true}), kInvalidArgument,
                     "use_distributed_optimizer");
  FERRY_EXPECT_ERROR(plan({{"w", {-1}}}, {}), kInvalidArgument, "\"w\"");
  const ParamSpec huge = {"w", {int64_t{1} << 49}};
  FERRY_EXPECT_ERROR(plan({huge, huge, huge}, {}), kInvalidArgument, "exceeds");
  EXPECT_TRUE(Plan({}, {}).buckets.empty());
}

TEST(BucketLayoutTest, RandomLayoutsKeepTheRules) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<ParamSpec> params(1 + random() % 20);
    for (ParamSpec& param : params) {
      param.shape = {static_cast<int64_t>(random() % 500)};
      param.shared_embedding = random() % 8 == 0;
    }
    const size_t ranks = 1 + random() % 7;
    const BucketLayout layout =
        Plan(params, {.data_parallel_size = ranks,
                      .bucket_size = 1 + random() % 1500,
                      .use_distributed_optimizer = true});
    size_t end = 0;
    size_t expected = params.size();
    for (size_t b = 0; b < layout.buckets.size(); ++b) {
      const BucketLayout::Bucket& bucket = layout.buckets[b];
      ASSERT_EQ(bucket.start, end);
      for (const size_t i : bucket.params) {
        const BucketLayout::Param& param = layout.params[i];
        ASSERT_EQ(i, --expected);
        ASSERT_EQ(param.bucket, b);
        ASSERT_EQ(param.start, (end + 63) / 64 * 64);
        ASSERT_TRUE(!params[i].shared_embedding || bucket.params.size() == 1);
        end = param.start + param.numel;
      }
      ASSERT_LE(end, bucket.start + bucket.numel);
      end = bucket.start + bucket.numel;
      ASSERT_EQ(end % std::lcm(ranks, 128), 0);
    }
    ASSERT_EQ(expected, 0);
    ASSERT_EQ(end, layout.numel);
  }
}

}  // namespace
}  // namespace ferry::testing
