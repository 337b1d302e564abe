// The planner on graphs of operations, and under a memory limit.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "ferry/autograd_hooks/planning/planner.h"
#include "ferry/autograd_hooks/planning/recompute_graph.h"
#include "ferry/autograd_hooks/planning/simulator.h"
#include "ferry/autograd_hooks/planning/transfers.h"
#include "ferry/autograd_hooks/prediction.h"
#include "ferry/tests/support/status_matchers.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;
using Kind = StepProfile::EventKind;

constexpr size_t kUnit = 50'000'000;  // One millisecond of PCIe.
constexpr size_t kLayers = 16;
constexpr size_t kSavedBytes = kLayers * 14 * kUnit;

class Builder {
 public:
  uint32_t Value(size_t size) {
    profile.items.push_back(
        {.size = size, .span_size = size, .dtype = DType::kBFloat16});
    return profile.items.size() - 1;
  }

  uint32_t Run(const std::string& name, const std::vector<uint32_t>& inputs,
               size_t size, int64_t nanos, bool replayable = true) {
    const uint32_t output = Value(size);
    unassigned_nanos_ += nanos;
    if (!replayable) return output;
    profile.recipes.push_back(
        {.inputs = inputs,
         .outputs = {output},
         .nanos = nanos,
         .is_operation = true,
         .position = static_cast<uint32_t>(profile.events.size()),
         .name = name});
    return output;
  }

  uint32_t Save(uint32_t item) {
    profile.events.push_back({Kind::kSave, item, unassigned_nanos_});
    unassigned_nanos_ = 0;
    return item;
  }

  StepProfile Finish() && {
    for (size_t i = profile.events.size(); i-- > 0;) {
      const StepProfile::Event save = profile.events[i];
      profile.events.push_back(
          {Kind::kUse, save.index, 2 * save.compute_nanos});
      profile.events.push_back({Kind::kRelease, save.index, 0});
    }
    FERRY_EXPECT_OK(profile.Validate());
    return profile;
  }

  StepProfile profile;

 private:
  int64_t unassigned_nanos_ = 0;
};

