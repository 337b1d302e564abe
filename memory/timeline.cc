#include "ferry/memory/timeline.h"

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry {
namespace {

// Add collects the finished intervals each time this many more are pending.
constexpr size_t kCollectEvery = 16;

// CUDA gives elapsed times as floats, so the anchor is kept within a second of
// the intervals that it dates.
constexpr int64_t kAnchorAge = 1'000'000'000;

}  // namespace

absl::StatusOr<std::unique_ptr<Timeline>> Timeline::Create(
    Device& device, std::shared_ptr<TraceSink> trace) {
  std::unique_ptr<Timeline> timeline(new Timeline());
  if (trace != nullptr) {
    FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Stream> idle,
                           device.CreateStream({.name = "clock"}));
    const internal::MutexLock lock(&timeline->mutex_);
    FERRY_ASSIGN_OR_RETURN(timeline->anchor_, idle->RecordTimed());
    // The host's clock is read as soon after the device's as it can be.
    for (bool done = false; !done;) {
      FERRY_ASSIGN_OR_RETURN(done, timeline->anchor_.IsDone());
    }
    timeline->anchor_ns_ = MonotonicNanos();
    timeline->trace_ = std::move(trace);
  }
  return timeline;
}

void Timeline::Add(const char* track, absl::string_view name, uint64_t bytes,
                   Fence begin, Fence end) {
  const internal::MutexLock lock(&mutex_);
  Track& entry = tracks_[track];
  entry.pending.push_back({trace_ ? std::string(name) : std::string(), bytes,
                           std::move(begin), std::move(end)});
  if (entry.pending.size() % kCollectEvery == 0) CollectTrack(track, entry);
}

Timeline::Totals Timeline::totals(absl::string_view track) {
  const internal::MutexLock lock(&mutex_);
  const auto it = tracks_.find(track);
  if (it == tracks_.end()) return {};
  CollectTrack(it->first, it->second);
  return it->second.totals;
}

std::map<std::string, Timeline::Totals> Timeline::AllTotals() {
  const internal::MutexLock lock(&mutex_);
  std::map<std::string, Totals> all;
  for (auto& [name, track] : tracks_) {
    CollectTrack(name, track);
    all.emplace(name, track.totals);
  }
  return all;
}

void Timeline::Collect() {
  const internal::MutexLock lock(&mutex_);
  for (auto& [name, track] : tracks_) CollectTrack(name, track);
}

void Timeline::CollectTrack(absl::string_view name, Track& track) {
  for (; !track.pending.empty(); track.pending.pop_front()) {
    const Interval& interval = track.pending.front();
    // An interval that cannot be read is left out of the totals. What went
    // wrong is the device's to report, to calls that can return it.
    const absl::StatusOr<bool> done = interval.end.IsDone();
    if (!done.ok()) continue;
    if (!*done) return;
    const absl::StatusOr<int64_t> nanos =
        interval.end.NanosSince(interval.begin);
    if (!nanos.ok() || !Emit(name, interval, *nanos).ok()) continue;
    ++track.totals.count;
    track.totals.bytes += interval.bytes;
    track.totals.nanos += *nanos;
  }
}

absl::Status Timeline::Emit(absl::string_view track, const Interval& interval,
                            int64_t nanos) {
  if (trace_ == nullptr) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const int64_t offset,
                         interval.begin.NanosSince(anchor_));
  trace_->AddSpan({.track = track,
                   .name = interval.name.empty() ? track : interval.name,
                   .start_ns = anchor_ns_ + offset,
                   .duration_ns = nanos,
                   .bytes = interval.bytes});
  if (offset > kAnchorAge) {
    anchor_ = interval.begin;
    anchor_ns_ += offset;
  }
  return absl::OkStatus();
}

}  // namespace ferry
