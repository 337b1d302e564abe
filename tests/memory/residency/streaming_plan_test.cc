#include <cstddef>
#include <vector>

#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/residency/slot_plan.h"
#include "ferry/memory/residency/streaming_schedule.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using internal::SlotPlan;
using internal::StreamingSchedule;
using Groups = std::vector<size_t>;
using Ranges = std::vector<SlotPlan::Range>;

TEST(StreamingScheduleTest, LooksAheadInBothDirections) {
  StreamingSchedule schedule(6, 3);
  EXPECT_EQ(schedule.Upcoming(), (Groups{0, 1, 2}));
  schedule.Observe(1, Pass::kForward);
  EXPECT_EQ(schedule.Upcoming(), (Groups{2, 3, 4}));
  schedule.Observe(5, Pass::kForward);
  EXPECT_EQ(schedule.Upcoming(), (Groups{5, 4, 3}));
  schedule.Observe(4, Pass::kBackward);
  EXPECT_EQ(schedule.Upcoming(), (Groups{3, 2, 1}));
  schedule.Observe(1, Pass::kBackward);
  EXPECT_EQ(schedule.Upcoming(), (Groups{0, 1, 2}));
}

TEST(StreamingScheduleTest, LearnsWhetherBackwardFollows) {
  StreamingSchedule schedule(4, 2);
  for (const size_t group : {0, 1, 2, 3, 0, 1, 2, 3}) {
    schedule.Observe(group, Pass::kForward);
  }
  EXPECT_EQ(schedule.Upcoming(), (Groups{0, 1}));
  schedule.Observe(3, Pass::kBackward);
  schedule.Observe(3, Pass::kForward);
  EXPECT_EQ(schedule.Upcoming()[0], 3);
}

TEST(StreamingScheduleTest, LearnsAStepWithTwoForwardPasses) {
  StreamingSchedule schedule(4, 2);
  const auto run = [&](Pass pass) {
    for (size_t i = 0; i < 4; ++i) {
      schedule.Observe(pass == Pass::kForward ? i : 3 - i, pass);
    }
    return schedule.Upcoming();
  };
  for (int step = 0; step < 2; ++step) {
    for (const Pass pass : {Pass::kForward, Pass::kBackward, Pass::kForward}) {
      run(pass);
    }
  }
  EXPECT_EQ(run(Pass::kForward), (Groups{3, 2}));
  EXPECT_EQ(run(Pass::kBackward), (Groups{0, 1}));
  EXPECT_EQ(run(Pass::kForward), (Groups{0, 1}));
}

TEST(StreamingScheduleTest, LearnsWhereBackwardEnds) {
  StreamingSchedule schedule(8, 2);
  schedule.Observe(5, Pass::kBackward);
  EXPECT_EQ(schedule.Upcoming(), (Groups{4, 3}));
  schedule.Observe(0, Pass::kForward);
  schedule.Observe(5, Pass::kBackward);
  EXPECT_EQ(schedule.Upcoming(), (Groups{0, 1}));
  schedule.Observe(4, Pass::kBackward);
  EXPECT_EQ(schedule.Upcoming(), (Groups{3, 2}));
}

TEST(SlotPlanTest, MergesOverlapsAndSharesTies) {
  const Ranges ranges = {{0, 0, 512, 0}, {0, 256, 1024, 0}, {0, 1024, 1030, 1},
                         {1, 0, 100, 0}, {1, 50, 60, 2},    {0, 300, 300, 2}};
  const SlotPlan plan = ValueOrDie(SlotPlan::Make(ranges, 3, 2148));
  EXPECT_EQ(plan.extent_of_range, (Groups{0, 0, 1, 2, 2, 3}));
  EXPECT_EQ(plan.slot_bytes, 1024);
  EXPECT_EQ(plan.shared_bytes, 100);
  EXPECT_EQ(plan.slots, 2);
  EXPECT_EQ(ValueOrDie(SlotPlan::Make(ranges, 3, 2147)).slots, 1);
  EXPECT_EQ(ValueOrDie(SlotPlan::Make(ranges, 3, kUnlimited)).slots, 3);
  FERRY_EXPECT_ERROR(SlotPlan::Make(ranges, 3, 1123), kInvalidArgument,
                     "raise residency.device_budget to 1124");
  FERRY_EXPECT_ERROR(SlotPlan::Make({}, 0, 1), kInvalidArgument, "nothing");
}

TEST(SlotPlanTest, KeepsAlignmentAndTakesLargeGroups) {
  const Ranges ranges = {{0, 0, 6, 0}, {1, 514, 520, 0}, {2, 0, 5 * kGiB, 0}};
  const SlotPlan plan = ValueOrDie(SlotPlan::Make(ranges, 1, kUnlimited));
  EXPECT_EQ(plan.extents[1].device_offset, 258);
  EXPECT_EQ(plan.extents[2].device_offset, 512);
  EXPECT_EQ(plan.device_bytes(), 5 * kGiB + 512);
}

}  // namespace
}  // namespace ferry::testing
