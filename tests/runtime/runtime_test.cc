#include "ferry/runtime/runtime.h"

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ferry/runtime/profile.h"
#include "ferry/runtime/proto/config.pb.h"
#include "ferry/runtime/proto/stats.pb.h"
#include "ferry/tests/runtime/scratch.h"
#include "ferry/tests/runtime/training_step.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/status_matchers.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry {
namespace {

using testing::Contents;
using testing::ScratchPath;
using testing::ValueOrDie;

constexpr char kOffloadAll[] = "saved_tensors { device_budget: '0' }";

class RuntimeTest : public testing::DeviceTest {
 protected:
  std::unique_ptr<Runtime> Make(const std::string& config) {
    return ValueOrDie(Runtime::Create(config, {.device = shared_device()}));
  }
  void Step(Runtime& runtime, const testing::StepShape& shape = {}) {
    testing::RunStep(runtime.engine(), runtime.saved_tensors(), stream(),
                     shape);
  }
};

TEST_P(RuntimeTest, AnEmptyConfigWorksAndMovesNothing) {
  const auto runtime = Make("");
  EXPECT_EQ(runtime->stats().pinned_pool().reserved_bytes(), 0);
  Step(*runtime);
  const RuntimeStats stats = runtime->stats();
  EXPECT_EQ(stats.device().name(), device().name());
  EXPECT_EQ(stats.saved_tensors().saves(), 4);
  EXPECT_EQ(stats.saved_tensors().peak_device_bytes(), 4 * kMiB);
  EXPECT_EQ(stats.saved_tensors().offloaded_bytes(), 0);
  EXPECT_EQ(stats.saved_tensors().live_bytes(), 0);
  EXPECT_EQ(runtime->engine().trace(), nullptr);
  FERRY_EXPECT_ERROR(runtime->staging(), kFailedPrecondition, "loader.fields");
  FERRY_EXPECT_ERROR(runtime->WriteTrace(), kFailedPrecondition, "trace.path");
  FERRY_EXPECT_ERROR(runtime->WriteProfile(), kFailedPrecondition,
                     "trace.profile_path");
}

TEST_P(RuntimeTest, ComesFromAFileOrAMessage) {
  const RuntimeEnvironment environment{.device = shared_device()};
  RuntimeConfig config;
  config.mutable_readback()->set_lag(7);
  EXPECT_EQ(ValueOrDie(Runtime::Create(config, environment))->readback().lag(),
            7);
  const std::string path =
      testing::WriteScratch("config", config.SerializeAsString());
  EXPECT_EQ(
      ValueOrDie(Runtime::CreateFromFile(path, environment))->readback().lag(),
      7);
  config.mutable_loader()->set_slots(-1);
  FERRY_EXPECT_ERROR(Runtime::Create(config, environment), kInvalidArgument,
                     "loader.slots");
}

TEST_P(RuntimeTest, AllDeviceMemoryComesFromTheCallersAllocator) {
  const auto allocator = std::make_shared<DeviceAllocator>();
  const auto runtime = ValueOrDie(
      Runtime::Create("buffers { buffer { name: 'b' numel: 1024 } }",
                      {.device = shared_device(), .allocator = allocator}));
  EXPECT_EQ(&runtime->device(), &device());
  EXPECT_EQ(allocator->stats().live_bytes, 4096);
  EXPECT_EQ(runtime->stats().device().live_bytes(), 4096);
}

TEST_P(RuntimeTest, StatisticsCoverFurtherComponentsEvenAfterTheyAreGone) {
  const auto runtime = Make(kOffloadAll);
  Step(*runtime);
  auto policy =
      ValueOrDie(runtime->NewSavedTensors(runtime->options().saved_tensors));
  testing::RunStep(runtime->engine(), *policy, stream(), {.layers = 8});
  auto staging = ValueOrDie(runtime->NewStagingFor({{"x", DType::kInt32, 64}}));
  const std::vector<int32_t> values(64);
  FERRY_ASSERT_OK(staging->Upload({HostField::Of("x", values)}, stream()));
  auto readback = ValueOrDie(runtime->NewReadback({}));
  FERRY_ASSERT_OK(readback->Stage(
      stream(), testing::Upload(runtime->engine(), stream(), values)));

  const RuntimeStats living = runtime->stats();
  EXPECT_EQ(living.saved_tensors().saves(), 12);
  EXPECT_EQ(living.saved_tensors().offloaded_bytes(), 12 * kMiB);
  EXPECT_EQ(living.transfer().download().bulk_bytes(), 12 * kMiB);
  EXPECT_EQ(living.loader().pinned_bytes(), 16 * 256);
  EXPECT_EQ(living.readback().pending(), 1);

  policy.reset();
  staging.reset();
  readback.reset();
  const RuntimeStats later = runtime->stats();
  EXPECT_EQ(later.saved_tensors().saves(), 12);
  EXPECT_EQ(later.saved_tensors().peak_live_bytes(), 8 * kMiB);
  EXPECT_EQ(later.loader().batches(), 1);
  EXPECT_EQ(later.loader().pinned_bytes(), 0);
  EXPECT_EQ(later.readback().staged(), 1);
  EXPECT_EQ(later.readback().pending(), 0);

  runtime->ResetPeaks();
  const RuntimeStats reset = runtime->stats();
  EXPECT_EQ(reset.saved_tensors().peak_live_bytes(), 0);
  EXPECT_EQ(reset.device().peak_bytes(), reset.device().live_bytes());
  EXPECT_EQ(reset.pinned_pool().peak_live_bytes(),
            reset.pinned_pool().live_bytes());
}

TEST_P(RuntimeTest, ComponentsAndTensorsOutliveTheRuntime) {
  auto runtime = Make("trace { path: '" + ScratchPath("t") + "' }");
  const auto staging =
      ValueOrDie(runtime->NewStagingFor({{"x", DType::kInt32, 3}}));
  Delay(stream());
  runtime.reset();
  const std::vector<int32_t> values = {1, 2, 3};
  FERRY_ASSERT_OK_AND_ASSIGN(
      const Batch batch,
      staging->Upload({HostField::Of("x", values)}, stream()));
  EXPECT_EQ(testing::Download<int32_t>(staging->engine(), stream(),
                                       ValueOrDie(batch.Get("x"))),
            values);
}

TEST_P(RuntimeTest, StatisticsAndTracesCanBeTakenWhileAnotherThreadTrains) {
  const auto runtime =
      Make(absl::StrCat(kOffloadAll, "trace { buffer_size: '16k' path: '",
                        ScratchPath("t"), "' }"));
  std::atomic<bool> done = false;
  std::thread watcher([&] {
    for (uint64_t saves = 0; !done;) {
      const uint64_t now = runtime->stats().saved_tensors().saves();
      EXPECT_GE(now, std::exchange(saves, now));
      FERRY_EXPECT_OK(runtime->WriteTrace());
    }
  });
  for (int step = 0; step < 10; ++step) {
    const auto policy =
        ValueOrDie(runtime->NewSavedTensors({.device_budget = 0}));
    testing::RunStep(runtime->engine(), *policy, stream(),
                     {.layer_bytes = 4096});
  }
  done = true;
  watcher.join();
  EXPECT_EQ(runtime->stats().saved_tensors().saves(), 40);
}

TEST_P(RuntimeTest, SaysWhatComputeWaitedFor) {
  const auto runtime = Make(kOffloadAll);
  const auto second_policy = ValueOrDie(runtime->NewSavedTensors({}));
  Step(*runtime);
  const RuntimeStats stats = runtime->stats();
  int64_t waited = 0;
  std::string causes;
  for (const TimingStats::Wait& wait : stats.timing().waits()) {
    waited += wait.wait_ns();
    causes += wait.cause();
  }
  FERRY_EXPECT_CONTAINS(causes, "restore");
  EXPECT_EQ(stats.timing().compute_wait_ns(), waited);
  EXPECT_EQ(stats.saved_tensors().offload_wait_ns() +
                stats.saved_tensors().restore_wait_ns(),
            waited);
  EXPECT_GT(stats.transfer().upload().bytes_per_second(), 0);
  FERRY_EXPECT_CONTAINS(runtime->Summary(), "saved 4.00 MiB at peak");
  FERRY_EXPECT_LACKS(runtime->Summary(), "\n");
  FERRY_EXPECT_CONTAINS(runtime->StatsJson(), "\"offloaded_bytes\": 4194304,");
}

TEST_P(RuntimeTest, WritesTheTraceAndTheProfileAtShutdown) {
  auto runtime = Make(
      absl::StrCat(kOffloadAll, "trace { path: '", ScratchPath("new/t.json"),
                   "' profile_path: '", ScratchPath("new/p"), "' }"));
  for (int step = 0; step < 3; ++step) {
    Step(*runtime, {.layer_bytes = 512 * kKiB, .tag = "my \"tag\""});
  }
  EXPECT_TRUE(testing::ListFolder(ScratchPath("new")).empty());
  runtime.reset();
  EXPECT_EQ(testing::ListFolder(ScratchPath("new")),
            (std::vector<std::string>{"p", "t.json"}));

  const std::string trace = Contents(ScratchPath("new/t.json"));
  for (const char* part :
       {R"("track":"upload")", R"("track":"download")",
        R"("track":"wait: restore")", "\"pinned: saved\"",
        "\"pinned: reserved\"", R"(my \"tag\")", R"("cat":"host")"}) {
    FERRY_EXPECT_CONTAINS(trace, part);
  }
  FERRY_ASSERT_OK_AND_ASSIGN(
      const internal::Recording recording,
      internal::ParseProfile(Contents(ScratchPath("new/p")), "p"));
  EXPECT_EQ(recording.device, device().name());
  EXPECT_EQ(recording.options.saved_tensors.device_budget, 0);
  ASSERT_EQ(recording.step.items.size(), 4);
  EXPECT_EQ(recording.step.items[0].size, 512 * kKiB);
  EXPECT_EQ(recording.step.items[0].dtype, DType::kBFloat16);
}

// Keeps each level's values.
class LevelSink final : public TraceSink {
 public:
  void AddSpan(const Span&) override {}
  void SetLevel(absl::string_view name, uint64_t value) override {
    levels[std::string(name)].push_back(value);
  }
  void BeginRange(const char*) override {}
  void EndRange() override {}

