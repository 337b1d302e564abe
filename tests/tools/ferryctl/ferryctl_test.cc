#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "ferry/runtime/profile.h"
#include "ferry/runtime/runtime.h"
#include "ferry/tests/runtime/scratch.h"
#include "ferry/tests/runtime/training_step.h"
#include "ferry/tests/support/sim_test.h"
#include "ferry/tests/support/status_matchers.h"
#include "ferry/tools/ferryctl/check.h"
#include "ferry/tools/ferryctl/command.h"
#include "ferry/tools/ferryctl/plan.h"
#include "ferry/tools/ferryctl/report.h"
#include "ferry/tools/ferryctl/trace_charts.h"
#include "gtest/gtest.h"

namespace ferry::ferryctl {
namespace {

using testing::Contents;
using testing::ScratchPath;
using testing::ValueOrDie;
using testing::WriteScratch;
using Words = std::vector<std::string>;

Outcome Ferryctl(const Words& words) {
  return Dispatch({CheckCommand(), PlanCommand(), ReportCommand()}, words);
}

std::string Output(const Words& words) {
  const Outcome outcome = Ferryctl(words);
  EXPECT_EQ(outcome.exit_code, 0) << outcome.error;
  return outcome.out;
}

void ExpectFailure(const Words& words, int exit_code, const std::string& text) {
  const Outcome outcome = Ferryctl(words);
  EXPECT_EQ(outcome.exit_code, exit_code) << text;
  EXPECT_EQ(outcome.out, "");
  FERRY_EXPECT_CONTAINS(outcome.error, text);
}

// The value of every `key` in the JSON.
std::vector<double> Numbers(const std::string& json, const std::string& key) {
  const Words pieces = absl::StrSplit(json, "\"" + key + "\": ");
  std::vector<double> numbers;
  for (size_t i = 1; i < pieces.size(); ++i)
    numbers.push_back(std::stod(pieces[i]));
  return numbers;
}

TEST(CommandLineTest, HelpIsEverywhereAndFitsTheTerminal) {
  FERRY_EXPECT_CONTAINS(Output({"--help"}), "  report ");
  for (const std::string name : {"check", "plan", "report"}) {
    const std::string help = Output({name, "--help"});
    FERRY_EXPECT_CONTAINS(help, "Usage: ferryctl " + name);
    EXPECT_EQ(Output({"help", name}), help);
    EXPECT_EQ(Output({name, "file", "-h"}), help);
    for (const absl::string_view line : absl::StrSplit(help, '\n')) {
      EXPECT_LE(line.size(), 80) << line;
    }
  }
}

TEST(CommandLineTest, MistakesAreExplained) {
  ExpectFailure({}, 2, "Usage: ferryctl COMMAND");
  ExpectFailure({"chekc"}, 2, "did you mean \"check\"?");
  ExpectFailure({"check"}, 2, "missing FILE");
  ExpectFailure({"check", "a", "b"}, 2, "unexpected argument \"b\"");
  ExpectFailure({"plan", "p", "--bugdet=1"}, 2, "did you mean \"--budget\"?");
  ExpectFailure({"plan", "p", "--budget", "--json"}, 2, "needs a value");
  ExpectFailure({"plan", "p", "--json=no"}, 2, "takes no value");
  ExpectFailure({"plan", "p", "--svg=a", "--svg", "b"}, 2, "given twice");
  ExpectFailure({"check", "--", "--help"}, 1, "cannot read --help");
}

TEST(CheckTest, PrintsAConfigWithItsDefaultsAndItsMemory) {
  const std::string output =
      Output({"check", WriteScratch("a", R"pb(
                loader {
                  slots: 4
                  fields { name: "x" dtype: "int64" max_elements: 1024 }
                }
                saved_tensors { device_budget: "8g" }
                buffers {
                  buffer { name: "a" numel: 268435456 ring_size: 3 }
                  buffer { name: "b" numel: 1024 space: PINNED }
                }
              )pb")});
  for (const char* part :
       {"device_budget: \"8GiB\"", "lag: 1", "  limit: \"", "compression: OFF",
        "buffers                3.00 GiB", "32.00 KiB (4 slots of 8.00 KiB)",
        "at start-up            36.00 KiB", "up to 8.00 GiB"}) {
    FERRY_EXPECT_CONTAINS(output, part);
  }
  const std::string again = Output({"check", WriteScratch("b", output)});
  EXPECT_EQ(again.substr(0, again.find('#')),
            output.substr(0, output.find('#')));
}

TEST(CheckTest, WarnsOfALimitAboveTheMachinesMemoryAndFailsOnAMistake) {
  FERRY_EXPECT_CONTAINS(
      Output({"check", WriteScratch("a", "pinned_pool { limit: '900TiB' }")}),
      "# Warning: pinned_pool.limit exceeds");
  ExpectFailure({"check", WriteScratch("b", "\nreadback { lag: x }")}, 1,
                ScratchPath("b") + ":2: readback.lag");
}

// A slow host-device link, so that small tensors show the whole curve.
class RecordedRunTest : public testing::SimTest {
 protected:
  static constexpr char kTag[] = "<script>alert('x')</script>&";

  RecordedRunTest() : SimTest({.link_bytes_per_second = 1e9}) {}

  // Returns the time of the last step.
  int64_t Train(const std::string& config) {
    runtime_ = ValueOrDie(Runtime::Create(config, {.device = shared_device()}));
    int64_t start = 0;
    for (int step = 0; step < 4; ++step) {
      start = sim()->StreamTime(stream());
      testing::RunStep(
          runtime_->engine(), runtime_->saved_tensors(), stream(),
          {.layers = 16, .tag = kTag, .compute_nanos = kLayerNanos});
    }
    return sim()->StreamTime(stream()) - start;
  }

  std::string Profile(const std::string& config = "") {
    Train(config);
    FERRY_EXPECT_OK(runtime_->WriteProfile(ScratchPath("profile")));
    return ScratchPath("profile");
  }

  static constexpr int64_t kLayerNanos = 300'000;
  std::unique_ptr<Runtime> runtime_;
};

TEST_F(RecordedRunTest, PlanPredictsTheSimulatedStepAtFiveBudgets) {
  const std::string json =
      Output({"plan", Profile(), "--json", "--budgets=100%,12MiB,50%,4 MiB,0"});
  const std::vector<double> budgets = Numbers(json, "budget_bytes");
  const std::vector<double> predicted = Numbers(json, "step_ns");
  ASSERT_EQ(budgets, (std::vector<double>{16. * kMiB, 12. * kMiB, 8. * kMiB,
                                          4. * kMiB, 0}));
  for (size_t i = 0; i < budgets.size(); ++i) {
    // The first layer's compute comes before the first save.
    const int64_t measured =
        Train(absl::StrCat("saved_tensors { device_budget: '",
                           static_cast<size_t>(budgets[i]), "' }")) -
        kLayerNanos;
    EXPECT_NEAR(predicted[i] / measured, 1, 0.1) << budgets[i];
  }
}

TEST_F(RecordedRunTest, PlanWritesTheRecordedConfigWithTheChosenBudget) {
  const std::string profile = Profile(
      "readback { lag: 3 } saved_tensors { rules { tag: 'a' placement: KEEP } "
      "}");
  const std::string config = Output({"plan", profile, "--budget", "5MiB"});
  FERRY_ASSERT_OK_AND_ASSIGN(const RuntimeOptions options, ParseConfig(config));
  EXPECT_EQ(options.saved_tensors.device_budget, 5 * kMiB);
  EXPECT_EQ(options.saved_tensors.rules.size(), 1);
  EXPECT_EQ(options.readback.lag, 3);
  FERRY_EXPECT_LACKS(config, "slots");

  Output({"plan", profile, "--budget=0", "--compression=lossless", "--output",
          ScratchPath("c")});
  EXPECT_EQ(ValueOrDie(LoadConfig(ScratchPath("c"))).saved_tensors.compression,
            Compression::kLossless);
}

TEST_F(RecordedRunTest, PlanFindsTheLeastBudgetForASlowdown) {
  const std::string profile = Profile();
  const std::string config = Output({"plan", profile, "--slowdown=1.5x"});
  EXPECT_EQ(Output({"plan", profile, "--slowdown=50%"}), config);
  const size_t budget =
      ValueOrDie(ParseConfig(config)).saved_tensors.device_budget;
  const std::vector<double> slowdowns =
      Numbers(Output({"plan", profile, "--json",
                      absl::StrCat("--budgets=", budget, ",", budget - kMiB)}),
              "slowdown");
  EXPECT_LE(slowdowns.at(0), 1.5);
  EXPECT_GT(slowdowns.at(1), 1.5);
}

TEST_F(RecordedRunTest, PlanDrawsTheCurve) {
  const std::string table =
      Output({"plan", Profile(), "--svg", ScratchPath("svg")});
  FERRY_EXPECT_CONTAINS(table, "saved tensors take 16.00 MiB");
  FERRY_EXPECT_CONTAINS(table, "1.00x  |\n");
  FERRY_EXPECT_CONTAINS(table, "|######################\n");
  const std::string svg = Contents(ScratchPath("svg"));
  FERRY_EXPECT_CONTAINS(svg, "compression LOSSLESS");
  FERRY_EXPECT_LACKS(svg, "nan");
}

TEST_F(RecordedRunTest, PlanSaysWhenABudgetCannotHold) {
  const std::string profile = Profile("saved_tensors { min_size: '2MiB' }");
  FERRY_EXPECT_CONTAINS(Output({"plan", profile}), "* More than the budget");
  FERRY_EXPECT_CONTAINS(Output({"plan", profile, "--budget=0"}), "# Warning");
  FERRY_EXPECT_CONTAINS(Output({"plan", profile, "--slowdown=9"}), "\"16MiB\"");
}

TEST_F(RecordedRunTest, PlanSaysWhenTheStepWasTooSmallToTime) {
  FERRY_EXPECT_LACKS(Output({"plan", Profile()}), "no compute time");

  runtime_ = ValueOrDie(Runtime::Create("", {.device = shared_device()}));
  for (int step = 0; step < 4; ++step) {
    testing::RunStep(runtime_->engine(), runtime_->saved_tensors(), stream(),
                     {.layer_bytes = 32 * kKiB, .compute_nanos = kLayerNanos});
  }
  const std::string profile = ScratchPath("small");
  FERRY_ASSERT_OK(runtime_->WriteProfile(profile));
  FERRY_EXPECT_CONTAINS(Output({"plan", profile}), "no compute time");
  const std::string config = Output({"plan", profile, "--budget=50%"});
  FERRY_EXPECT_CONTAINS(config, "no compute time");
  FERRY_EXPECT_OK(ParseConfig(config));
}

TEST_F(RecordedRunTest, PlanRefusesBadFlagsAndProfiles) {
  const std::string profile = Profile();
  ExpectFailure({"plan", profile, "--budget=1,5GB"}, 2, "a comma is ambiguous");
  ExpectFailure({"plan", profile, "--budgets=1g,101%"}, 2, "0% to 100%");
  ExpectFailure({"plan", profile, "--slowdown=0.9"}, 2, "at least 1");
  ExpectFailure({"plan", profile, "--budget=0", "--slowdown=2"}, 2,
                "only one of");
  ExpectFailure({"plan", profile, "--output=x"}, 2, "needs --budget");
  ExpectFailure({"plan", profile, "--compression=zip"}, 2, "OFF or LOSSLESS");
  ExpectFailure({"plan", WriteScratch("a", "version: 2")}, 1,
                "use a later Ferry");
  ExpectFailure({"plan", WriteScratch("a", "loader { slots: 1 }")}, 1,
                "trace.profile_path");
  ExpectFailure(
      {"plan", WriteScratch("a",
                            "version: 1 events { index: 9 } rates { upload: "
                            "1e9 download: 1e9 encode: 1e9 decode: 1e9 }")},
      1, ScratchPath("a"));
  const std::string whole = Contents(profile);
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_FALSE(internal::ParseProfile(whole.substr(0, size), "p").ok())
        << size;
  }
}

TEST_F(RecordedRunTest, ReportIsOnePageInWhichNamesStayText) {
  Train(absl::StrCat("saved_tensors { device_budget: '4MiB' } trace { path: '",
                     ScratchPath("trace"),
                     "' } buffers { buffer { numel: 1 name: \"<b>", kTag,
                     "\" } }"));
  FERRY_ASSERT_OK(runtime_->WriteTrace());
  const std::string json = runtime_->StatsJson();
  const std::string stats = WriteScratch("stats", json);
  const std::string page = Output({"report", stats, ScratchPath("trace")});
  for (const char* part :
       {"A typical step", "device: saved", "pinned: saved", "wait: restore",
        "<th>Longest", "saved_tensors.compression:",
        "<td>&lt;script&gt;alert(&#39;x&#39;)&lt;/script&gt;&amp;",
        "Buffer: &lt;b&gt;"}) {
    FERRY_EXPECT_CONTAINS(page, part);
  }
  for (const char* part : {"<script", "src=", "href=", "url(", "nan "}) {
    FERRY_EXPECT_LACKS(page, part);
  }

  const std::string report = WriteScratch(
      "report",
      "\xEF\xBB\xBF{\"losses\": [1.5, NaN], \"stats\": " + json + "}");
  Output({"report", report, ScratchPath("trace"), "--output",
          ScratchPath("page")});
  EXPECT_EQ(Contents(ScratchPath("page")), page);
  FERRY_EXPECT_CONTAINS(Output({"report", stats}), "set trace.path");

  ExpectFailure({"report", ScratchPath("trace"), stats}, 1,
                "the trace after it");
  ExpectFailure({"report", stats, stats}, 1, "no traceEvents");
  ExpectFailure(
      {"report", stats,
       WriteScratch("cut", Contents(ScratchPath("trace")).substr(0, 900))},
      1, "breaks off");
  ExpectFailure(
      {"report", stats, WriteScratch("deep", std::string(100000, '['))}, 1,
      "nested");
}

TEST(TraceChartsTest, FindsAStepWithoutItsPauseAndCountsOverlappingSpansOnce) {
  FERRY_ASSERT_OK_AND_ASSIGN(const Trace trace, ParseTrace(R"({"traceEvents": [
    {"ph": "C", "name": "device: saved", "ts": 0, "args": {"bytes": 9}},
    {"ph": "C", "name": "device: saved", "ts": 50, "args": {"bytes": 0}},
    {"ph": "C", "name": "device: saved", "ts": 100, "args": {"bytes": 9}},
    {"ph": "C", "name": "pinned: saved", "ts": 101, "args": {"bytes": 9}},
    {"ph": "C", "name": "device: saved", "ts": 102, "args": {"bytes": 0}},
    {"ph": "C", "name": "device: saved", "ts": 103, "args": {"bytes": 9}},
    {"ph": "C", "name": "pinned: saved", "ts": 104, "args": {"bytes": 0}},
    {"ph": "C", "name": "device: saved", "ts": 105, "args": {"bytes": 0}},
    {"ph": "C", "name": "device: allocated", "ts": 119, "args": {"bytes": 1}},
    {"ph": "C", "name": "device: saved", "ts": 120, "args": {"bytes": 9}},
    {"ph": "X", "name": "a", "ts": 95, "dur": 9, "args": {"track": "<up>"}},
    {"ph": "X", "name": "b", "ts": 102, "dur": 3, "args": {"track": "<up>"}}
  ]})",
                                                           "trace"));
  const std::optional<Window> step = TypicalStep(trace);
  ASSERT_TRUE(step.has_value());
  EXPECT_EQ(step->begin, 100'000);
  EXPECT_EQ(step->end, 106'250);
  FERRY_EXPECT_CONTAINS(ActivityChart(trace, {100'000, 120'000}),
                        "25.0% of the time");
  FERRY_EXPECT_CONTAINS(ActivityChart(trace, *step), "&lt;up&gt;");
  EXPECT_FALSE(WholeTrace({}).has_value());
}

}  // namespace
}  // namespace ferry::ferryctl
