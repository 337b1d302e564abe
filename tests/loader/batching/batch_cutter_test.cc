#include "ferry/loader/batching/batch_cutter.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <vector>

#include "ferry/loader/batching/permutation.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/tests/loader/token_files.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

constexpr int32_t kBos = 0;
constexpr BatchPlan kDocuments = {.rule = BatchRule::kDocumentAligned,
                                  .bos_token = kBos};

struct Cut {
  Tokens inputs;
  Tokens targets;
  Tokens cum_seqlens;

  auto operator<=>(const Cut&) const = default;
};

absl::StatusOr<std::vector<Cut>> CutAll(
    const std::shared_ptr<const TokenSource>& source, const BatchPlan& plan,
    const BatchSize& size, uint64_t epochs = 1) {
  internal::BatchCutter cutter(source, epochs);
  std::vector<Cut> cuts;
  std::optional<BatchPosition> at = BatchPosition();
  while (true) {
    Cut cut = {Tokens(size.tokens), {}, Tokens(size.cum_seqlens_rows)};
    std::vector<int64_t> targets(size.tokens);
    FERRY_ASSIGN_OR_RETURN(at, cutter.Cut(plan, size, *at,
                                          {{cut.inputs.data(), false},
                                           {targets.data(), true},
                                           absl::MakeSpan(cut.cum_seqlens)}));
    if (!at) return cuts;
    cut.targets.assign(targets.begin(), targets.end());
    cuts.push_back(cut);
  }
}

Cut FromRun(const int32_t* run, size_t n) {
  return {{run, run + n}, {run + 1, run + n + 1}, {}};
}

// The two rules, written plainly over shards in memory.

void CutContiguous(const Tokens& shard, const BatchPlan& plan, size_t n,
                   std::vector<Cut>& cuts) {
  for (size_t i = 0; i < (shard.size() - 1) / (plan.world_size * n); ++i) {
    cuts.push_back(FromRun(&shard[(i * plan.world_size + plan.rank) * n], n));
  }
}

void CutDocuments(const Tokens& shard, const BatchPlan& plan,
                  const BatchSize& size, std::vector<Cut>& cuts) {
  const size_t n = size.tokens;
  auto next = std::find(shard.begin(), shard.end(), kBos);
  while (true) {
    Cut ours;
    for (int rank = 0; rank < plan.world_size; ++rank) {
      Tokens run;
      Tokens ends = {0};
      while (run.size() <= n) {
        if (next == shard.end()) return;
        const auto start = next;
        next = std::find(start + 1, shard.end(), kBos);
        const size_t length = std::min<size_t>(
            {static_cast<size_t>(next - start), n + 1 - run.size(),
             size.sequence_length == 0 ? n + 1 : size.sequence_length});
        run.insert(run.end(), start, start + length);
        ends.push_back(static_cast<int32_t>(run.size()));
      }
      --ends.back();
      ends.resize(size.cum_seqlens_rows, static_cast<int32_t>(n));
      if (rank != plan.rank) continue;
      ours = FromRun(run.data(), n);
      ours.cum_seqlens = ends;
    }
    cuts.push_back(ours);
  }
}

// Token i is i + 1, or a BOS.
Tokens RandomDocuments(size_t size, size_t mean_length, std::mt19937& random) {
  Tokens tokens = CountingTokens(size, 1);
  for (int32_t& token : tokens) {
    if (random() % mean_length == 0) token = kBos;
  }
  return tokens;
}

class BatchCutterTest : public ::testing::Test, public TempFolder {};

TEST_F(BatchCutterTest, CutsDocumentsOfAWorkedExample) {
  const auto source =
      Source({{9, 0, 1, 2, 3, 4, 0, 5, 0, 6, 7, 8, 0, 0, 1, 2, 0, 3, 4, 0}});
  const std::vector<Cut> expected = {
      {{0, 1, 2, 0, 5, 0}, {1, 2, 0, 5, 0, 6}, {0, 3, 5, 6, 6}},
      {{0, 0, 1, 2, 0, 3}, {0, 1, 2, 0, 3, 4}, {0, 1, 4, 6, 6}}};
  EXPECT_EQ(ValueOrDie(CutAll(source, kDocuments, {6, 3, 5})), expected);
}

TEST_F(BatchCutterTest, AgreesWithThePlainRules) {
  for (uint32_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    // Some batches and documents are longer than the reader's window.
    const size_t scale = seed % 20 == 0 ? 30000 : 12;
    const size_t n = scale / 2 + random() % scale;
    BatchPlan plan = {.world_size = static_cast<int>(1 + random() % 3)};
    plan.rank = static_cast<int>(random() % plan.world_size);
    std::vector<Tokens> shards;
    for (const size_t size :
         {n * (scale > 12 ? 9 : 80), size_t{1}, 3 * n + 1}) {
      shards.push_back(RandomDocuments(size, 1 + random() % (n / 2), random));
    }
    const auto source = Source(shards);

    std::vector<Cut> expected;
    for (const Tokens& shard : shards) CutContiguous(shard, plan, n, expected);
    EXPECT_TRUE(ValueOrDie(CutAll(source, plan, {n})) == expected);

    plan.rule = BatchRule::kDocumentAligned;
    plan.bos_token = kBos;
    const BatchSize size = {n, seed % 3 == 0 ? n / 2 : 0, n + 2};
    expected.clear();
    for (const Tokens& shard : shards)
      CutDocuments(shard, plan, size, expected);
    ASSERT_FALSE(expected.empty());
    EXPECT_TRUE(ValueOrDie(CutAll(source, plan, size)) == expected);
  }
}

