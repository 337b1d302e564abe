// The trace's format, the statistics' JSON, and the advice drawn from them.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ferry/memory/device/host/host_device.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/proto/stats.pb.h"
#include "ferry/runtime/rank.h"
#include "ferry/runtime/runtime.h"
#include "ferry/runtime/stats/explain.h"
#include "ferry/runtime/trace/trace_recorder.h"
#include "ferry/tests/runtime/scratch.h"
#include "ferry/tests/support/status_matchers.h"
#include "google/protobuf/struct.pb.h"
#include "google/protobuf/util/json_util.h"
#include "gtest/gtest.h"

namespace ferry::internal {
namespace {

using ::google::protobuf::Struct;
using ::google::protobuf::Value;
using testing::ScratchPath;

// Read by a strict parser that is not ours.
Struct ParseJson(const std::string& json) {
  Struct object;
  FERRY_EXPECT_OK(google::protobuf::util::JsonStringToMessage(json, &object));
  return object;
}

const Value& At(const Value& object, const std::string& key) {
  return object.struct_value().fields().at(key);
}

std::vector<Value> Events(const TraceRecorder& recorder,
                          const std::string& phase) {
  const Struct trace = ParseJson(recorder.ToJson("run"));
  std::vector<Value> events;
  for (const Value& event :
       trace.fields().at("traceEvents").list_value().values()) {
    if (At(event, "ph").string_value() == phase) events.push_back(event);
  }
  return events;
}

RuntimeStats Stats(const std::string& text) {
  RuntimeStats stats;
  FERRY_EXPECT_OK(ReadMessage(text, "stats", stats));
  stats.mutable_timing()->set_elapsed_ns(10'000'000'000);
  return stats;
}

TEST(TraceRecorderTest, KeepsTimesAndGivesOverlappingSpansTheirOwnRows) {
  TraceRecorder recorder(kMiB);
  const int64_t now = MonotonicNanos();
  recorder.AddSpan({"upload", "c", now + 3000, 10, 3});
  recorder.AddSpan({"upload", "a", now, 2500, 1});
  recorder.AddSpan({"upload", "b", now + 1000, 9000, 2});
  const std::vector<Value> spans = Events(recorder, "X");
  ASSERT_EQ(spans.size(), 3);
  EXPECT_EQ(At(spans[0], "name").string_value(), "a");
  EXPECT_EQ(At(spans[0], "dur").number_value(), 2.5);
  EXPECT_NEAR(
      At(spans[1], "ts").number_value() - At(spans[0], "ts").number_value(), 1,
      1e-6);
  EXPECT_EQ(At(At(spans[1], "args"), "bytes").number_value(), 2);
  EXPECT_NE(At(spans[0], "tid").number_value(),
            At(spans[1], "tid").number_value());
  EXPECT_EQ(At(spans[0], "tid").number_value(),
            At(spans[2], "tid").number_value());
}

TEST(TraceRecorderTest, RangesNest) {
  TraceRecorder recorder(kMiB);
  {
    const TraceRange outer(&recorder, "outer");
    const TraceRange inner(&recorder, "inner");
  }
  const std::vector<Value> ranges = Events(recorder, "X");
  ASSERT_EQ(ranges.size(), 2);
  EXPECT_EQ(At(ranges[0], "name").string_value(), "outer");
  EXPECT_GE(At(ranges[0], "dur").number_value(),
            At(ranges[1], "dur").number_value());
}

TEST(TraceRecorderTest, UsersNamesStayText) {
  std::string long_name = "first.";
  for (int i = 0; i < 500; ++i) long_name += "é";
  TraceRecorder recorder(kMiB);
  recorder.AddSpan({"t", "\"},{\\\n\x01é", 1, 0, 0});
  recorder.AddSpan({"t", "bad\xFF\xC3", 2, 0, 0});
  recorder.AddSpan({"t", long_name + ".last", 3, 0, 0});
  const std::vector<Value> spans = Events(recorder, "X");
  ASSERT_EQ(spans.size(), 3);
  EXPECT_EQ(At(spans[0], "name").string_value(), "\"},{\\\n\x01é");
  EXPECT_EQ(At(spans[1], "name").string_value(), "bad\uFFFD\uFFFD");
  const std::string cut = At(spans[2], "name").string_value();
  EXPECT_TRUE(cut.starts_with("first.é") && cut.ends_with("é.last")) << cut;
  FERRY_EXPECT_CONTAINS(cut, "é...é");
}

TEST(TraceRecorderTest, KeepsTheLatestEventsAndEachLevelsLastValue) {
  TraceRecorder recorder(10 * TraceRecorder::kEventBytes);
  recorder.SetLevel("pool", 1);
  recorder.SetLevel("pool", 2);
  for (int i = 0; i < 1000; ++i) {
    recorder.AddSpan({"t", absl::StrCat(i), MonotonicNanos() + i, 0, 0});
  }
  EXPECT_EQ(recorder.stats().events, 10);
  EXPECT_EQ(recorder.stats().dropped_events, 992);
  EXPECT_EQ(At(Events(recorder, "X").at(0), "name").string_value(), "990");
  const std::vector<Value> levels = Events(recorder, "C");
  ASSERT_EQ(levels.size(), 1);
  EXPECT_EQ(At(At(levels[0], "args"), "bytes").number_value(), 2);
}

std::unique_ptr<Runtime> Tracing(const std::string& path) {
  return testing::ValueOrDie(Runtime::Create("trace { path: '" + path + "' }",
                                             {.device = CreateHostDevice()}));
}

TEST(TraceFileTest, AFailedWriteLeavesTheEarlierFile) {
  const auto runtime = Tracing(testing::WriteScratch("t", "earlier"));
  rlimit usual = {};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit full_disk = {.rlim_cur = 20, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &full_disk), 0);
  const absl::Status status = runtime->WriteTrace();
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &usual), 0);
  std::signal(SIGXFSZ, handler);
  FERRY_EXPECT_CONTAINS(status.message(), "cannot write " + ScratchPath("t"));
  EXPECT_EQ(testing::Contents(ScratchPath("t")), "earlier");
  EXPECT_EQ(testing::ListFolder(ScratchPath("")).size(), 1);
}

