#include "ferry/runtime/trace/trace_recorder.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/runtime/io/message_io.h"

namespace ferry::internal {
namespace {

constexpr size_t kMaxTrackSize = 40;
constexpr size_t kMaxOpeningLevels = 256;

uint64_t ThreadId() {
  thread_local const auto id = static_cast<uint64_t>(syscall(SYS_gettid));
  return id;
}

// Copies `text` into `room` bytes, and returns how many it took. Names of
// tensors differ at both ends, so the middle is left out.
uint8_t CopyWithin(absl::string_view text, char* out, size_t room) {
  if (text.size() <= room) {
    return static_cast<uint8_t>(text.copy(out, text.size()));
  }
  const auto is_inside_character = [&](size_t i) {
    return i > 0 && i < text.size() && (text[i] & 0xC0) == 0x80;
  };
  size_t head = (room - 3) / 2;
  size_t tail = text.size() - head;
  while (is_inside_character(head)) --head;
  while (is_inside_character(tail)) ++tail;
  const std::string cut =
      absl::StrCat(text.substr(0, head), "...", text.substr(tail));
  return static_cast<uint8_t>(cut.copy(out, room));
}

std::string Micros(int64_t nanos) {
  return absl::StrFormat("%d.%03d", nanos / 1000, nanos % 1000);
}

// Appends events, in the order of their starts, to a JSON array.
class TraceWriter {
 public:
  TraceWriter(absl::string_view process_name, int process_id, std::string& out)
      : process_id_(process_id), out_(out) {
    absl::StrAppend(&out_, R"({"ph":"M","pid":)", process_id_,
                    R"(,"name":"process_name","args":{"name":)",
                    JsonString(process_name), "}}");
  }

  void Level(absl::string_view name, int64_t time, uint64_t value) {
    Begin("C", name);
    absl::StrAppend(&out_, R"(,"ts":)", Micros(time), R"(,"args":{"bytes":)",
                    value, "}}");
  }

  // A viewer drops spans that overlap in one row, so they get rows of their
  // own.
  void Span(absl::string_view track, absl::string_view name, int64_t start,
            int64_t duration, uint64_t bytes) {
    std::vector<Row>& rows = rows_[std::string(track)];
    auto row = std::find_if(rows.begin(), rows.end(),
                            [&](const Row& row) { return row.end <= start; });
    if (row == rows.end()) row = rows.insert(row, {.id = NewRow(track)});
    row->end = start + duration;
    BeginSlice("device", name.empty() ? track : name, row->id, start, duration);
    absl::StrAppend(&out_, R"(,"args":{"bytes":)", bytes, R"(,"track":)",
                    JsonString(track), "}}");
  }

  void Range(uint64_t thread, absl::string_view name, int64_t start,
             int64_t duration) {
    int& row = threads_[thread];
    if (row == 0) row = NewRow(absl::StrCat("host thread ", thread));
    BeginSlice("host", name, row, start, duration);
    out_ += '}';
  }

 private:
  struct Row {
    int id = 0;
    int64_t end = 0;
  };

  void Begin(absl::string_view phase, absl::string_view name) {
    absl::StrAppend(&out_, ",\n{\"ph\":\"", phase, R"(","pid":)", process_id_,
                    R"(,"name":)", JsonString(name));
  }

  void BeginSlice(absl::string_view category, absl::string_view name, int row,
                  int64_t start, int64_t duration) {
    Begin("X", name);
    absl::StrAppend(&out_, R"(,"cat":")", category, R"(","tid":)", row,
                    R"(,"ts":)", Micros(start), R"(,"dur":)", Micros(duration));
  }

  int NewRow(absl::string_view name) {
    const int id = process_id_ + ++row_count_;
    Begin("M", "thread_name");
    absl::StrAppend(&out_, R"(,"tid":)", id, R"(,"args":{"name":)",
                    JsonString(name), "}}");
    return id;
  }

  int process_id_;
  std::string& out_;
  int row_count_ = 0;
  std::map<std::string, std::vector<Row>> rows_;
  std::map<uint64_t, int> threads_;
};

}  // namespace

void TraceRecorder::Event::SetText(absl::string_view track_text,
                                   absl::string_view name_text) {
  track_size = CopyWithin(track_text, text.data(), kMaxTrackSize);
  name_size =
      CopyWithin(name_text, text.data() + track_size, text.size() - track_size);
}

