#include "ferry/memory/residency/streaming_schedule.h"

#include <cstddef>
#include <vector>

namespace ferry::internal {

void StreamingSchedule::Observe(size_t group, Pass pass) {
  if (started_ && pass_ == Pass::kForward) {
    if (pass == Pass::kBackward) {
      backward_follows_[after_backward_] = true;
    } else if (group < group_) {
      backward_follows_[after_backward_] = false;
      after_backward_ = false;
    }
  } else if (started_ && pass == Pass::kForward) {
    backward_end_ = group_;
    after_backward_ = true;
  }
  started_ = true;
  group_ = group;
  pass_ = pass;
}

std::vector<size_t> StreamingSchedule::Upcoming() const {
  std::vector<size_t> upcoming;
  std::vector<bool> taken(slots_);
  const auto visit = [&](size_t group) {
    if (taken[SlotOf(group)]) return;
    taken[SlotOf(group)] = true;
    upcoming.push_back(group);
  };
  const auto forward_from = [&](size_t first) {
    for (size_t g = first; g < groups_ && upcoming.size() < slots_; ++g) {
      visit(g);
    }
  };
  const auto backward_below = [&](size_t limit) {
    const size_t last = limit < backward_end_ ? 0 : backward_end_;
    for (size_t g = limit; g > last && upcoming.size() < slots_; --g) {
      visit(g - 1);
    }
  };
  if (started_ && pass_ == Pass::kForward) {
    forward_from(group_ + 1);
    if (backward_follows_[after_backward_]) backward_below(groups_);
  } else if (started_) {
    backward_below(group_);
  }
  forward_from(0);
  return upcoming;
}

}  // namespace ferry::internal
