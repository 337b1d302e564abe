#include "ferry/runtime/cursor.h"

#include <cstddef>
#include <string>

#include "ferry/loader/batching/permutation.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

LoaderCursor FullCursor() {
  return {.position = {1, 2, 3, 5'000'000'000},
          .batch_size = {49152, 2048, 128},
          .plan = {.rule = BatchRule::kDocumentAligned,
                   .bos_token = 0,
                   .merge_excess_documents = true,
                   .world_size = 8,
                   .shuffle_seed = 0,
                   .shuffle_block = 7},
          .data_name = "d\xe9j\xe0/*.bin",
          .data_shards = 9,
          .data_tokens = 10'000'000'000,
          .data_fingerprint = 0xfedcba9876543210};
}

TEST(CursorTest, SurvivesStorage) {
  for (const LoaderCursor& cursor : {FullCursor(), LoaderCursor()}) {
    EXPECT_EQ(ValueOrDie(ParseCursor(SerializeCursor(cursor))), cursor);
  }
}

TEST(CursorTest, NoPrefixOrFlippedBitGivesAnotherPlace) {
  const std::string bytes = SerializeCursor(FullCursor());
  for (size_t size = 0; size < bytes.size(); ++size) {
    FERRY_EXPECT_ERROR(ParseCursor(bytes.substr(0, size)), kDataLoss, "cursor");
  }
  for (size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
    std::string damaged = bytes;
    damaged[bit / 8] ^= static_cast<char>(1 << bit % 8);
    auto cursor = ParseCursor(damaged);
    if (!cursor.ok()) continue;
    cursor->data_name = FullCursor().data_name;
    EXPECT_EQ(*cursor, FullCursor()) << bit;
  }
}

TEST(CursorTest, RefusesALaterVersion) {
  FERRY_EXPECT_ERROR(ParseCursor("\x08\x02"), kFailedPrecondition, "version 2");
}

// If this fails, stored cursors mean other batches: raise their version.
TEST(CursorTest, TheShuffleOfVersionOneStaysAsItIs) {
  EXPECT_EQ(internal::Mix(1, 2), 0x860f92d16a5a7f91);
  EXPECT_EQ(internal::Permute(123, 100000, 42), 7009);
}

}  // namespace
}  // namespace ferry::testing