TraceRecorder::TraceRecorder(size_t buffer_size)
    : capacity_(std::max<size_t>(1, buffer_size / kEventBytes)),
      origin_ns_(MonotonicNanos()) {
  static_assert(sizeof(Event) == kEventBytes);
}

void TraceRecorder::AddSpan(const Span& span) {
  if (fork_.InChild()) return;
  Event event{.start_ns = span.start_ns,
              .duration_ns = std::max<int64_t>(0, span.duration_ns),
              .value = span.bytes};
  event.SetText(span.track, span.name);
  const MutexLock lock(&mutex_);
  Push(event);
}

void TraceRecorder::SetLevel(absl::string_view name, uint64_t value) {
  if (fork_.InChild()) return;
  Event event{
      .start_ns = MonotonicNanos(), .value = value, .kind = Kind::kLevel};
  event.SetText("", name);
  const MutexLock lock(&mutex_);
  Push(event);
}

void TraceRecorder::BeginRange(const char* name) {
  if (fork_.InChild()) return;
  const OpenRange range{ThreadId(), name, MonotonicNanos()};
  const MutexLock lock(&mutex_);
  open_ranges_.push_back(range);
}

void TraceRecorder::EndRange() {
  if (fork_.InChild()) return;
  Event event{.value = ThreadId(), .kind = Kind::kRange};
  const int64_t now = MonotonicNanos();
  const MutexLock lock(&mutex_);
  const auto range = std::find_if(
      open_ranges_.rbegin(), open_ranges_.rend(),
      [&](const OpenRange& open) { return open.thread == event.value; });
  if (range == open_ranges_.rend()) return;
  event.start_ns = range->start_ns;
  event.duration_ns = now - range->start_ns;
  event.SetText("", range->name);
  open_ranges_.erase(std::next(range).base());
  Push(event);
}

void TraceRecorder::Push(const Event& event) {
  if (events_.size() == capacity_) {
    const Event& oldest = events_.front();
    if (oldest.kind == Kind::kLevel) {
      const std::string name(oldest.name());
      if (opening_levels_.size() < kMaxOpeningLevels ||
          opening_levels_.contains(name)) {
        opening_levels_[name] = oldest.value;
      }
    }
    events_.pop_front();
    ++dropped_;
  }
  events_.push_back(event);
}

std::string TraceRecorder::ToJson(absl::string_view process_name) const {
  std::vector<Event> events;
  std::map<std::string, uint64_t> opening_levels;
  uint64_t dropped = 0;
  {
    const MutexLock lock(&mutex_);
    events.assign(events_.begin(), events_.end());
    opening_levels = opening_levels_;
    dropped = dropped_;
  }

  // Of two ranges that start together, the outer one comes first.
  std::stable_sort(
      events.begin(), events.end(), [](const Event& a, const Event& b) {
        return a.start_ns != b.start_ns ? a.start_ns < b.start_ns
                                        : a.duration_ns > b.duration_ns;
      });
  const int64_t first = events.empty() ? origin_ns_ : events[0].start_ns;
  const int64_t origin = std::min(origin_ns_, first);

  std::string json =
      absl::StrCat(R"({"displayTimeUnit":"ms","otherData":{"dropped_events":)",
                   dropped, "},\"traceEvents\":[\n");
  TraceWriter writer(process_name, getpid(), json);
  for (const auto& [name, value] : opening_levels) {
    writer.Level(name, first - origin, value);
  }
  for (const Event& event : events) {
    const int64_t start = event.start_ns - origin;
    switch (event.kind) {
      case Kind::kSpan:
        writer.Span(event.track(), event.name(), start, event.duration_ns,
                    event.value);
        break;
      case Kind::kLevel:
        writer.Level(event.name(), start, event.value);
        break;
      case Kind::kRange:
        writer.Range(event.value, event.name(), start, event.duration_ns);
        break;
    }
  }
  json += "\n]}\n";
  return json;
}

TraceRecorder::Stats TraceRecorder::stats() const {
  const MutexLock lock(&mutex_);
  return {.events = events_.size(), .dropped_events = dropped_};
}

}  // namespace ferry::internal
