#include "ferry/tools/ferryctl/inspect.h"

#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "ferry/tests/loader/token_files.h"
#include "ferry/tools/ferryctl/command.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

class InspectTest : public ::testing::Test, public TempFolder {
 protected:
  static ferryctl::Outcome Inspect(std::vector<std::string> words) {
    words.insert(words.begin(), "inspect");
    return ferryctl::Dispatch({ferryctl::InspectCommand()}, words);
  }

  static void ExpectFailure(const std::vector<std::string>& words,
                            int exit_code, const std::string& cause) {
    const ferryctl::Outcome outcome = Inspect(words);
    EXPECT_EQ(outcome.exit_code, exit_code) << cause;
    EXPECT_TRUE(absl::StrContains(outcome.error, cause)) << outcome.error;
  }
};

TEST_F(InspectTest, PrintsTheFormatTheCountAndLastTheIds) {
  Write("a.bin", LlmcBytes({5, 6, 7}));
  Write("b.bin", LlmcBytes({50256, 9}));
  EXPECT_EQ(Inspect({Path("*.bin"), "--tokens=2:2", "--vocab_size=50257"}).out,
            "format: llmc\ndtype: uint16\nshards: 2\ntokens: 5\n"
            "largest id: 50256\n7 50256\n");
}

TEST_F(InspectTest, CountsMegatronsDocuments) {
  Write("m.idx", MegatronIndex({1, 2}, 4, 4));
  Write("m.bin", RawBytes({1, 2, 3}, 4));
  EXPECT_EQ(
      Inspect({Path("m")}).out,
      "format: megatron\ndtype: int32\nshards: 1\ndocuments: 2\ntokens: 3\n");
}

TEST_F(InspectTest, NamesWhatIsWrong) {
  const std::string raw = Write("train.bin", RawBytes({1, 300}, 2));
  EXPECT_EQ(Inspect({raw, "--format=raw16"}).exit_code, 0);
  ExpectFailure({raw}, 1, "--format");
  ExpectFailure({raw, "--format=raw"}, 2, "the formats are");
  ExpectFailure({raw, "--format=raw16", "--tokens=1:2"}, 1, "there are 2");
  ExpectFailure({raw, "--format=raw16", "--tokens=-1:2"}, 2, "START:COUNT");
  ExpectFailure({raw, "--format=raw16", "--tokens=0:99999999999"}, 2, "limit");
  ExpectFailure({raw, "--format=raw16", "--vocab_size=-1"}, 2, "--vocab_size");
  ExpectFailure({raw, "--format=raw16", "--vocab_size=256"}, 1,
                "token 1 is 300");
}

}  // namespace
}  // namespace ferry::testing
