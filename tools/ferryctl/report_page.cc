#include "ferry/tools/ferryctl/report_page.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/proto/stats.pb.h"
#include "ferry/runtime/stats/explain.h"
#include "ferry/tools/ferryctl/chart.h"
#include "ferry/tools/ferryctl/trace_charts.h"

namespace ferry::ferryctl {
namespace {

using internal::FormatNanos;
using Row = std::vector<std::string>;

constexpr size_t kStallsShown = 10;

constexpr absl::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'">
<title>Ferry report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff;
       max-width: 920px; margin: 2em auto; padding: 0 1em; }
h1 { margin: 0; }
h2 { font-size: 1.2em; margin: 1.6em 0 .5em; }
p, li, td { overflow-wrap: anywhere; }
.note { color: #59636e; margin: .3em 0; }
.cards { display: flex; flex-wrap: wrap; gap: .7em; margin-top: 1em; }
.cards div { flex: 1 1 9em; padding: .6em .9em; border-radius: 6px;
             background: #f3f5f7; color: #59636e; font-size: .9em; }
.cards b { display: block; font-size: 1.5em; color: #1f2328; }
table { border-collapse: collapse; width: 100%; margin: .6em 0 1em;
        font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .25em 1em .25em 0;
         border-bottom: 1px solid #e3e6ea; }
th { white-space: nowrap; }
td { min-width: 5.5em; }
svg { display: block; width: 100%; margin: .6em 0; }
details { margin: 2em 0; }
pre { overflow-x: auto; }
</style>
)";

// All text reaches the page through here, and is escaped.
std::string Element(absl::string_view tag, absl::string_view text,
                    absl::string_view attributes = "") {
  return absl::StrCat("<", tag, attributes, ">", EscapeMarkup(text), "</", tag,
                      ">\n");
}

std::string Note(absl::string_view text) {
  return Element("p", text, " class='note'");
}

// The first row is the heading.
std::string Table(const std::vector<Row>& rows) {
  std::string html = "<table>\n";
  for (const Row& row : rows) {
    html += "<tr>";
    for (const std::string& cell : row) {
      html += Element(&row == rows.data() ? "th" : "td", cell);
    }
    html += "</tr>\n";
  }
  return html + "</table>\n";
}

std::string Percent(double share) {
  return absl::StrFormat("%.1f%%", 100 * share);
}

std::string ShareOfRun(const RuntimeStats& stats, int64_t nanos) {
  const int64_t elapsed = stats.timing().elapsed_ns();
  return Percent(elapsed > 0 ? static_cast<double>(nanos) / elapsed : 0);
}

std::string SettingFor(absl::string_view cause) {
  if (cause == "weights") return "residency.device_budget";
  if (cause == "offload" || cause == "restore") {
    return "saved_tensors.device_budget";
  }
  return "";
}

std::string Headline(const RuntimeStats& stats) {
  const SavedTensorsStats& saved = stats.saved_tensors();
  std::string html =
      absl::StrCat(Element("h1", "Ferry report"),
                   Note(absl::StrCat(FormatNanos(stats.timing().elapsed_ns()),
                                     " on ", stats.device().name())),
                   "<div class='cards'>\n");
  const auto card = [&](absl::string_view value, absl::string_view label) {
    absl::StrAppend(&html, "<div>", Element("b", value), EscapeMarkup(label),
                    "</div>\n");
  };
  card(ShareOfRun(stats, stats.timing().compute_wait_ns()),
       "of the run, compute waited");
  if (stats.timing().host_work_ns() > 0) {
    card(ShareOfRun(stats, stats.timing().host_work_ns()),
         "of the run, the host worked inside Ferry");
  }
  card(FormatBytes(saved.peak_device_bytes()),
       absl::StrCat("on the device, of ", FormatBytes(saved.peak_live_bytes()),
                    " saved"));
  if (saved.peak_held_bytes() > 0) {
    card(FormatBytes(saved.peak_held_bytes()), "more that the program held");
  }
  card(FormatBytes(stats.pinned_pool().peak_reserved_bytes()),
       "pinned at peak");
  if (saved.compression_ratio() > 0) {
    card(absl::StrFormat("%.2fx", saved.compression_ratio()), "compression");
  }
  card(ShareOfRun(stats, std::max(stats.timing().data_wait_ns(),
                                  stats.loader().starved_ns())),
       "of the run, the loader starved");
  return html + "</div>\n";
}

std::string WhatToChange(const RuntimeStats& stats) {
  std::string items;
  for (const internal::Recommendation& entry : internal::Recommend(stats)) {
    absl::StrAppend(&items, "<li>", Element("b", entry.setting + ":"),
                    EscapeMarkup(entry.text), "</li>\n");
  }
  return Element("h2", "What to change") +
         (items.empty() ? Element("p", "Nothing: no wait is worth a change.")
                        : absl::StrCat("<ol>\n", items, "</ol>\n"));
}

std::string Charts(const Trace& trace) {
  std::string html;
  const auto section = [&](absl::string_view title, const Window& window) {
    absl::StrAppend(
        &html, Element("h2", title),
        Note(absl::StrCat(FormatNanos(window.length()), ", from ",
                          FormatNanos(window.begin), " into the run.")),
        MemoryChart(trace, window), ActivityChart(trace, window));
  };
  if (const std::optional<Window> step = TypicalStep(trace)) {
    section("A typical step", *step);
  }
  if (const std::optional<Window> whole = WholeTrace(trace)) {
    section("The whole trace", *whole);
  } else {
    html += Note("The trace has no transfer and no change of memory to draw.");
  }
  if (trace.dropped_events > 0) {
    html +=
        Note(absl::StrCat("The trace lost its oldest ", trace.dropped_events,
                          " events. Raise trace.buffer_size to keep more."));
  }
  return html;
}

std::string LongestWaits(const Trace& trace) {
  struct Stall {
    absl::string_view cause;
    const Trace::Span* span;
  };
  std::vector<Stall> stalls;
  for (const auto& [track, spans] : trace.tracks) {
    absl::string_view cause = track;
    if (!absl::ConsumePrefix(&cause, "wait: ")) continue;
    for (const Trace::Span& span : spans) stalls.push_back({cause, &span});
  }
  if (stalls.empty()) return "";
  std::stable_sort(stalls.begin(), stalls.end(), [](auto& a, auto& b) {
    return a.span->duration > b.span->duration;
  });
  stalls.resize(std::min(stalls.size(), kStallsShown));
  std::vector<Row> rows = {{"Longest", "At", "Cause", "For"}};
  for (const auto& [cause, span] : stalls) {
    rows.push_back({FormatNanos(span->duration), FormatNanos(span->start),
                    std::string(cause), span->name});
  }
  return Table(rows);
}

std::string Stalls(const RuntimeStats& stats,
                   const std::optional<Trace>& trace) {
  std::vector<Row> rows = {
      {"Who waited", "Times", "In all", "Of the run", "Setting"}};
  const auto add = [&](const std::string& who, uint64_t count, int64_t nanos,
                       const std::string& setting) {
    if (count == 0) return;
    rows.push_back({who, absl::StrCat(count), FormatNanos(nanos),
                    ShareOfRun(stats, nanos), setting});
  };
  for (const TimingStats::Wait& wait : stats.timing().waits()) {
    add("Compute, on " + wait.cause(), wait.count(), wait.wait_ns(),
        SettingFor(wait.cause()));
  }
  for (const TimingStats::Host& host : stats.timing().host()) {
    add("The host, working on " + host.cause(), host.calls(), host.work_ns(),
        "");
  }
  const LoaderStats& loader = stats.loader();
  add("The host, on reading", loader.starvations(), loader.starved_ns(),
      "loader.prefetch");
  add("The host, on a slot", loader.slot_waits(), loader.slot_wait_ns(),
      "loader.slots");
  add("The host, on a result", stats.readback().waits(),
      stats.readback().wait_ns(), "readback.lag");
  return absl::StrCat(
      Element("h2", "Worst stalls"),
      rows.size() > 1 ? Table(rows) : Element("p", "Nothing waited."),
      trace.has_value() ? LongestWaits(*trace) : "");
}

std::string Transfers(const RuntimeStats& stats) {
  const auto row = [](const char* name, const TransferStats::Direction& way) {
    return Row{name,
               absl::StrCat(way.transfers()),
               FormatBytes(way.bulk_bytes()),
               FormatBytes(way.express_bytes()),
               Percent(way.utilization()),
               absl::StrFormat("%.1f GB/s", way.bytes_per_second() / 1e9)};
  };
  return Element("h2", "PCIe transfers") +
         Table({{"Direction", "Transfers", "Bulk", "Express", "Busy",
                 "Rate while busy"},
                row("Host to device (H2D)", stats.transfer().upload()),
                row("Device to host (D2H)", stats.transfer().download())});
}

std::string Memory(const RuntimeStats& stats) {
  const SavedTensorsStats& saved = stats.saved_tensors();
  std::vector<Row> rows = {{"Place", "Peak", "Limit"}};
  const auto add = [&](const std::string& place, uint64_t peak,
                       const std::string& limit = "") {
    if (peak > 0) rows.push_back({place, FormatBytes(peak), limit});
  };
  add("Device: saved tensors", saved.peak_device_bytes(),
      FormatBytes(ParseByteSize(saved.device_budget()).value_or(kUnlimited)));
  add("Device: saved tensors beyond the budget", saved.peak_excess_bytes());
  add("Device: streamed weights", stats.residency().peak_device_bytes());
  add("Device: workspaces", stats.buffers().workspace_bytes());
  add("Pinned: the whole pool", stats.pinned_pool().peak_reserved_bytes(),
      FormatBytes(stats.pinned_pool().limit_bytes()));
  add("Pinned: saved tensors", saved.peak_host_bytes());
  add("Pinned: the loader's slots", stats.loader().pinned_bytes());
  for (const BuffersStats::Buffer& buffer : stats.buffers().buffer()) {
    rows.push_back({"Buffer: " + buffer.name(),
                    FormatBytes(buffer.high_water_bytes()),
                    FormatBytes(buffer.capacity_bytes())});
  }
  return rows.size() > 1 ? Element("h2", "Memory") + Table(rows) : "";
}

std::string Recomputation(const SavedTensorsStats& saved) {
  std::vector<SavedTensorsStats::Recomputed> totals(saved.recomputed().begin(),
                                                    saved.recomputed().end());
  std::ranges::stable_sort(totals, std::greater(),
                           &SavedTensorsStats::Recomputed::device_ns);
  std::vector<Row> rows = {{"Module and operation", "Runs", "Bytes", "Time"}};
  for (const SavedTensorsStats::Recomputed& total : totals) {
    rows.push_back({total.name(), absl::StrCat(total.runs()),
                    FormatBytes(total.bytes()),
                    FormatNanos(total.device_ns())});
  }
  std::string html = totals.empty() ? "" : Table(rows);
  for (const std::string& refusal : saved.not_recomputed()) {
    html += Note(absl::StrCat("Not recomputed: ", refusal, "."));
  }
  return html.empty() ? "" : Element("h2", "Recomputed") + html;
}

std::string AllStatistics(const RuntimeStats& stats) {
  std::string html = "<details><summary>All statistics</summary><pre>\n";
  const std::string json = internal::MessageToJson(stats);
  for (const absl::string_view line : absl::StrSplit(json, '\n')) {
    absl::StrAppend(&html, EscapeMarkup(line), "\n");
  }
  return html + "</pre></details>\n";
}

}  // namespace

std::string ReportPage(const RuntimeStats& stats,
                       const std::optional<Trace>& trace) {
  return absl::StrCat(
      kHead, Headline(stats), WhatToChange(stats),
      trace.has_value()
          ? Charts(*trace)
          : Note("For charts of memory and PCIe traffic over a step, set "
                 "trace.path in the run's config and pass that file too."),
      Stalls(stats, trace), Transfers(stats), Memory(stats),
      Recomputation(stats.saved_tensors()), AllStatistics(stats), "</html>\n");
}

}  // namespace ferry::ferryctl