TEST(TraceFileTest, AForkedChildWritesNothing) {
  auto runtime = Tracing(ScratchPath("t"));
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = !runtime->WriteTrace().ok();
    runtime.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(testing::ListFolder(ScratchPath("")).empty());
}

TEST(RankTest, ComesFromTheLauncherAndNamesTheFile) {
  EXPECT_EQ(PathForRank("a.b/t.json", std::nullopt), "a.b/t.json");
  EXPECT_EQ(PathForRank("a.b/t.json", 3), "a.b/t.rank3.json");
  EXPECT_EQ(PathForRank("a.b/.t", 0), "a.b/.t.rank0");
  EXPECT_EQ(PathForRank("{rank}/t", std::nullopt), "0/t");
  setenv("RANK", "0", 1);
  setenv("WORLD_SIZE", "1", 1);
  EXPECT_EQ(LauncherRank(), std::nullopt);
  setenv("SLURM_PROCID", "5", 1);
  EXPECT_EQ(LauncherRank(), 5);
  setenv("WORLD_SIZE", "8", 1);
  EXPECT_EQ(LauncherRank(), 0);
  for (const char* name : {"RANK", "WORLD_SIZE", "SLURM_PROCID"}) {
    unsetenv(name);
  }
}

TEST(StatsJsonTest, HasTheProtosNamesZerosAndPlainNumbers) {
  const RuntimeStats stats = Stats(R"pb(
    pinned_pool { limit_bytes: 18446744073709551615 }
    saved_tensors { offloaded_bytes: 5000000000 compression_ratio: 1.375 }
    buffers {
      buffer { name: "a\"\n" }
      buffer { name: "b" }
    }
  )pb");
  const std::string json = MessageToJson(stats);
  FERRY_EXPECT_CONTAINS(json, "\"limit_bytes\": 18446744073709551615,");
  const Struct object = ParseJson(json);
  const Value& saved = object.fields().at("saved_tensors");
  EXPECT_EQ(At(saved, "offloaded_bytes").number_value(), 5e9);
  EXPECT_TRUE(At(saved, "live_bytes").has_number_value());
  EXPECT_TRUE(At(object.fields().at("trace"), "events").has_number_value());
  RuntimeStats again;
  FERRY_ASSERT_OK(google::protobuf::util::JsonStringToMessage(json, &again));
  EXPECT_EQ(MessageToJson(again), json);
}

