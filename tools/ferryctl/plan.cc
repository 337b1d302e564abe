#include "ferry/tools/ferryctl/plan.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/runtime/config.h"
#include "ferry/runtime/io/files.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/io/spelling.h"
#include "ferry/runtime/profile.h"
#include "ferry/runtime/proto/config.pb.h"
#include "ferry/runtime/stats/explain.h"
#include "ferry/tools/ferryctl/budget_curve.h"
#include "ferry/tools/ferryctl/chart.h"
#include "ferry/tools/ferryctl/recompute_table.h"

namespace ferry::ferryctl {
namespace {

using internal::FormatNanos;
using internal::Quote;
using internal::Recording;

constexpr size_t kMaxBudgets = 1000;

absl::string_view Name(Compression compression) {
  return compression == Compression::kOff ? "OFF" : "LOSSLESS";
}

absl::StatusOr<Compression> ParseCompression(absl::string_view text) {
  for (const Compression each : {Compression::kOff, Compression::kLossless}) {
    if (absl::EqualsIgnoreCase(text, Name(each))) return each;
  }
  return BadUsage(
      absl::StrCat("--compression is ", Quote(text), "; use OFF or LOSSLESS"));
}

// A size, or a percentage of `needed`.
absl::StatusOr<size_t> ParseBudget(absl::string_view text, size_t needed) {
  absl::string_view number = absl::StripAsciiWhitespace(text);
  if (!absl::ConsumeSuffix(&number, "%")) return ParseByteSize(text);
  double percent = 0;
  if (!absl::SimpleAtod(number, &percent) ||
      !(percent >= 0 && percent <= 100)) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quote(text), " is not a percentage from 0% to 100%"));
  }
  return static_cast<size_t>(std::ceil(needed * percent / 100));
}

// "1.1", "1.1x" or "10%".
absl::StatusOr<double> ParseSlowdown(absl::string_view text) {
  absl::string_view number = absl::StripAsciiWhitespace(text);
  const bool percent = absl::ConsumeSuffix(&number, "%");
  if (!percent) absl::ConsumeSuffix(&number, "x");
  double slowdown = 0;
  if (absl::SimpleAtod(number, &slowdown) && std::isfinite(slowdown)) {
    if (percent) slowdown = 1 + slowdown / 100;
    if (slowdown >= 1) return slowdown;
  }
  return BadUsage(
      absl::StrCat("--slowdown is ", Quote(text),
                   "; write a ratio of at least 1, as in 1.1x, or 10%"));
}

// The point at the budget that `flag` gives as `text`.
absl::StatusOr<BudgetPoint> AtBudget(const BudgetCurve& curve,
                                     absl::string_view flag,
                                     absl::string_view text) {
  const absl::StatusOr<size_t> budget = ParseBudget(text, curve.needed_bytes());
  if (!budget.ok()) return BadUsage(Annotate(budget.status(), flag));
  return curve.At(*budget);
}

// The point that --budget or --slowdown asks for, if either does.
absl::StatusOr<std::optional<BudgetPoint>> Choose(const Arguments& arguments,
                                                  const BudgetCurve& curve) {
  std::optional<BudgetPoint> point;
  if (const auto text = arguments.flag("budget")) {
    FERRY_ASSIGN_OR_RETURN(point, AtBudget(curve, "--budget", *text));
  } else if (const auto text = arguments.flag("slowdown")) {
    FERRY_ASSIGN_OR_RETURN(const double slowdown, ParseSlowdown(*text));
    FERRY_ASSIGN_OR_RETURN(point, curve.LeastBudgetWithin(slowdown));
  }
  return point;
}

