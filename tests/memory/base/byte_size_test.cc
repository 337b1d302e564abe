#include "ferry/memory/base/byte_size.h"

#include <cstddef>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

TEST(ByteSizeTest, ReadsSizesAsPeopleWriteThem) {
  const std::vector<std::pair<std::string, size_t>> cases = {
      {"0", 0},
      {"4096", 4096},
      {"12 bytes", 12},
      {"8GiB", 8 * kGiB},
      {"8g", 8 * kGiB},
      {"8Gi", 8 * kGiB},
      {" 8 gB\r", 8'000'000'000},
      {"8\xc2\xa0GiB", 8 * kGiB},
      {"512 MB", 512'000'000},
      {"1.5GiB", 1536 * kMiB},
      {".5kib", 512},
      {"0.1GB", 100'000'000},
      {"1.0005KB", 1000},
      {"Unlimited", kUnlimited},
      {"1PiB", kMaxBytes}};
  for (const auto& [text, size] : cases) {
    EXPECT_EQ(ParseByteSize(text).value_or(1), size) << text;
  }
}

TEST(ByteSizeTest, NamesWhatIsWrong) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "write a number"},
      {"GiB", "write a number"},
      {"1,5GB", "comma"},
      {"-1", "negative"},
      {"8 GBit", "the units are"},
      {"1e9", "the units are"},
      {"1.5", "fraction of a byte"},
      {"1025TiB", "1 PiB"},
      {"99999999999999999999999999999999999999999999", "1 PiB"},
      {std::string(65, '1'), "64 characters"}};
  for (const auto& [text, why] : cases) {
    FERRY_EXPECT_ERROR(ParseByteSize(text), kInvalidArgument, why) << text;
  }
}

TEST(ByteSizeTest, ExactTextReadsBack) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 1000; ++i) {
    const size_t size = (random() % 1000) << (random() % 41);
    EXPECT_EQ(ParseByteSize(FormatBytesExactly(size)).value_or(1), size);
  }
  EXPECT_EQ(FormatBytesExactly(1536 * kMiB), "1536MiB");
  EXPECT_EQ(FormatBytes(1536 * kMiB), "1.50 GiB");
}

TEST(ByteSizeTest, ArithmeticRefusesToOverflow) {
  EXPECT_EQ(CheckedMul(kGiB, 5), 5 * kGiB);
  EXPECT_FALSE(CheckedMul(size_t{1} << 32, size_t{1} << 32));
  EXPECT_FALSE(CheckedAdd(kUnlimited, 2));
  EXPECT_FALSE(CheckedAdd(kMaxBytes, 1));
}

}  // namespace
}  // namespace ferry::testing
