#ifndef FERRY_MEMORY_TIMELINE_H_
#define FERRY_MEMORY_TIMELINE_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/memory/device/device.h"

namespace ferry {

// Measures intervals of device time without waiting for them. It keeps totals
// for each track, and passes the intervals on to a trace if there is one.
// Thread-safe; no call blocks.
class Timeline {
 public:
  struct Totals {
    uint64_t count = 0;
    uint64_t bytes = 0;
    int64_t nanos = 0;
  };

  // `trace` may be null.
  static absl::StatusOr<std::unique_ptr<Timeline>> Create(
      Device& device, std::shared_ptr<TraceSink> trace);

  // Adds the interval between two fences from Stream::RecordTimed. `track` is a
  // literal. `name` is kept only while tracing.
  void Add(const char* track, absl::string_view name, uint64_t bytes,
           Fence begin, Fence end);

  // The totals of a track's intervals that have ended.
  Totals totals(absl::string_view track);

  // The same for every track.
  std::map<std::string, Totals> AllTotals();

  // Passes every interval that has ended on to the totals and the trace.
  void Collect();

  TraceSink* trace() const { return trace_.get(); }

 private:
  struct Interval {
    std::string name;
    uint64_t bytes;
    Fence begin;
    Fence end;
  };
  struct Track {
    std::deque<Interval> pending;
    Totals totals;
  };

  Timeline() = default;
  void CollectTrack(absl::string_view name, Track& track)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Emit(absl::string_view track, const Interval& interval,
                    int64_t nanos) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::shared_ptr<TraceSink> trace_;
  absl::Mutex mutex_;
  std::map<absl::string_view, Track> tracks_ ABSL_GUARDED_BY(mutex_);
  // A fence and its time on the trace's clock.
  Fence anchor_ ABSL_GUARDED_BY(mutex_);
  int64_t anchor_ns_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_TIMELINE_H_