// Each layer saves 14 units. Its norm runs through a value that is not saved.
StepProfile Layers(bool has_blocks = true) {
  Builder b;
  uint32_t x = b.Value(kUnit);
  for (size_t i = 0; i < kLayers; ++i) {
    const std::string layer = "layers." + std::to_string(i) + ": ";
    const uint32_t wide = b.Run(layer + "cast", {b.Save(x)}, 2 * kUnit, 40'000);
    const uint32_t norm = b.Save(b.Run(layer + "norm", {wide}, kUnit, 40'000));
    const uint32_t up = b.Save(b.Run(layer + "mm", {norm}, 4 * kUnit, 900'000));
    const uint32_t act =
        b.Save(b.Run(layer + "silu", {up}, 4 * kUnit, 100'000));
    const uint32_t gated =
        b.Save(b.Run(layer + "mul", {act, up}, 4 * kUnit, 150'000));
    x = b.Run(layer + "down", {gated, x}, kUnit, 900'000, !has_blocks);
  }
  return std::move(b).Finish();
}

SavedTensorOptions Automatic(size_t budget) {
  SavedTensorOptions options;
  options.device_budget = budget;
  options.recompute = RecomputeMode::kAuto;
  return options;
}

double Slowdown(const StepPrediction& step) {
  return static_cast<double>(step.step_nanos) /
         static_cast<double>(step.compute_nanos);
}

auto Named(const std::string& name) { return Field(&Recomputed::name, name); }

TEST(GraphPlanningTest, RecomputesTheCheapestOperationsAndOnlyIfItMust) {
  const auto predict = [](size_t budget) {
    return ValueOrDie(PredictStep(Layers(), Automatic(budget)));
  };
  EXPECT_THAT(predict(kSavedBytes).recomputed, ElementsAre());
  const StepPrediction half = predict(kSavedBytes / 2);
  EXPECT_THAT(half.recomputed,
              ElementsAre(Named("layers.*: mul"), Named("layers.*: silu")));
  EXPECT_LT(Slowdown(half), 1.04);
  EXPECT_LE(half.peak_device_bytes, kSavedBytes / 2);
}

TEST(GraphPlanningTest, IsNeverSlowerThanCheckpointingEveryBlock) {
  const StepProfile profile = Layers();
  internal::Plan checkpointing = internal::EmptyPlan(profile);
  checkpointing.active_recipes.assign(profile.recipes.size(), true);
  for (const size_t units : {160, 100, 50, 30, 20, 14}) {
    const SavedTensorOptions options = Automatic(units * kUnit);
    const auto nanos = [&](const auto& plan) {
      return internal::Simulate(profile, plan, options).nanos;
    };
    EXPECT_LE(nanos(internal::MakePlan(profile, options)),
              nanos(internal::PlanTransfers(profile, options, checkpointing)))
        << units;
  }
}

TEST(GraphPlanningTest, FetchesDoNotQueueUpOnASlowLink) {
  StepProfile profile = Layers();
  profile.rates.upload /= 4;
  SavedTensorOptions options = Automatic(kSavedBytes / 4);
  const auto plan = internal::MakePlan(profile, options);
  const std::vector<double> nanos =
      internal::Simulate(profile, plan, options).use_nanos;
  std::vector<std::pair<double, size_t>> fetches;
  for (size_t i = 0; i < plan->items.size(); ++i) {
    for (const uint32_t use : plan->items[i].fetch_from) {
      if (use != internal::kNoIndex)
        fetches.emplace_back(nanos[use], profile.items[i].size);
    }
  }
  std::ranges::sort(fetches);
  ASSERT_GE(fetches.size(), 5);
  double link_free = 0;
  for (const auto& [start, size] : fetches) {
    // No two uses are more than 4 ms apart.
    EXPECT_LT(link_free - start, 4e6);
    link_free =
        std::max(link_free, start) + 0.85e9 * size / profile.rates.upload;
  }
}

TEST(GraphPlanningTest, KeepsWithinThePinnedLimit) {
  StepProfile profile = Layers();
  SavedTensorOptions options = Automatic(32 * kUnit);
  options.compression = Compression::kLossless;
  ASSERT_GT(ValueOrDie(PredictStep(profile, options)).pinned_bytes, 8 * kUnit);
  for (const size_t limit : {8 * kUnit, size_t{0}}) {
    profile.pinned_limit = limit;
    const StepPrediction step = ValueOrDie(PredictStep(profile, options));
    EXPECT_LE(step.pinned_bytes, limit);
    EXPECT_LE(step.peak_device_bytes, options.device_budget);
    EXPECT_LT(Slowdown(step), 1.25);
  }
}

TEST(GraphPlanningTest, FindsTheBlocksOfAModelThatNamesNone) {
  StepProfile profile = Layers(/*has_blocks=*/false);
  profile.pinned_limit = 0;
  const StepPrediction step =
      ValueOrDie(PredictStep(profile, Automatic(40 * kUnit)));
  EXPECT_EQ(step.pinned_bytes, 0);
  EXPECT_LT(Slowdown(step), 1.34);
}

TEST(GraphPlanningTest, LeavesRoomForWhatTheTrainerAllocates) {
  StepProfile profile = Layers();
  SavedTensorOptions options = Automatic(kUnlimited);
  options.memory_limit.bytes = kSavedBytes + 100 * kUnit;
  FERRY_EXPECT_ERROR(PredictStep(profile, options), kInvalidArgument,
                     "record one with device.memory_limit");
  profile.memory.assign(profile.events.size(), {.other = 100 * kUnit});
  EXPECT_EQ(ValueOrDie(PredictStep(profile, options)).recomputed_bytes, 0);

  // Logits follow the last save.
  profile.memory[5 * kLayers - 1].growth = kSavedBytes / 2;
  const StepPrediction step = ValueOrDie(PredictStep(profile, options));
  EXPECT_EQ(step.over_limit_bytes, 0);
  EXPECT_GT(step.recomputed_bytes, kSavedBytes / 4);
  EXPECT_LT(Slowdown(step), 1.05);

  options.memory_limit.bytes = 100 * kUnit;
  EXPECT_GE(ValueOrDie(PredictStep(profile, options)).over_limit_bytes,
            kSavedBytes / 2);
}

StepProfile RandomGraph(std::mt19937& random, uint32_t operations) {
  Builder b;
  b.Save(b.Value(kUnit));
  for (uint32_t i = 0; i < operations; ++i) {
    std::vector<uint32_t> inputs = {i};
    if (const uint32_t other = random() % (i + 1); other != i) {
      inputs.push_back(other);
    }
    const uint32_t output =
        b.Run("", inputs, 1 + random() % kUnit, 1 + random() % 1'000'000);
    b.profile.recipes.back().in_place = random() % 6 == 0;
    if (random() % 2 == 0) b.Save(output);
  }
  return std::move(b).Finish();
}

TEST(GraphPlanningTest, TheCutCostsAsLittleAsAnyChoice) {
  constexpr uint32_t kOperations = 7;
  for (uint32_t seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    const StepProfile profile = RandomGraph(random, kOperations);
    const internal::RecomputeGraph graph(profile, Automatic(0), kMaxBytes);
    std::vector<double> run;
    std::vector<double> keep;
    run.reserve(profile.recipes.size());
    keep.reserve(profile.items.size());
    for (const auto& recipe : profile.recipes) run.push_back(recipe.nanos);
    for (const auto& item : profile.items) keep.push_back(item.size >> 5);
    const auto cost = [&](std::vector<bool> active) {
      graph.Prune(active);
      double sum = 0;
      for (uint32_t i = 0; i < run.size(); ++i) sum += active[i] ? run[i] : 0;
      for (uint32_t i = 0; i < keep.size(); ++i) {
        sum += graph.IsKept(i, active) ? keep[i] : 0;
      }
      return sum;
    };
    double least = std::numeric_limits<double>::infinity();
    for (uint32_t bits = 0; bits < 1U << kOperations; ++bits) {
      std::vector<bool> active(kOperations);
      for (uint32_t i = 0; i < kOperations; ++i)
        active[i] = (bits >> i & 1) != 0;
      least = std::min(least, cost(active));
    }
    EXPECT_EQ(cost(graph.Cheapest(run, keep)), least) << "seed " << seed;
  }
}

TEST(GraphPlanningTest, TheBudgetHoldsOnAnyGraph) {
  for (uint32_t seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    StepProfile profile = RandomGraph(random, 40);
    for (StepProfile::Item& item : profile.items) item.let_go = random() % 24;
    SavedTensorOptions options = Automatic(seed % 6 * kUnit);
    options.compression = static_cast<Compression>(seed % 2);
    EXPECT_LE(ValueOrDie(PredictStep(profile, options)).peak_device_bytes,
              options.device_budget)
        << "seed " << seed;
  }
}

TEST(GraphPlanningTest, RefusesOperationsThatCannotHaveRun) {
  const auto damaged = [](auto damage) {
    StepProfile profile = Layers();
    damage(profile);
    return profile.Validate();
  };
  FERRY_EXPECT_ERROR(damaged([](auto& p) { p.recipes.back().position = 999; }),
                     kInvalidArgument, "cannot have run");
  FERRY_EXPECT_ERROR(damaged([](auto& p) { p.recipes[9].position = 0; }),
                     kInvalidArgument, "out of order");
  FERRY_EXPECT_ERROR(
      damaged([](auto& p) { p.recipes[0].inputs = p.recipes[1].outputs; }),
      kInvalidArgument, "recipe 1 makes");
  FERRY_EXPECT_ERROR(damaged([](auto& p) { p.memory.resize(1); }),
                     kInvalidArgument, "memory in use");
}

}  // namespace
}  // namespace ferry::testing
