// Runs a fuzz target as an ordinary test, on seeded mutations of its inputs.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/loader/batching/permutation.h"
#include "ferry/tests/fuzz/target.h"
#include "gtest/gtest.h"

namespace ferry::fuzz {
namespace {

constexpr uint64_t kMutations = 2000;

constexpr auto kEdgeNumbers = std::to_array<uint64_t>(
    {0, 1, 0x7f, 0x80, 0xff, 0x7fff, 0x10000, 0x7fffffff, 0x80000000,
     0x100000000, (1ULL << 50) + 1, INT64_MAX, 1ULL << 63, UINT64_MAX});

constexpr auto kEdgeTexts = std::to_array<absl::string_view>(
    {"-", "\"", "{", "}", "[", "]", ",", "\\u0000", "\\ud800", "\\", "1e999",
     "nan", "\r\n", "\x1b[2J", "\xef\xbb\xbf", "\xc3"});

class Mutator {
 public:
  Mutator(std::vector<std::string> inputs, uint64_t seed)
      : inputs_(std::move(inputs)), seed_(seed) {}

  std::string Next() {
    std::string input = Pick(inputs_);
    for (size_t edits = 1 + Below(3); edits > 0; --edits) Edit(input);
    return input;
  }

 private:
  size_t Below(size_t limit) { return internal::Mix(seed_, ++draws_) % limit; }

  template <typename List>
  const List::value_type& Pick(const List& list) {
    return list[Below(list.size())];
  }

  void Edit(std::string& input) {
    // Binary formats have their fields near the start.
    const size_t reach = Below(2) == 0 ? 64 : input.size();
    const size_t at = Below(std::min(reach, input.size()) + 1);
    const size_t left = input.size() - at;
    const uint64_t number = Pick(kEdgeNumbers);
    switch (Below(8)) {
      case 0:
        input.resize(at);
        break;
      case 1:
        input.erase(at, 1 + Below(8));
        break;
      case 2:
        input.insert(at, Pick(kEdgeTexts));
        break;
      case 3:
        input.insert(at, absl::StrCat(number));
        break;
      case 4:
        std::memcpy(&input[at], &number, std::min(left, size_t{1} << Below(4)));
        break;
      case 5: {
        const std::string& other = Pick(inputs_);
        const size_t from = Below(other.size() + 1);
        input.insert(at, other, from, Below(64));
        break;
      }
      default:
        if (left > 0) input[at] = static_cast<char>(input[at] ^ 1 << Below(8));
    }
  }

  std::vector<std::string> inputs_;
  uint64_t seed_;
  uint64_t draws_ = 0;
};

// From a block of just its size, so that a sanitizer sees a read past the end.
Verdict TryCopy(const std::string& input) {
  const std::vector<char> copy(input.begin(), input.end());
  return Try({copy.data(), copy.size()});
}

TEST(FuzzTest, ValidInputsAreAccepted) {
  // tools/scripts/fuzz starts its corpus from them.
  const char* corpus = std::getenv("FERRY_FUZZ_CORPUS");  // NOLINT(*-mt-unsafe)
  int number = 0;
  for (const std::string& input : ValidInputs()) {
    const Verdict verdict = TryCopy(input);
    EXPECT_TRUE(verdict.value_or(false))
        << "input " << number << ": " << verdict.status();
    if (corpus != nullptr) {
      std::ofstream file(absl::StrCat(corpus, "/valid-", number));
      EXPECT_TRUE((file << input).flush().good());
    }
    ++number;
  }
}

TEST(FuzzTest, MutatedInputsAreAcceptedOrRefusedCleanly) {
  Mutator mutator(ValidInputs(), GTEST_FLAG_GET(random_seed));
  uint64_t accepted = 0;
  for (uint64_t i = 0; i < kMutations; ++i) {
    const std::string input = mutator.Next();
    const Verdict verdict = TryCopy(input);
    ASSERT_TRUE(verdict.ok())
        << verdict.status() << "\nmutation " << i << ": \""
        << absl::CHexEscape(input.substr(0, 2000)) << "\"";
    accepted += *verdict ? 1 : 0;
  }
  // Otherwise the mutations are too wild, or too tame, to show anything.
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, kMutations);
}

}  // namespace
}  // namespace ferry::fuzz
