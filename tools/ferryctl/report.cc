#include "ferry/tools/ferryctl/report.h"

#include <cstddef>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/runtime/io/files.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/proto/stats.pb.h"
#include "ferry/tools/ferryctl/report_page.h"
#include "ferry/tools/ferryctl/trace_file.h"

namespace ferry::ferryctl {
namespace {

constexpr size_t kMaxStatsBytes = 128 * kMiB;
constexpr size_t kMaxTraceBytes = kGiB;

absl::StatusOr<RuntimeStats> LoadStats(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(
      const std::string content,
      internal::ReadFile(path, kMaxStatsBytes, "a run's statistics"));
  RuntimeStats stats;
  const internal::ReadOptions options{.skip_unknown_fields = true,
                                      .within = "stats"};
  FERRY_RETURN_IF_ERROR(
      internal::ReadMessage(content, path, stats, options).status());
  // A config has the other sections too, and would make a page of zeros.
  if (!stats.has_timing()) {
    return absl::InvalidArgumentError(
        absl::StrCat(path,
                     " holds no whole ferry.RuntimeStats; pass the trainer's "
                     "--report or the JSON of a runtime's statistics first, "
                     "and the trace after it"));
  }
  return stats;
}

absl::Status Report(const Arguments& arguments, std::string& out) {
  FERRY_ASSIGN_OR_RETURN(const RuntimeStats stats,
                         LoadStats(arguments.operands[0]));
  std::optional<Trace> trace;
  if (arguments.operands.size() > 1) {
    const std::string& path = arguments.operands[1];
    FERRY_ASSIGN_OR_RETURN(const std::string content,
                           internal::ReadFile(path, kMaxTraceBytes, "a trace"));
    FERRY_ASSIGN_OR_RETURN(trace, ParseTrace(content, path));
  }
  const std::string page = ReportPage(stats, trace);
  const std::optional<std::string> output = arguments.flag("output");
  if (!output.has_value()) {
    out += page;
    return absl::OkStatus();
  }
  FERRY_RETURN_IF_ERROR(internal::WriteFile(*output, page));
  absl::StrAppend(&out, "Wrote ", *output, "\n");
  return absl::OkStatus();
}

}  // namespace

Command ReportCommand() {
  return {
      .name = "report",
      .summary = "Turns a run's statistics and trace into one HTML page.",
      .operands = "STATS [TRACE]",
      .details =
          "STATS is the trainer's --report, or a runtime's statistics as JSON. "
          "TRACE is the\nfile that the run wrote to its config's trace.path; "
          "without it the page has no\ncharts. The page has no script and "
          "loads nothing else.",
      .flags = {{"output", "FILE",
                 "Where the page goes. Default: standard output."}},
      .max_operands = 2,
      .run = Report,
  };
}

}  // namespace ferry::ferryctl