  std::map<std::string, std::vector<uint64_t>> levels;
};

TEST_P(RuntimeTest, TheTraceFollowsEveryPlaceOfMemory) {
  using Values = std::vector<uint64_t>;
  const auto sink = std::make_shared<LevelSink>();
  RuntimeOptions options = ValueOrDie(ParseConfig(R"pb(
    pinned_pool { reserve: "4MiB" }
    buffers { buffer { name: "b" numel: 256 } }
  )pb"));
  options.engine.trace = sink;
  auto runtime =
      ValueOrDie(Runtime::Create(options, {.device = shared_device()}));
  EXPECT_EQ(sink->levels["device: allocated"], Values{1024});

  const auto tree = runtime->residency().NewTree();
  FERRY_ASSERT_OK(
      tree->Add("w", ValueOrDie(runtime->engine().pinned_pool().AllocateTensor(
                         DType::kBytes, {8192}))));
  const std::vector<WeightGroup> groups = {{{"w"}}};
  const auto streamer =
      ValueOrDie(runtime->residency().NewStreamer(*tree, groups, stream()));
  const auto use_weights = [&] {
    FERRY_EXPECT_OK(streamer->Acquire(0, Pass::kForward, stream()));
    FERRY_EXPECT_OK(streamer->Release(0, stream()));
  };
  use_weights();
  use_weights();
  EXPECT_EQ(sink->levels["device: allocated"], (Values{1024, 1024 + 8192}));
  EXPECT_EQ(sink->levels["device: weight slots"], Values{8192});
  EXPECT_EQ(sink->levels["pinned: in use"], Values{8192});
  EXPECT_EQ(sink->levels["pinned: reserved"], Values{4 * kMiB});

  // What outlives the runtime must not read it.
  runtime.reset();
  sink->levels.clear();
  use_weights();
  EXPECT_TRUE(sink->levels.empty());
}

TEST_P(RuntimeTest, EachRankWritesItsOwnFile) {
  for (const int rank : {0, 1}) {
    const auto runtime = ValueOrDie(
        Runtime::Create("trace { path: '" + ScratchPath("t.json") + "' }",
                        {.device = shared_device(), .rank = rank}));
    FERRY_EXPECT_OK(runtime->WriteTrace(ScratchPath("{rank}.json")));
  }
  EXPECT_EQ(testing::ListFolder(ScratchPath("")),
            (std::vector<std::string>{"0.json", "1.json", "t.rank0.json",
                                      "t.rank1.json"}));
}

TEST_P(RuntimeTest, APathThatCannotBeWrittenIsRefusedBeforeTheRun) {
  const RuntimeEnvironment environment{.device = shared_device()};
  const std::string file = testing::WriteScratch("file", "earlier");
  FERRY_EXPECT_ERROR(
      Runtime::Create("trace { path: '" + file + "/t' }", environment),
      kFailedPrecondition, "trace.path: cannot write");
  FERRY_EXPECT_ERROR(
      Runtime::Create("trace { path: '" + file + "' profile_path: '" +
                          ScratchPath("") + "' }",
                      environment),
      kFailedPrecondition, "trace.profile_path: cannot write");
  EXPECT_EQ(Contents(file), "earlier");
}

TEST_P(RuntimeTest, TheTraceMayNotReplaceTheProfile) {
  RuntimeOptions options;
  options.trace.path = ScratchPath("out0");
  for (const char* same : {"out0", "./out0", "new/../out0", "out{rank}"}) {
    options.trace.profile_path = ScratchPath(same);
    FERRY_EXPECT_ERROR(Runtime::Create(options, {.device = shared_device()}),
                       kInvalidArgument, "are both " + ScratchPath("out0"));
  }
}

TEST_P(RuntimeTest, AProfileThatCannotBeMadeIsReported) {
  auto runtime = Make("trace { profile_path: '" + ScratchPath("p") + "' }");
  EXPECT_FALSE(runtime->WriteProfile().ok());
  ::testing::internal::CaptureStderr();
  runtime.reset();
  const std::string error = ::testing::internal::GetCapturedStderr();
  FERRY_EXPECT_CONTAINS(error, "ferry: no profile was written: ");
  EXPECT_TRUE(testing::ListFolder(ScratchPath("")).empty());
}

FERRY_INSTANTIATE_DEVICE_TESTS(RuntimeTest);

}  // namespace
}  // namespace ferry