TEST_F(BatchCutterTest, MarksDocumentsInContiguousBatches) {
  const auto source = Source({{0, 1, 0, 0, 2, 3, 4, 0, 0}});
  const auto cuts = ValueOrDie(CutAll(source, {.bos_token = kBos}, {4, 0, 4}));
  ASSERT_EQ(cuts.size(), 2);
  EXPECT_EQ(cuts[0].cum_seqlens, (Tokens{0, 2, 3, 4}));
  EXPECT_EQ(cuts[1].cum_seqlens, (Tokens{0, 3, 4, 4}));
}

TEST_F(BatchCutterTest, TooManyDocumentsFailOrMerge) {
  const auto source = Source({{0, 1, 0, 2, 0, 3, 4}});
  FERRY_EXPECT_ERROR(CutAll(source, kDocuments, {6, 0, 3}), kResourceExhausted,
                     "shard0.bin: a batch has 3 documents");
  BatchPlan merging = kDocuments;
  merging.merge_excess_documents = true;
  EXPECT_EQ(ValueOrDie(CutAll(source, merging, {6, 0, 3}))[0].cum_seqlens,
            (Tokens{0, 2, 6}));
}

TEST_F(BatchCutterTest, DataWithoutOneBatchFailsInsteadOfLooping) {
  const auto source = Source({CountingTokens(8, 1), CountingTokens(8, 1)});
  FERRY_EXPECT_ERROR(CutAll(source, {}, {8}, 0), kInvalidArgument,
                     "no shard is long enough");
  FERRY_EXPECT_ERROR(CutAll(source, kDocuments, {2, 0, 4}, 0), kInvalidArgument,
                     "check bos_token");
}

TEST_F(BatchCutterTest, ShufflingReordersEachEpochAndSplitsItAmongRanks) {
  const auto source = Source({CountingTokens(161), CountingTokens(161, 1000),
                              CountingTokens(81, 2000)});
  const std::vector<Cut> in_order = ValueOrDie(CutAll(source, {}, {8}));
  BatchPlan plan = {.shuffle_seed = 1, .shuffle_block = 8};
  const std::vector<Cut> twice = ValueOrDie(CutAll(source, plan, {8}, 2));
  ASSERT_EQ(twice.size(), 100);
  const std::vector<Cut> first(twice.begin(), twice.begin() + 50);
  const std::vector<Cut> second(twice.begin() + 50, twice.end());
  EXPECT_TRUE(first != in_order && first != second);
  EXPECT_TRUE(std::ranges::is_permutation(first, in_order));
  EXPECT_TRUE(std::ranges::is_permutation(second, in_order));

  plan.world_size = 2;
  plan.rank = 1;
  const std::vector<Cut> odd = ValueOrDie(CutAll(source, plan, {8}));
  ASSERT_EQ(odd.size(), 25);
  for (size_t i = 0; i < odd.size(); ++i) EXPECT_EQ(odd[i], first[2 * i + 1]);
  plan.shuffle_seed = 2;
  EXPECT_TRUE(ValueOrDie(CutAll(source, plan, {8})) != odd);
}

TEST_F(BatchCutterTest, BatchesThatSpanShuffledBlocksKeepTrueTargets) {
  std::set<int32_t> seen;
  for (const Cut& cut :
       ValueOrDie(CutAll(Source({CountingTokens(101)}),
                         {.shuffle_seed = 3, .shuffle_block = 7}, {10}))) {
    for (size_t i = 0; i < 10; ++i)
      EXPECT_EQ(cut.targets[i], cut.inputs[i] + 1);
    seen.insert(cut.inputs.begin(), cut.inputs.end());
  }
  EXPECT_EQ(seen.size(), 100);
}

TEST_F(BatchCutterTest, ShuffledDocumentsComeOnceEach) {
  // Documents of 3 tokens, in blocks that cut through them.
  Tokens tokens;
  for (int32_t i = 1; i <= 120; ++i) tokens.insert(tokens.end(), {kBos, i, i});
  BatchPlan plan = kDocuments;
  plan.shuffle_seed = 5;
  plan.shuffle_block = 7;
  Tokens order;
  for (const Cut& cut : ValueOrDie(CutAll(Source({tokens}), plan, {5, 0, 3}))) {
    const int32_t a = cut.inputs[1];
    const int32_t b = cut.inputs[4];
    EXPECT_EQ(cut, (Cut{{kBos, a, a, kBos, b}, {a, a, kBos, b, b}, {0, 3, 5}}));
    order.insert(order.end(), {a, b});
  }
  EXPECT_NE(order, CountingTokens(120, 1));
  EXPECT_TRUE(std::ranges::is_permutation(order, CountingTokens(120, 1)));
}

TEST(PermutationTest, IsABijectionThatSpreadsEvenly) {
  for (uint64_t size = 1; size < 70; ++size) {
    std::set<uint64_t> seen;
    for (uint64_t i = 0; i < size; ++i) {
      seen.insert(internal::Permute(i, size, 9));
    }
    EXPECT_EQ(seen.size(), size);
    EXPECT_EQ(*seen.rbegin(), size - 1);
  }
  std::vector<int> firsts(5);
  for (uint64_t seed = 0; seed < 5000; ++seed) {
    ++firsts[internal::Permute(0, 5, internal::Mix(0, seed))];
  }
  for (const int count : firsts) EXPECT_NEAR(count, 1000, 120);
}

}  // namespace
}  // namespace ferry::testing
