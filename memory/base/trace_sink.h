#ifndef FERRY_MEMORY_BASE_TRACE_SINK_H_
#define FERRY_MEMORY_BASE_TRACE_SINK_H_

#include <chrono>
#include <cstdint>

#include "absl/strings/string_view.h"

namespace ferry {

// The clock of every trace event, in nanoseconds.
inline int64_t MonotonicNanos() {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(
             std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

// Receives a timeline of what Ferry does. Implementations are thread-safe, copy
// the strings that they keep, and never call back into Ferry.
class TraceSink {
 public:
  // Something that took time on the device, such as a transfer or a wait.
  // Spans arrive some time after they end, and not in order across tracks.
  struct Span {
    absl::string_view track;  // "upload", "wait: restore", ...
    absl::string_view name;   // May hold a user's text.
    int64_t start_ns = 0;
    int64_t duration_ns = 0;
    uint64_t bytes = 0;
  };

  virtual ~TraceSink() = default;

  virtual void AddSpan(const Span& span) = 0;

  // A level that has just changed, such as the bytes held in one place.
  virtual void SetLevel(absl::string_view name, uint64_t value) = 0;

  // Brackets host work on the calling thread. Ranges nest. `name` is a literal.
  virtual void BeginRange(const char* name) = 0;
  virtual void EndRange() = 0;
};

// A host range for the length of a scope. With a null sink it does nothing.
class TraceRange {
 public:
  TraceRange(TraceSink* sink, const char* name) : sink_(sink) {
    if (sink_ != nullptr) sink_->BeginRange(name);
  }
  ~TraceRange() {
    if (sink_ != nullptr) sink_->EndRange();
  }
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;

 private:
  TraceSink* sink_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_BASE_TRACE_SINK_H_
