// The policy's decisions, against the model of the link and with no device.

#include "ferry/autograd_hooks/planning/planner.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include "ferry/autograd_hooks/planning/simulator.h"
#include "ferry/autograd_hooks/prediction.h"
#include "ferry/autograd_hooks/profiling/known_step.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using internal::MakePlan;
using internal::Simulate;
using Kind = StepProfile::EventKind;

constexpr size_t kSize = 100'000'000;  // Two milliseconds of the link.
constexpr int64_t kLayerNanos = 500'000;

uint32_t AddItem(StepProfile& profile, size_t size = kSize) {
  profile.items.push_back({.size = size,
                           .span_size = size,
                           .coded_size = size / 10 * 7,
                           .dtype = DType::kBFloat16});
  return profile.items.size() - 1;
}

void AddBackward(StepProfile& profile) {
  const std::vector<StepProfile::Event> forward = profile.events;
  for (size_t i = forward.size(); i-- > 0;) {
    if (forward[i].kind != Kind::kSave) continue;
    profile.events.push_back(
        {Kind::kUse, forward[i].index, 2 * forward[i].compute_nanos});
    profile.events.push_back({Kind::kRelease, forward[i].index, 0});
  }
}

// 100 layers, in whose forward pass the link can carry a quarter of the bytes.
StepProfile Chain() {
  StepProfile profile;
  for (int i = 0; i < 100; ++i) {
    profile.events.push_back({Kind::kSave, AddItem(profile), kLayerNanos});
  }
  AddBackward(profile);
  return profile;
}

SavedTensorOptions Keeping(size_t items,
                           Compression compression = Compression::kOff) {
  SavedTensorOptions options;
  options.device_budget = items * kSize;
  options.compression = compression;
  return options;
}

double Slowdown(const StepPrediction& prediction) {
  return static_cast<double>(prediction.step_nanos) /
         static_cast<double>(prediction.compute_nanos);
}

TEST(PlannerTest, OffloadIsFreeUntilTheLinkIsFullAndThenRunsAtItsSpeed) {
  const StepPrediction free = ValueOrDie(PredictStep(Chain(), Keeping(76)));
  EXPECT_EQ(free.offloaded_bytes, 24 * kSize);
  EXPECT_EQ(free.peak_device_bytes, 76 * kSize);
  EXPECT_EQ(Slowdown(free), 1);
  // 100 ms of copies in a forward pass of 50, then 100 ms of backward.
  EXPECT_NEAR(ValueOrDie(PredictStep(Chain(), Keeping(50))).step_nanos, 202e6,
              2e6);
  // With no plan, each copy starts only when the budget is full.
  EXPECT_GT(Simulate(Chain(), nullptr, Keeping(76)).nanos, 195e6);
}

TEST(PlannerTest, SmallAndOftenSavedStoragesStay) {
  StepProfile profile;
  const uint32_t table = AddItem(profile);
  const uint32_t small = AddItem(profile, 1000);
  profile.events = {{Kind::kSave, small, 0}};
  for (int i = 0; i < 20; ++i) {
    profile.events.push_back({Kind::kSave, table, 0});
    profile.events.push_back({Kind::kSave, AddItem(profile), kLayerNanos});
  }
  AddBackward(profile);
  const auto plan = MakePlan(profile, Keeping(4));
  EXPECT_FALSE(plan->items[table].offload);
  EXPECT_FALSE(plan->items[small].offload);
  EXPECT_EQ(Simulate(profile, plan, Keeping(4)).ledger.demand_fetches, 0);
}

TEST(PlannerTest, EvictsByNextUseAndNotByAge) {
  StepProfile profile;
  for (int i = 0; i < 6; ++i) {
    profile.events.push_back({Kind::kSave, AddItem(profile), kLayerNanos});
  }
  for (const uint32_t item : {0, 1, 5, 2, 4, 3}) {
    profile.events.push_back({Kind::kUse, item, kLayerNanos});
    profile.events.push_back({Kind::kRelease, item, 0});
  }
  const auto plan = MakePlan(profile, Keeping(4));
  EXPECT_EQ(Simulate(profile, plan, Keeping(4)).offloaded,
            (std::vector<size_t>{0, 0, 0, kSize, kSize, 0}));
}