absl::StatusOr<std::vector<BudgetPoint>> Rows(const Arguments& arguments,
                                              const BudgetCurve& curve) {
  const std::optional<std::string> list = arguments.flag("budgets");
  if (!list.has_value()) return curve.Sample(20);
  std::vector<BudgetPoint> points;
  for (const absl::string_view text : absl::StrSplit(*list, ',')) {
    if (points.size() == kMaxBudgets) {
      return BadUsage(
          absl::StrCat("--budgets takes at most ", kMaxBudgets, " budgets"));
    }
    FERRY_ASSIGN_OR_RETURN(const BudgetPoint point,
                           AtBudget(curve, "--budgets", text));
    points.push_back(point);
  }
  return points;
}

// A comment, so that it can stand in a config too.
absl::string_view WarnIfUntimed(const StepPrediction& step) {
  if (step.compute_nanos > 0) return "";
  return "# Warning: the profile has no compute time, so slowdowns mean "
         "nothing.\n# Only calls for tensors of 64 KiB or more are timed; "
         "record a larger step.\n";
}

std::string Table(const Recording& recording,
                  const std::vector<BudgetPoint>& points) {
  constexpr int kBarWidth = 22;
  const StepPrediction& any = points.front().prediction;
  std::string table = absl::StrFormat(
      "Recorded on %s; PCIe %.1f GB/s H2D, %.1f GB/s D2H.\n"
      "With no offloading, saved tensors take %s, and %s pass from the\nfirst "
      "save to the last use. Predicted with compression %s:\n\n"
      "%11s %6s %11s %10s %9s\n",
      Quote(recording.device), recording.step.rates.upload / 1e9,
      recording.step.rates.download / 1e9, FormatBytes(any.needed_bytes),
      FormatNanos(any.compute_nanos),
      Name(recording.options.saved_tensors.compression), "budget", "saved",
      "offloaded", "time", "slowdown");
  double worst = 1.1;
  for (const BudgetPoint& point : points) {
    worst = std::max(worst, point.slowdown());
  }
  bool all_fit = true;
  for (const BudgetPoint& point : points) {
    const double share = std::max(0.0, point.slowdown() - 1) / (worst - 1);
    absl::StrAppendFormat(&table, "%11s %5.0f%% %11s %10s %8.2fx%c |%s\n",
                          FormatBytes(point.budget), 100 * point.memory_saved(),
                          FormatBytes(point.prediction.offloaded_bytes),
                          FormatNanos(point.prediction.step_nanos),
                          point.slowdown(), point.fits() ? ' ' : '*',
                          std::string(std::lround(kBarWidth * share), '#'));
    all_fit = all_fit && point.fits();
  }
  if (!all_fit) {
    table += "\n* More than the budget has to stay on the device.\n";
  }
  return absl::StrCat(table, WarnIfUntimed(any));
}

std::string Json(const Recording& recording,
                 const std::vector<BudgetPoint>& points) {
  const StepPrediction& any = points.front().prediction;
  std::string json = "{\"device\": " + internal::JsonString(recording.device);
  absl::StrAppendFormat(
      &json,
      ", \"compression\": \"%s\", \"needed_bytes\": %d, \"compute_ns\": %d, "
      "\"points\": [",
      Name(recording.options.saved_tensors.compression), any.needed_bytes,
      any.compute_nanos);
  for (const BudgetPoint& point : points) {
    const StepPrediction& step = point.prediction;
    absl::StrAppendFormat(
        &json,
        "%s\n  {\"budget_bytes\": %d, \"step_ns\": %d, \"slowdown\": %.6f, "
        "\"peak_device_bytes\": %d, \"offloaded_bytes\": %d, "
        "\"coded_bytes\": %d, \"recomputed_bytes\": %d, "
        "\"pinned_bytes\": %d, \"recomputed\": %s}",
        &point == points.data() ? "" : ",", point.budget, step.step_nanos,
        point.slowdown(), step.peak_device_bytes, step.offloaded_bytes,
        step.coded_bytes, step.recomputed_bytes, step.pinned_bytes,
        RecomputeJson(step.recomputed));
  }
  return json + "\n]}\n";
}

