#include "ferry/tools/trainer/train.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tools/trainer/graph.h"
#include "gtest/gtest.h"

namespace ferry::trainer {
namespace {

using ::ferry::testing::ValueOrDie;

std::shared_ptr<const TokenSource> Text() {
  const std::string path = ::testing::TempDir() + "/counting.txt";
  std::ofstream file(path);
  for (int i = 0; i < 2000; ++i) file << i << " and one is " << i + 1 << ".\n";
  file.close();
  return ValueOrDie(TokenSource::Open(path, {.vocab_size = 128}));
}

absl::StatusOr<Work> CaptureOnSim(Stream& stream, const Work& work) {
  auto& sim = static_cast<SimDevice&>(stream.device());
  FERRY_RETURN_IF_ERROR(sim.BeginCapture(stream));
  const absl::Status queued = work();
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<SimGraph> graph,
                         sim.EndCapture(stream));
  FERRY_RETURN_IF_ERROR(queued);
  return [graph, &sim, &stream] { return sim.Replay(*graph, stream); };
}

std::string Budget(size_t bytes, const std::string& more = "") {
  return absl::StrCat("saved_tensors { device_budget: '", bytes, "' ", more,
                      " } ");
}

struct Outcome {
  absl::Status status;
  std::vector<double> metrics;  // Each step's loss and gradient norm.
  std::vector<DeviceStats> device_after_step;
  SavedTensors::Stats saved;
  uint64_t peak_bytes = 0;
};

class TrainTest : public testing::DeviceTest {
 protected:
  TrainTest() {
    options_.steps = 5;
    options_.model = {.layers = 3,
                      .width = 16,
                      .heads = 2,
                      .vocabulary = 128,
                      .length = 16,
                      .batch = 4};
    // Large enough for copies to overlap compute, and to dwarf the weights.
    if (device().kind() == DeviceKind::kCuda) {
      options_.model = {.layers = 6,
                        .width = 128,
                        .heads = 4,
                        .vocabulary = 128,
                        .length = 256,
                        .batch = 32};
    }
  }

  // Each run has a new device, so that its counters start from zero. On `sim`
  // it has a new schedule too.
  Outcome Attempt(const std::string& config, int64_t stop_after = -1) {
    const testing::DeviceFixture fixture(
        ValueOrDie(testing::OpenBackend(GetParam(), {.seed = runs_++})));
    const std::unique_ptr<Runtime> runtime =
        ValueOrDie(CreateRuntime(ValueOrDie(ParseConfig(config)),
                                 options_.model, fixture.shared_device()));
    Outcome outcome;
    outcome.status = Train(*runtime, text_, options_, [&](const auto& step) {
      outcome.metrics.push_back(step.loss);
      outcome.metrics.push_back(step.gradient_norm);
      outcome.device_after_step.push_back(runtime->device().stats());
      EXPECT_EQ(step.step, outcome.device_after_step.size());
      return step.step != stop_after;
    });
    outcome.saved = runtime->saved_tensors().stats();
    outcome.peak_bytes = runtime->engine().allocator().stats().peak_bytes;
    EXPECT_EQ(outcome.saved.live_bytes, 0);
    return outcome;
  }

  Outcome Run(const std::string& config) {
    Outcome outcome = Attempt(config);
    FERRY_EXPECT_OK(outcome.status) << config;
    EXPECT_EQ(outcome.metrics.size(), 2 * options_.steps);
    return outcome;
  }

  void UseGraph() {
    options_.capture = sim() != nullptr ? CaptureOnSim : CaptureCudaGraph;
  }

  TrainOptions options_;