TEST(PlannerTest, ASmallItemStaysIfALargerOneMakesRoomForIt) {
  StepProfile profile;
  for (const size_t size : {kSize / 2, 2 * kSize, kSize, kSize, kSize, kSize}) {
    profile.events.push_back(
        {Kind::kSave, AddItem(profile, size), kLayerNanos});
  }
  AddBackward(profile);
  const StepPrediction prediction =
      ValueOrDie(PredictStep(profile, Keeping(5)));
  EXPECT_EQ(prediction.offloaded_bytes, 2 * kSize);
}

TEST(PlannerTest, CodesOnlyAsMuchAsTheLinkCannotCarry) {
  const auto predict = [](const StepProfile& profile, size_t kept) {
    return ValueOrDie(
        PredictStep(profile, Keeping(kept, Compression::kLossless)));
  };
  EXPECT_EQ(predict(Chain(), 80).coded_bytes, 0);
  const StepPrediction some = predict(Chain(), 60);
  EXPECT_GT(some.coded_bytes, 45 * kSize);
  EXPECT_LT(some.coded_bytes, 65 * kSize);
  EXPECT_LT(Slowdown(some), 1.06);

  StepProfile noise = Chain();
  for (StepProfile::Item& item : noise.items) item.coded_size = item.size;
  EXPECT_EQ(predict(noise, 60).coded_bytes, 0);
}