absl::StatusOr<std::string> Svg(const Recording& recording) {
  std::vector<Series> series;
  Axis x;
  Axis y{.title = "step time, relative to no offloading", .min = 1, .max = 1.1};
  for (const Compression each : {Compression::kOff, Compression::kLossless}) {
    SavedTensorOptions options = recording.options.saved_tensors;
    options.compression = each;
    FERRY_ASSIGN_OR_RETURN(const BudgetCurve curve,
                           BudgetCurve::Create(recording.step, options));
    FERRY_ASSIGN_OR_RETURN(const auto points, curve.Sample(50));
    const Unit unit = ByteUnit(curve.needed_bytes());
    x = {.title = absl::StrCat("saved_tensors.device_budget (", unit.name, ")"),
         .max = curve.needed_bytes() / unit.size};
    series.push_back({.name = absl::StrCat("compression ", Name(each)),
                      .color = series.size()});
    for (const BudgetPoint& point : points) {
      if (!point.fits()) continue;
      series.back().points.push_back(
          {point.budget / unit.size, point.slowdown()});
      y.max = std::max(y.max, point.slowdown());
    }
  }
  return LineChart("Predicted step time on " + recording.device, x, y, series);
}

// The recorded run's config with the chosen budget.
std::string Config(RuntimeOptions options, const BudgetPoint& point) {
  options.saved_tensors.device_budget = point.budget;
  RuntimeConfig config = ConfigFromOptions(options);
  internal::ClearFieldsEqualTo(ConfigFromOptions({}), config);
  const StepPrediction& step = point.prediction;
  return absl::StrFormat(
      "# Predicted: %s (%.2fx), with %s of %s on the device.\n%s%s%s%s",
      FormatNanos(step.step_nanos), point.slowdown(),
      FormatBytes(step.peak_device_bytes), FormatBytes(step.needed_bytes),
      point.fits() ? ""
                   : "# Warning: more than the budget has to stay on the "
                     "device.\n",
      WarnIfUntimed(step), RecomputeTable(step.recomputed, "# "),
      internal::MessageToText(config));
}

// The plan under a memory limit, or else under the recorded run's own settings.
absl::StatusOr<std::string> Details(const Recording& recording,
                                    std::optional<size_t> limit) {
  SavedTensorOptions options = recording.options.saved_tensors;
  if (options.memory_limit.is_set()) options.memory_limit = MemoryLimit::Auto();
  if (limit.has_value()) options.memory_limit = {.bytes = *limit};
  FERRY_ASSIGN_OR_RETURN(const StepPrediction step,
                         PredictStep(recording.step, options));
  if (!options.memory_limit.is_set() && step.recomputed.empty()) return "";
  std::string text = absl::StrFormat(
      "%s: %s (%.2fx), with %s offloaded,\n%s compressed and %s pinned.\n",
      limit.has_value() ? "Under a limit of " + FormatBytes(*limit)
                        : "As recorded",
      FormatNanos(step.step_nanos), BudgetPoint{0, step}.slowdown(),
      FormatBytes(step.offloaded_bytes), FormatBytes(step.coded_bytes),
      FormatBytes(step.pinned_bytes));
  if (step.over_limit_bytes > 0) {
    absl::StrAppend(&text, "No plan fits: the step would pass the limit by ",
                    FormatBytes(step.over_limit_bytes), ".\n");
  }
  return text + RecomputeTable(step.recomputed, "");
}

absl::Status CheckFlags(const Arguments& arguments) {
  const auto given = [&](const char* flag) {
    return arguments.flags.count(flag);
  };
  if (given("budget") + given("slowdown") + given("budgets") > 1) {
    return BadUsage("give only one of --budget, --slowdown and --budgets");
  }
  if (given("memory_limit") > 0 &&
      arguments.flags.size() > 1 + given("compression")) {
    return BadUsage("--memory_limit goes with no flag but --compression");
  }
  if (given("output") > given("budget") + given("slowdown")) {
    return BadUsage(
        "--output writes a config, so it needs --budget or --slowdown");
  }
  return absl::OkStatus();
}