TEST(AdviceTest, NamesTheSettingForEachSymptom) {
  struct Case {
    std::string stats;
    std::string setting;
    std::string text;
  };
  const std::vector<Case> cases = {
      {"saved_tensors { restore_wait_ns: 1e9 compression: 'OFF' }",
       "saved_tensors.compression", "waited 1.00 s (10.0% of the run)"},
      {"saved_tensors { offload_wait_ns: 1e9 compression: 'LOSSLESS' "
       "peak_live_bytes: 3000000 }",
       "saved_tensors.device_budget", "towards \"3MiB\""},
      {"saved_tensors { restore_wait_ns: 1e9 steps: 50 planned_steps: 3 }",
       "saved_tensors.rules", "Only 3 of 50 steps"},
      {"saved_tensors { device_budget: '1k' peak_device_bytes: 2048 }",
       "saved_tensors.min_size", "above the budget of 1.00 KiB"},
      {"saved_tensors { peak_live_bytes: 1e9 peak_held_bytes: 6e8 }",
       "saved_tensors.device_budget", "the program held them too"},
      {"saved_tensors { codec_input_bytes: 1e9 compression_ratio: 1.01 }",
       "saved_tensors.compression", "to OFF"},
      {"timing { waits { cause: 'weights' wait_ns: 1e9 } }",
       "residency.device_budget", "for weights"},
      {"loader { prefetch: 2 batches: 99 starvations: 9 starved_ns: 1e9 }",
       "loader.prefetch", "Raise loader.prefetch to 4"},
      {"loader { prefetch: 2 batches: 99 starvations: 90 starved_ns: 1e9 }",
       "loader.prefetch", "faster storage"},
      {"readback { lag: 1 delivered: 9 drains: 9 wait_ns: 1e9 }",
       "readback.lag", "to 2"},
      {"pinned_pool { limit_waits: 3 limit_bytes: 1048576 }",
       "pinned_pool.limit", "above \"1MiB\""},
      {"pinned_pool { slabs_pinned: 3 pinning_ns: 1e9 peak_reserved_bytes: "
       "1073741824 }",
       "pinned_pool.reserve", "to \"1GiB\""},
      {"buffers { buffer { name: 'g' allocations: 1 capacity_bytes: 1e9 } }",
       "buffers.buffer.numel", "Buffer \"g\""},
  };
  for (const Case& each : cases) {
    const std::vector<Recommendation> advice = Recommend(Stats(each.stats));
    ASSERT_FALSE(advice.empty()) << each.stats;
    EXPECT_EQ(advice.back().setting, each.setting);
    FERRY_EXPECT_CONTAINS(advice.back().text, each.text);
  }
}

TEST(AdviceTest, IsSilentOnAHealthyRunAndPutsTheLargestLossFirst) {
  EXPECT_TRUE(Recommend({}).empty());
  EXPECT_TRUE(Recommend(Stats(R"pb(
                saved_tensors {
                  restore_wait_ns: 50000000
                  peak_live_bytes: 1000000000
                  peak_held_bytes: 100000000
                }
                loader { starvations: 1 starved_ns: 1000000000 }
                readback { lag: 1 delivered: 9 waits: 9 wait_ns: 9000000000 }
              )pb"))
                  .empty());
  const std::vector<Recommendation> advice = Recommend(Stats(R"pb(
    saved_tensors { restore_wait_ns: 1000000000 }
    loader { starvations: 5 starved_ns: 2000000000 }
  )pb"));
  ASSERT_EQ(advice.size(), 2);
  EXPECT_EQ(advice[0].setting, "loader.prefetch");
}

TEST(SummaryTest, IsOneLine) {
  EXPECT_EQ(Summarize({}),
            "ferry: PCIe 0 B H2D, 0 B D2H, 0% busy | pinned 0 B | compute "
            "waited 0.0%");
  EXPECT_EQ(
      Summarize(Stats(R"pb(
        saved_tensors {
          saves: 1
          peak_live_bytes: 4096
          peak_device_bytes: 1024
          peak_held_bytes: 2048
          compression_ratio: 1.4
        }
        transfer { upload { bulk_bytes: 5 express_bytes: 2 utilization: 0.25 } }
        loader { starved_ns: 100000000 }
        timing {
          compute_wait_ns: 200000000
          waits { cause: "restore" }
        }
      )pb")),
      "ferry: saved 4.00 KiB at peak, 1.00 KiB on device and 2.00 KiB more "
      "that the program held, compressed 1.40x | "
      "PCIe 7 B H2D, 0 B D2H, 25% busy | pinned 0 B | compute waited 2.0% "
      "(most on restore) | loader starved 1.0%");
}

}  // namespace
}  // namespace ferry::internal