TEST(PlannerTest, InAShortStepItMovesFewLargeItems) {
  StepProfile profile;
  for (int i = 0; i < 100; ++i) {
    const size_t size = i % 5 == 0 ? 16 * kMiB : 4 * kMiB;
    profile.events.push_back({Kind::kSave, AddItem(profile, size), 100'000});
  }
  AddBackward(profile);
  const SavedTensorOptions options = Keeping(5, Compression::kLossless);
  EXPECT_LE(
      Simulate(profile, MakePlan(profile, options), options).ledger.offloads,
      11);
}

TEST(PlannerTest, UsesCheapRecipesAndNotDearOnes) {
  StepProfile profile;
  for (uint32_t i = 0; i < 20; ++i) {
    const uint32_t input = AddItem(profile);
    const uint32_t output = AddItem(profile);
    profile.recipes.push_back(
        {{input}, {output}, i % 2 == 0 ? 50'000 : 50'000'000});
    profile.events.insert(profile.events.end(),
                          {{Kind::kSave, input, kLayerNanos},
                           {Kind::kDeclare, i, 0},
                           {Kind::kSave, output, kLayerNanos},
                           {Kind::kForget, i, 0}});
  }
  AddBackward(profile);
  const auto plan = MakePlan(profile, Keeping(18));
  for (size_t i = 0; i < 20; ++i)
    EXPECT_EQ(plan->active_recipes[i], i % 2 == 0);
  EXPECT_EQ(ValueOrDie(PredictStep(profile, Keeping(40))).recomputed_bytes, 0);
  EXPECT_EQ(ValueOrDie(PredictStep(profile, {})).recomputed_bytes, 20 * kSize);

  // Once a kind of step has settled, its recipes outlast any new times.
  for (const int steps : {10, 200}) {
    internal::KnownStep kind(profile);
    const auto time_recipes = [&](int64_t even, int64_t odd) {
      internal::Measurements seen{.call_nanos = {{0, even}}};
      for (uint32_t i = 0; i < 20; ++i) {
        seen.recipe_nanos.emplace_back(i, i % 2 == 0 ? even : odd);
      }
      kind.Learn(seen);
      return kind.PlanFor(1, profile.rates, Keeping(18))->active_recipes;
    };
    for (int step = 0; step < steps; ++step) {
      StepProfile again = profile;
      kind.Repeat(again, /*timed=*/false);
      if (step == 5) time_recipes(50'000, 50'000'000);
    }
    EXPECT_EQ(time_recipes(50'000'000, 50'000) == plan->active_recipes,
              steps == 200);
    if (steps < 200) continue;
    // Another length keeps them too, and starts the count again.
    EXPECT_EQ(kind.PlanFor(1.01, profile.rates, Keeping(18))->active_recipes,
              plan->active_recipes);
    EXPECT_TRUE(kind.settled());
    StepProfile longer = profile;
    longer.items[0].size += 256;
    kind.Repeat(longer, /*timed=*/false);
    EXPECT_FALSE(kind.settled());
  }
}

TEST(PlannerTest, APlanFromBeforeTheCardFilledUpServesNoShorterStep) {
  constexpr int64_t kItem = kSize;
  internal::KnownStep kind(Chain());
  internal::MemoryTrace trace{.saved_bytes = 100 * kSize};
  trace.calls.resize(200);
  for (size_t i = 100; i < 200; ++i) trace.calls[i].is_use = true;
  trace.calls[99].growth = trace.calls[99].floor = 40 * kItem;  // The logits.
  kind.LearnMemory(trace);
  SavedTensorOptions options;
  options.memory_limit.bytes = 100 * kSize;
  const auto plan_for = [&](double scale, int64_t base) {
    return kind.PlanFor(
        scale, {}, options,
        {.level = {base, base, base, 100 * kItem, 100 * kItem}});
  };
  const auto early = plan_for(1, 0);
  ASSERT_NE(early, nullptr);
  // The same share of the free memory, most of which is kept for long logits.
  const auto later = plan_for(0.5, 50 * kItem);
  ASSERT_NE(later, nullptr);
  EXPECT_GT(
      std::ranges::count(later->items, true, &internal::Plan::Item::offload),
      80);
}

StepProfile RandomProfile(std::mt19937& random) {
  StepProfile profile;
  for (int i = 0; i < 30; ++i) AddItem(profile, 1 + random() % kSize);
  std::vector<uint32_t> handles;
  for (int i = 0; i < 200; ++i) {
    const auto nanos = static_cast<int64_t>(random() % kLayerNanos);
    const auto choice = random() % 4;
    if (handles.empty() || choice < 2) {
      handles.push_back(random() % 30);
      profile.events.push_back({Kind::kSave, handles.back(), nanos});
      continue;
    }
    std::swap(handles[random() % handles.size()], handles.back());
    profile.events.push_back(
        {choice == 2 ? Kind::kUse : Kind::kRelease, handles.back(), nanos});
    if (choice == 3) handles.pop_back();
  }
  return profile;
}

TEST(PlannerTest, TheBudgetHoldsUnderAPlanForQuiteAnotherStep) {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    const StepProfile profile = RandomProfile(random);
    FERRY_ASSERT_OK(profile.Validate());
    const SavedTensorOptions options =
        Keeping(seed % 8, static_cast<Compression>(seed % 2));
    for (const auto& plan : {MakePlan(profile, options),
                             MakePlan(RandomProfile(random), options)}) {
      EXPECT_LE(Simulate(profile, plan, options).ledger.peak_managed,
                options.device_budget)
          << "seed " << seed;
    }
  }
}

TEST(PlannerTest, RefusesADamagedProfile) {
  const auto damaged = [](auto damage) {
    StepProfile profile = Chain();
    damage(profile);
    return PredictStep(profile, Keeping(1));
  };
  FERRY_EXPECT_ERROR(damaged([](auto& p) { p.events[3].index = 100; }),
                     kInvalidArgument, "event 3 has an unknown");
  FERRY_EXPECT_ERROR(damaged([](auto& p) { p.events[0].kind = Kind::kUse; }),
                     kInvalidArgument, "not saved");
  FERRY_EXPECT_ERROR(damaged([](auto& p) { p.items[2].span_offset = 1; }),
                     kInvalidArgument, "item 2 has a span");
  FERRY_EXPECT_ERROR(damaged([](auto& p) { p.recipes = {{{1}, {1}, 0}}; }),
                     kInvalidArgument, "recipe 0 makes");
  FERRY_EXPECT_ERROR(damaged([](auto& p) { p.rates.upload = 0; }),
                     kInvalidArgument, "impossible rate");
}

}  // namespace
}  // namespace ferry::testing
