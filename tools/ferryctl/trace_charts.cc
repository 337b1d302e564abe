#include "ferry/tools/ferryctl/trace_charts.h"

#include <algorithm>
#include <cstddef>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "ferry/tools/ferryctl/chart.h"

namespace ferry::ferryctl {
namespace {

// However long the trace, a chart has this many columns.
constexpr size_t kColumns = 610;

Axis TimeAxis(const Window& window) {
  const Unit unit = TimeUnit(window.length());
  return {.title = absl::StrCat("time (", unit.name, ")"),
          .max = window.length() / unit.size};
}

// The level's highest value in each column.
std::vector<double> Peaks(const std::vector<Trace::Sample>& samples,
                          const Window& window) {
  std::vector<double> peaks(kColumns);
  auto next = samples.begin();
  double level = 0;
  for (; next != samples.end() && next->time < window.begin; ++next) {
    level = next->bytes;
  }
  for (size_t i = 0; i < kColumns; ++i) {
    const double end = window.begin + window.length() * (i + 1) / kColumns;
    peaks[i] = level;
    for (; next != samples.end() && next->time < end; ++next) {
      level = next->bytes;
      peaks[i] = std::max(peaks[i], level);
    }
  }
  return peaks;
}

// The share of each column that at least one span covers.
std::vector<double> BusyShares(const std::vector<Trace::Span>& spans,
                               const Window& window) {
  const auto column = [&](double time) {
    return std::clamp((time - window.begin) / window.length(), 0.0, 1.0) *
           kColumns;
  };
  std::vector<double> busy(kColumns);
  double covered = 0;
  for (const Trace::Span& span : spans) {
    const double end = column(span.start + span.duration);
    for (covered = std::max(covered, column(span.start)); covered < end;) {
      const auto i = static_cast<size_t>(covered);
      const double next = std::min<double>(end, i + 1);
      busy[i] += next - covered;
      covered = next;
    }
  }
  return busy;
}

// The times at which saved tensors begin to take memory, after taking none.
std::vector<double> StepStarts(const Trace& trace) {
  std::vector<Trace::Sample> changes;
  for (const auto& [name, samples] : trace.levels) {
    if (!absl::StrContains(name, ": saved")) continue;
    double level = 0;
    for (const Trace::Sample& sample : samples) {
      changes.push_back({sample.time, sample.bytes - level});
      level = sample.bytes;
    }
  }
  std::stable_sort(changes.begin(), changes.end(),
                   [](auto& a, auto& b) { return a.time < b.time; });
  std::vector<double> starts;
  double total = 0;
  for (const Trace::Sample& change : changes) {
    if (total == 0 && change.bytes > 0) starts.push_back(change.time);
    total += change.bytes;
  }
  return starts;
}

// A pause after a step, for an evaluation say, would squeeze it out of a chart.
Window WithoutPause(const Trace& trace, const Window& step) {
  Window busy{step.begin, step.begin};
  const auto cover = [&](double begin, double end) {
    if (begin < step.end) busy.end = std::max(busy.end, end);
  };
  for (const auto& [name, samples] : trace.levels) {
    // The other levels also change with the next step's batch.
    if (!absl::StrContains(name, ": saved")) continue;
    for (const Trace::Sample& sample : samples) cover(sample.time, sample.time);
  }
  for (const auto& [name, spans] : trace.tracks) {
    // The next step's batch arrives just before it.
    if (name == "express") continue;
    for (const Trace::Span& span : spans) {
      cover(span.start, span.start + span.duration);
    }
  }
  if (busy.length() < 1 || 2 * busy.length() > step.length()) return step;
  return {step.begin, step.begin + 1.25 * busy.length()};
}

}  // namespace

std::optional<Window> WholeTrace(const Trace& trace) {
  Window window{.begin = std::numeric_limits<double>::infinity()};
  const auto cover = [&](double begin, double end) {
    window = {std::min(window.begin, begin), std::max(window.end, end)};
  };
  for (const auto& [name, spans] : trace.tracks) {
    for (const Trace::Span& span : spans) {
      cover(span.start, span.start + span.duration);
    }
  }
  for (const auto& [name, samples] : trace.levels) {
    cover(samples.front().time, samples.back().time);
  }
  if (window.length() < 1) return std::nullopt;
  return window;
}

std::optional<Window> TypicalStep(const Trace& trace) {
  const std::vector<double> starts = StepStarts(trace);
  std::vector<Window> steps;
  for (size_t i = std::max<size_t>(1, starts.size() / 2); i < starts.size();
       ++i) {
    const Window step{starts[i - 1], starts[i]};
    if (step.length() >= 1) steps.push_back(step);
  }
  if (steps.empty()) return std::nullopt;
  std::stable_sort(steps.begin(), steps.end(),
                   [](auto& a, auto& b) { return a.length() < b.length(); });
  return WithoutPause(trace, steps[(steps.size() - 1) / 2]);
}

std::string MemoryChart(const Trace& trace, const Window& window) {
  const Axis x = TimeAxis(window);
  std::vector<Series> series;
  double highest = 0;
  size_t color = 0;
  for (const auto& [name, samples] : trace.levels) {
    Series line{.name = name,
                .color = color++,
                .dashed = absl::StartsWith(name, "pinned")};
    const std::vector<double> peaks = Peaks(samples, window);
    const double peak = *std::max_element(peaks.begin(), peaks.end());
    if (peak == 0) continue;
    highest = std::max(highest, peak);
    for (size_t i = 0; i < kColumns; ++i) {
      // The middle of a level stretch adds nothing to the line.
      if (i > 0 && i + 1 < kColumns && peaks[i - 1] == peaks[i] &&
          peaks[i] == peaks[i + 1]) {
        continue;
      }
      line.points.push_back({x.max * i / (kColumns - 1), peaks[i]});
    }
    series.push_back(std::move(line));
  }
  if (series.empty()) return "";
  const Unit unit = ByteUnit(highest);
  for (Series& line : series) {
    for (Point& point : line.points) point.y /= unit.size;
  }
  return LineChart(
      "Memory by place, as the host queued it", x,
      {.title = std::string(unit.name), .max = highest / unit.size}, series);
}

std::string ActivityChart(const Trace& trace, const Window& window) {
  std::vector<Lane> lanes;
  lanes.reserve(trace.tracks.size());
  for (const auto& [name, spans] : trace.tracks) {
    lanes.push_back({.name = name,
                     .busy = BusyShares(spans, window),
                     .is_alarm = absl::StartsWith(name, "wait: ")});
  }
  if (lanes.empty()) return "";
  return LaneChart("PCIe transfers and stalls, in device time",
                   TimeAxis(window), lanes);
}

}  // namespace ferry::ferryctl
