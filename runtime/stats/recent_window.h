#ifndef FERRY_RUNTIME_STATS_RECENT_WINDOW_H_
#define FERRY_RUNTIME_STATS_RECENT_WINDOW_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>

#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/timeline.h"

namespace ferry::internal {

// Where the time of a stretch of the run went.
struct TimeSpent {
  int64_t elapsed_ns = 0;
  std::map<std::string, Timeline::Totals> device;
  std::array<HostClock::Totals, HostClock::kCounted> host = {};
};

// Picks the stretch of a run that stands for its recent steps. Ferry is not
// told where a step ends, so it samples the totals as the trainer calls it.
// Start-up, compilation and pauses make no calls, and soon drop out. Reads no
// clock. Thread-safe.
class RecentWindow {
 public:
  static constexpr int64_t kSampleEveryNanos = 20'000'000;
  // The window is the later half of the samples, cut to this length unless it
  // then has too few.
  static constexpr int64_t kLongestNanos = 30'000'000'000;
  static constexpr size_t kFewestSamples = 16;

  // Here and below, `totals` run from the runtime's start.
  void Sample(TimeSpent totals);

  // `last_call_ns` is when the trainer last left Ferry, from the same start.
  // With no sample, the window is the whole run.
  TimeSpent Recent(TimeSpent totals, int64_t last_call_ns) const;

 private:
  mutable absl::Mutex mutex_;
  // The window starts at the first sample.
  std::deque<TimeSpent> samples_ ABSL_GUARDED_BY(mutex_);
  uint64_t taken_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_STATS_RECENT_WINDOW_H_