absl::Status Plan(const Arguments& arguments, std::string& out) {
  FERRY_RETURN_IF_ERROR(CheckFlags(arguments));
  const std::string& path = arguments.operands[0];
  FERRY_ASSIGN_OR_RETURN(
      const std::string content,
      internal::ReadFile(path, internal::kMaxProfileBytes, "a profile"));
  FERRY_ASSIGN_OR_RETURN(Recording recording,
                         internal::ParseProfile(content, path));
  SavedTensorOptions& options = recording.options.saved_tensors;
  if (const auto text = arguments.flag("compression")) {
    FERRY_ASSIGN_OR_RETURN(options.compression, ParseCompression(*text));
  }
  if (const auto text = arguments.flag("memory_limit")) {
    const absl::StatusOr<size_t> limit = ParseByteSize(*text);
    if (!limit.ok())
      return BadUsage(Annotate(limit.status(), "--memory_limit"));
    FERRY_ASSIGN_OR_RETURN(const std::string details,
                           Details(recording, std::min(*limit, kMaxBytes)));
    out += details;
    return absl::OkStatus();
  }
  FERRY_ASSIGN_OR_RETURN(const BudgetCurve curve,
                         BudgetCurve::Create(recording.step, options));
  FERRY_ASSIGN_OR_RETURN(const auto chosen, Choose(arguments, curve));
  std::vector<BudgetPoint> points;
  if (chosen.has_value()) {
    points.push_back(*chosen);
  } else {
    FERRY_ASSIGN_OR_RETURN(points, Rows(arguments, curve));
  }

  if (const auto file = arguments.flag("svg")) {
    FERRY_ASSIGN_OR_RETURN(const std::string svg, Svg(recording));
    FERRY_RETURN_IF_ERROR(internal::WriteFile(*file, svg));
  }
  const std::optional<std::string> output = arguments.flag("output");
  if (output.has_value()) {
    FERRY_RETURN_IF_ERROR(
        internal::WriteFile(*output, Config(recording.options, *chosen)));
  }
  if (arguments.flag("json").has_value()) {
    out += Json(recording, points);
  } else if (chosen.has_value() && !output.has_value()) {
    out += Config(recording.options, *chosen);
  } else {
    FERRY_ASSIGN_OR_RETURN(const std::string details,
                           Details(recording, std::nullopt));
    absl::StrAppend(&out, Table(recording, points), details.empty() ? "" : "\n",
                    details);
  }
  return absl::OkStatus();
}

}  // namespace

Command PlanCommand() {
  return {
      .name = "plan",
      .summary = "Predicts step time against budget, and writes the config.",
      .operands = "PROFILE",
      .details =
          "To record PROFILE, run some steps at any budget with\n\n"
          "  trace { profile_path: \"profile.pb\" }\n\n"
          "in the config. Times run from a step's first save to its last use, "
          "so they\nleave out the optimizer. With no flag, it prints the "
          "curve, and\nwhat the recorded run recomputes.",
      .flags =
          {{"budget", "SIZE",
            "Prints the recorded run's config with this budget: a size such as "
            "8GiB, or a share of what the step saves, such as 50%."},
           {"slowdown", "RATIO",
            "The same for the least budget that costs at most this: 1.1x or "
            "10%."},
           {"memory_limit", "SIZE",
            "Prints the plan under this device.memory_limit, for a run that "
            "had one."},
           {"output", "FILE", "Writes that config to FILE instead."},
           {"budgets", "A,B,...", "Prints the curve at these budgets only."},
           {"compression", "MODE", "OFF or LOSSLESS. Default: as recorded."},
           {"svg", "FILE", "Draws the curve, with and without compression."},
           {"json", "", "Prints the predictions as JSON."}},
      .run = Plan,
  };
}

}  // namespace ferry::ferryctl
