#include "ferry/memory/base/progress.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <string>

#include "absl/strings/match.h"
#include "absl/time/time.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/pinned_pool.h"
#include "ferry/memory/residency/safetensors.h"
#include "ferry/memory/residency/weight_tree.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/tests/support/sim_test.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs during these calls.

namespace ferry::testing {
namespace {

using internal::Progress;
using ::testing::MatchesRegex;

// Progress goes to a terminal of the test's own, and all work counts as slow.
class ProgressTest : public SimTest {
 protected:
  void SetUp() override {
    ASSERT_EQ(unlockpt(reader_), 0);
    writer_ = open(ptsname(reader_), O_WRONLY | O_NOCTTY);
    Progress::settings() = {
        .descriptor = writer_, .min_bytes = 1, .delay = absl::ZeroDuration()};
  }

  void TearDown() override {
    Progress::settings() = {};
    close(reader_);
    close(writer_);
  }

  std::string ReadUntil(const std::string& end) const {
    std::string text;
    for (char c = 0; !text.ends_with(end) && read(reader_, &c, 1) == 1;) {
      text += c;
    }
    return text;
  }

  // What has been written since the last call.
  std::string Output() const {
    EXPECT_EQ(write(writer_, "$", 1), 1);
    std::string text = ReadUntil("$");
    text.pop_back();
    return text;
  }

  // One line with this title, which ends at `percent`.
  static auto IsLine(const std::string& title, int percent = 100) {
    const std::string start = "\rferry: " + title + ": ";
    return MatchesRegex("(" + start + "[0-9]+% in [0-9]+ s)*" + start +
                        std::to_string(percent) + "% in [0-9]+ s\r?\n");
  }

  int reader_ = posix_openpt(O_RDWR | O_NOCTTY);
  int writer_ = -1;
};

TEST_F(ProgressTest, DrawsWhileTheWorkIsStuckAndEndsWhereItStopped) {
  {
    Progress progress("work", 4 * kGiB, /*passes=*/2);
    progress.Advance(2 * kGiB);
    EXPECT_TRUE(
        absl::StartsWith(ReadUntil("25% in "), "\rferry: work (4.00 GiB)"));
    ReadUntil(" s");
    progress.Advance(2 * kGiB);
  }
  EXPECT_THAT(Output(), IsLine("work .4.00 GiB.", 50));
}

TEST_F(ProgressTest, IsQuietForQuickOrSmallWork) {
  Progress::settings().min_bytes = kMiB;
  Progress("small", kMiB - 1, 1).Advance(1);
  Progress::settings().delay = absl::Hours(1);
  Progress("quick", kGiB, 1).Advance(1);
  EXPECT_EQ(Output(), "");
}

TEST_F(ProgressTest, IsQuietInALog) {
  close(reader_);
  close(writer_);
  std::array<int, 2> ends = {};
  ASSERT_EQ(pipe(ends.data()), 0);
  reader_ = ends[0];
  Progress::settings().descriptor = writer_ = ends[1];
  Progress("work", kGiB, 1).Advance(kGiB);
  EXPECT_EQ(Output(), "");
}

TEST_F(ProgressTest, OnlyTheFirstRankWrites) {
  setenv("WORLD_SIZE", "2", 1);
  setenv("RANK", "1", 1);
  Progress("second", kGiB, 1).Advance(kGiB);
  setenv("RANK", "0", 1);
  Progress("first", kGiB, 1).Advance(kGiB);
  unsetenv("RANK");
  unsetenv("WORLD_SIZE");
  EXPECT_THAT(Output(), IsLine("first .1.00 GiB."));
}

TEST_F(ProgressTest, FollowsThePoolsReserve) {
  FERRY_ASSERT_OK(PinnedPool::Create(shared_device(), {.reserve = 4 * kMiB}));
  EXPECT_THAT(Output(), IsLine("pinning host memory .4.00 MiB."));
}

TEST_F(ProgressTest, FollowsACheckpointAndNotTheSlabsWithinIt) {
  const std::string header =
      R"({"w":{"dtype":"U8","shape":[2048],"data_offsets":[0,2048]}})";
  const uint64_t length = header.size();
  const std::string path = ::testing::TempDir() + "/model.safetensors";
  std::ofstream(path) << std::string(reinterpret_cast<const char*>(&length), 8)
                      << header << std::string(2048, 'x');
  FERRY_ASSERT_OK_AND_ASSIGN(const auto pool,
                             PinnedPool::Create(shared_device(), {}));
  FERRY_ASSERT_OK(LoadSafetensors(*pool, path));
  EXPECT_THAT(Output(), IsLine("loading a checkpoint .2.00 KiB."));
}

TEST_F(ProgressTest, FollowsThePinningOfWeightsButNotTheirLaterMoves) {
  FERRY_ASSERT_OK_AND_ASSIGN(const auto engine,
                             TransferEngine::Create(shared_device()));
  FERRY_ASSERT_OK_AND_ASSIGN(const auto tree, WeightTree::Create(*engine));
  for (const char* name : {"a", "b"}) {
    FERRY_ASSERT_OK(tree->Add(
        name, Tensor::Bytes(ValueOrDie(Storage::AllocatePageable(kKiB)))));
  }
  FERRY_ASSERT_OK(tree->Pin(""));
  EXPECT_THAT(Output(), IsLine("pinning weights .2.00 KiB."));
  FERRY_ASSERT_OK(tree->Move("", MemorySpace::kDevice, stream()));
  EXPECT_EQ(Output(), "");
}

}  // namespace
}  // namespace ferry::testing

// NOLINTEND(concurrency-mt-unsafe)
