#ifndef FERRY_RUNTIME_TRACE_TRACE_RECORDER_H_
#define FERRY_RUNTIME_TRACE_TRACE_RECORDER_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/process.h"
#include "ferry/memory/base/trace_sink.h"

namespace ferry::internal {

// Keeps the latest events that fit a fixed amount of memory. Thread-safe. In a
// forked child it records nothing.
class TraceRecorder final : public TraceSink {
 public:
  static constexpr size_t kEventBytes = 160;

  struct Stats {
    uint64_t events = 0;  // Held now.
    uint64_t dropped_events = 0;
  };

  // Holds at least one event.
  explicit TraceRecorder(size_t buffer_size);

  void AddSpan(const Span& span) override;
  void SetLevel(absl::string_view name, uint64_t value) override;
  void BeginRange(const char* name) override;
  void EndRange() override;

  // The Trace Event Format, which Perfetto and chrome://tracing open. Spans
  // have the category "device" and the argument "track"; ranges have "host".
  std::string ToJson(absl::string_view process_name) const;

  Stats stats() const;

 private:
  enum class Kind : uint8_t { kSpan, kLevel, kRange };

  struct Event {
    // Text that does not fit is shortened in the middle.
    void SetText(absl::string_view track_text, absl::string_view name_text);
    absl::string_view track() const { return {text.data(), track_size}; }
    absl::string_view name() const {
      return {text.data() + track_size, name_size};
    }

    int64_t start_ns = 0;
    int64_t duration_ns = 0;
    uint64_t value = 0;  // A span's bytes, a level, or a range's thread.
    Kind kind = Kind::kSpan;
    uint8_t track_size = 0;
    uint8_t name_size = 0;
    std::array<char, 133> text = {};
  };

  struct OpenRange {
    uint64_t thread;
    const char* name;
    int64_t start_ns;
  };

  void Push(const Event& event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t capacity_;
  const int64_t origin_ns_;
  ForkDetector fork_;

  mutable absl::Mutex mutex_;
  std::deque<Event> events_ ABSL_GUARDED_BY(mutex_);
  std::vector<OpenRange> open_ranges_ ABSL_GUARDED_BY(mutex_);
  // The last value of each level among the dropped events: a level that seldom
  // changes would otherwise vanish from a long run's trace.
  std::map<std::string, uint64_t> opening_levels_ ABSL_GUARDED_BY(mutex_);
  uint64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_TRACE_TRACE_RECORDER_H_