 private:
  std::shared_ptr<const TokenSource> text_ = Text();
  uint64_t runs_ = 0;
};

TEST_P(TrainTest, LossFallsFromThatOfAGuess) {
  options_.steps = 40;
  options_.learning_rate = 0.01F;
  const std::vector<double> metrics = Run("").metrics;
  ASSERT_EQ(metrics.size(), 80);
  EXPECT_NEAR(metrics[0], 4.85, 0.3);  // ln 128.
  EXPECT_LT(metrics[78], 2.6);
}

TEST_P(TrainTest, BudgetLowersThePeakAndChangesNoBit) {
  const Outcome all = Run("");
  const size_t activations = all.saved.peak_live_bytes;
  const Outcome half = Run(Budget(activations / 2));
  const Outcome none = Run(Budget(0));
  EXPECT_EQ(half.metrics, all.metrics);
  EXPECT_EQ(none.metrics, all.metrics);

  EXPECT_EQ(all.saved.offloaded_bytes, 0);
  EXPECT_GE(half.saved.offloaded_bytes, options_.steps * activations / 2);
  EXPECT_LE(half.saved.peak_device_bytes, activations / 2);
  EXPECT_EQ(none.saved.peak_device_bytes, 0);
  // What a layer's backward has unpacked and is working on lies outside the
  // budget, so the peak falls by less than the budget does.
  EXPECT_LT(half.peak_bytes, all.peak_bytes - activations / 3);
  EXPECT_LT(none.peak_bytes, all.peak_bytes - activations * 7 / 10);
}

TEST_P(TrainTest, RecomputingSavesMemoryAndChangesNoBit) {
  const Outcome plain = Run("");
  options_.model.recompute = true;
  const Outcome lean = Run("saved_tensors { verify_recompute: true }");
  EXPECT_EQ(lean.metrics, plain.metrics);
  EXPECT_EQ(plain.saved.recomputed_bytes, 0);
  EXPECT_GT(lean.saved.recomputed_bytes, 0);
  EXPECT_LT(lean.peak_bytes, plain.peak_bytes);
}

TEST_P(TrainTest, EverythingAtOnceChangesNoBit) {
  const Outcome plain = Run("readback { lag: 0 } loader { prefetch: 0 }");
  options_.model.recompute = true;
  for (const size_t budget : {plain.saved.peak_live_bytes / 4, size_t{0}}) {
    const Outcome busy =
        Run(Budget(budget, "compression: LOSSLESS") +
            "readback { lag: 3 } loader { slots: 2 } trace { path: '" +
            ::testing::TempDir() + "/trace.json' }");
    EXPECT_EQ(busy.metrics, plain.metrics);
    EXPECT_GT(busy.saved.offloaded_bytes, 0);
  }
}

TEST_P(TrainTest, OffloadingTheOptimizerSavesMemoryAndChangesNoBit) {
  const Outcome plain = Run("");
  options_.offload_optimizer = true;
  const Outcome lean = Run("");
  EXPECT_EQ(lean.metrics, plain.metrics);
  EXPECT_LT(lean.peak_bytes, plain.peak_bytes);
  EXPECT_EQ(Run(Budget(0, "compression: LOSSLESS")).metrics, plain.metrics);
}

TEST_P(TrainTest, RulesReachTheLayersByTag) {
  const Outcome all = Run("");
  const Outcome one =
      Run("saved_tensors { rules { tag: 'layer0' placement: OFFLOAD } }");
  EXPECT_EQ(one.metrics, all.metrics);
  EXPECT_GT(one.saved.offloaded_bytes, 0);
  EXPECT_LT(one.saved.offloaded_bytes,
            options_.steps * all.saved.peak_live_bytes / 3);
}

TEST_P(TrainTest, WarmStepsNeitherAllocateNorStopTheDevice) {
  options_.steps = 12;
  const size_t activations = Run("").saved.peak_live_bytes;
  for (const std::string& config :
       {std::string(), Budget(activations / 2), Budget(0)}) {
    const std::vector<DeviceStats> after = Run(config).device_after_step;
    ASSERT_EQ(after.size(), 12);
    EXPECT_GT(after[3].driver_allocations, 0);
    EXPECT_EQ(after[11].driver_allocations, after[3].driver_allocations)
        << config;
    EXPECT_EQ(after[11].device_synchronizations, 0) << config;
  }
}

TEST_P(TrainTest, StoppingStillDeliversTheQueuedSteps) {
  options_.steps = 1000;
  const Outcome stopped = Attempt("readback { lag: 3 }", /*stop_after=*/2);
  FERRY_EXPECT_OK(stopped.status);
  options_.steps = 5;
  EXPECT_EQ(stopped.metrics, Run("").metrics);
}

TEST_P(TrainTest, GraphChangesNoBit) {
  if (device().kind() == DeviceKind::kHost) GTEST_SKIP() << "has no graphs";
  options_.steps = 8;
  const Outcome plain = Run("");
  UseGraph();
  const Outcome replayed = Run("readback { lag: 3 }");
  EXPECT_EQ(replayed.metrics, plain.metrics);
  EXPECT_EQ(replayed.saved.saves * options_.steps, plain.saved.saves);
  EXPECT_EQ(Run(Budget(plain.saved.peak_live_bytes)).metrics, plain.metrics);
  options_.model.recompute = true;
  EXPECT_EQ(Run("").metrics, plain.metrics);
}

TEST_P(TrainTest, GraphAfterAWarmUpKeepsToTheBudgetAndChangesNoBit) {
  if (device().kind() == DeviceKind::kHost) GTEST_SKIP() << "has no graphs";
  options_.steps = 8;
  options_.model.length = std::max<int64_t>(options_.model.length, 32);
  const Outcome plain = Run("");
  UseGraph();
  options_.warmup_steps = 3;
  options_.model.recompute = true;
  for (const size_t budget : {plain.saved.peak_live_bytes / 3, size_t{0}}) {
    const Outcome replayed =
        Run(Budget(budget, "compression: LOSSLESS recompute: AUTO"));
    EXPECT_EQ(replayed.metrics, plain.metrics);
    EXPECT_EQ(replayed.saved.steps, options_.warmup_steps + 1);
    EXPECT_LE(replayed.saved.peak_device_bytes, budget);
  }
}

TEST_P(TrainTest, GraphThatWouldOffloadIsRefused) {
  UseGraph();
  const Outcome outcome = Attempt(Budget(0));
  if (device().kind() == DeviceKind::kHost) {
    FERRY_EXPECT_ERROR(outcome.status, kInvalidArgument, "needs a GPU");
  } else {
    FERRY_EXPECT_ERROR(outcome.status, kFailedPrecondition, "device_budget");
  }
  EXPECT_TRUE(outcome.metrics.empty());
}

FERRY_INSTANTIATE_DEVICE_TESTS(TrainTest);

}  // namespace
}  // namespace ferry::trainer
