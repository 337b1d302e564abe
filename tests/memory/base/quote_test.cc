#include "ferry/memory/base/quote.h"

#include <string>

#include "gtest/gtest.h"

namespace ferry::internal {
namespace {

TEST(QuoteTest, KeepsOrdinaryText) {
  EXPECT_EQ(Quote(""), R"("")");
  EXPECT_EQ(Quote("café 模型 🚢"), R"("café 模型 🚢")");
}

TEST(QuoteTest, EscapesControlCharactersAndQuotes) {
  EXPECT_EQ(Quote(std::string("\0\n\x1b[\"\\", 6)), R"("\x00\n\x1b[\"\\")");
  EXPECT_EQ(Quote("\xc2\x9b"), R"("\xc2\x9b")");
}

TEST(QuoteTest, EscapesWhatIsNotUtf8) {
  EXPECT_EQ(Quote("409\xb6"), R"("409\xb6")");
  EXPECT_EQ(Quote("\xe6\xa8"), R"("\xe6\xa8")");                  // Cut off.
  EXPECT_EQ(Quote("\xc0\xaf"), R"("\xc0\xaf")");                  // Overlong.
  EXPECT_EQ(Quote("\xed\xa0\x80"), R"("\xed\xa0\x80")");          // Surrogate.
  EXPECT_EQ(Quote("\xf4\x90\x80\x80"), R"("\xf4\x90\x80\x80")");  // Too large.
}

TEST(QuoteTest, CutsBetweenCharacters) {
  EXPECT_EQ(Quote("café", 5), R"("café")");
  EXPECT_EQ(Quote("café", 4), R"("caf...")");
}

}  // namespace
}  // namespace ferry::internal
