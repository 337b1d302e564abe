#include "ferry/runtime/stats/recent_window.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace ferry::internal {
namespace {

// Another thread may have sampled since `totals` were read.
template <typename T>
void Deduct(T earlier, T& total) {
  total -= std::min(earlier, total);
}

}  // namespace

void RecentWindow::Sample(TimeSpent totals) {
  const MutexLock lock(&mutex_);
  const int64_t oldest_ns = totals.elapsed_ns - kLongestNanos;
  samples_.push_back(std::move(totals));
  ++taken_;
  while (samples_.size() > taken_ / 2 + 1 ||
         (samples_.size() > kFewestSamples &&
          samples_.front().elapsed_ns < oldest_ns)) {
    samples_.pop_front();
  }
}

TimeSpent RecentWindow::Recent(TimeSpent totals, int64_t last_call_ns) const {
  const MutexLock lock(&mutex_);
  if (samples_.empty()) return totals;
  // The last step is over once it has lasted as long as any before it. What
  // follows, such as a checkpoint, would only dilute the percentages.
  int64_t longest_gap_ns = 0;
  for (size_t i = 1; i < samples_.size(); ++i) {
    longest_gap_ns = std::max(
        longest_gap_ns, samples_[i].elapsed_ns - samples_[i - 1].elapsed_ns);
  }
  if (longest_gap_ns > 0) {
    totals.elapsed_ns = std::min(
        totals.elapsed_ns,
        std::max(last_call_ns, samples_.back().elapsed_ns + longest_gap_ns));
  }

  const TimeSpent& start = samples_.front();
  Deduct(start.elapsed_ns, totals.elapsed_ns);
  for (const auto& [track, earlier] : start.device) {
    Timeline::Totals& total = totals.device[track];
    Deduct(earlier.count, total.count);
    Deduct(earlier.bytes, total.bytes);
    Deduct(earlier.nanos, total.nanos);
  }
  for (size_t i = 0; i < totals.host.size(); ++i) {
    Deduct(start.host[i].calls, totals.host[i].calls);
    Deduct(start.host[i].work_ns, totals.host[i].work_ns);
    Deduct(start.host[i].device_wait_ns, totals.host[i].device_wait_ns);
  }
  return totals;
}

}  // namespace ferry::internal
