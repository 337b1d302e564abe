// No config field is accepted and ignored: each has a case here, in which
// changing it alone changes what a runtime does.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "ferry/memory/device/sim/sim_device.h"
#include "ferry/runtime/proto/config.pb.h"
#include "ferry/runtime/proto/stats.pb.h"
#include "ferry/runtime/runtime.h"
#include "ferry/tests/runtime/nvtx_spy.h"
#include "ferry/tests/runtime/schema_paths.h"
#include "ferry/tests/runtime/scratch.h"
#include "ferry/tests/runtime/training_step.h"
#include "ferry/tests/support/status_matchers.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry {
namespace {

using testing::ValueOrDie;

struct Run {
  Tensor Bytes(size_t size, uint8_t fill = 0) const {
    return testing::Upload(runtime.engine(), stream,
                           std::vector<uint8_t>(size, fill));
  }
  void Step() const {
    testing::RunStep(runtime.engine(), runtime.saved_tensors(), stream,
                     {.layer_bytes = 64 * kKiB});
  }

  Runtime& runtime;
  SimDevice& sim;
  Stream& stream;
};

using Probe = int64_t (*)(const Run& run);

struct Effect {
  std::string field;
  std::string config;  // With $ for the value, and @ for a scratch folder.
  Probe probe;
  // Two values of the field, each with what the probe then gives.
  std::string first;
  int64_t first_gives;
  std::string second;
  int64_t second_gives;
};

int64_t CanPinTwoMiB(const Run& run) {
  return run.runtime.engine().pinned_pool().Allocate(2 * kMiB).ok();
}

int64_t PinnedKiB(const Run& run) {
  return run.runtime.stats().pinned_pool().reserved_bytes() / kKiB;
}

int64_t SlotsOnLoan(const Run& run) {
  const auto staging =
      ValueOrDie(run.runtime.NewStagingFor({{"x", DType::kInt32, 1}}));
  std::vector<PinnedStaging::Slot> slots;
  for (auto slot = staging->Acquire(); slot.ok(); slot = staging->Acquire()) {
    slots.push_back(*std::move(slot));
  }
  return slots.size();
}

int64_t TakesEightInt32AsX(const Run& run) {
  const std::vector<int32_t> values(8);
  return ValueOrDie(run.runtime.staging())
      ->Upload({HostField::Of("x", values)}, run.stream)
      .ok();
}

int64_t ReadsAhead(const Run& run) {
  const auto staging = ValueOrDie(run.runtime.NewStagingFor(TokenFields(8)));
  TokenLoader::Options options = run.runtime.options().token_loader;
  options.batch_size.tokens = 8;
  const auto loader = ValueOrDie(TokenLoader::Create(
      *staging,
      ValueOrDie(TokenSource::Open(
          testing::WriteScratch("tokens.txt", std::string(99, 'a')),
          {.format = TokenFormat::kText})),
      options));
  loader->WaitReady(std::chrono::seconds(30));
  return staging->stats().batches > 0;
}

int64_t PendingAfterSixSteps(const Run& run) {
  for (int step = 0; step < 6; ++step) {
    FERRY_EXPECT_OK(run.runtime.readback().Step(
        run.stream, run.Bytes(4),
        [](StepResult&) { return absl::OkStatus(); }));
  }
  return run.runtime.stats().readback().pending();
}

int64_t GivesUpOnAStalledStream(const Run& run) {
  const Tensor tensor = run.Bytes(4);
  run.sim.Stall(run.stream);
  FERRY_EXPECT_OK(run.runtime.readback().Stage(run.stream, tensor));
  const absl::Status status = run.runtime.readback().Wait().status();
  run.sim.ResumeAll();
  return absl::IsDeadlineExceeded(status);
}

int64_t Offloads(const Run& run) {
  run.Step();
  return run.runtime.stats().saved_tensors().offloaded_bytes() > 0;
}

int64_t Codes(const Run& run) {
  for (int step = 0; step < 3; ++step) {
    testing::RunStep(run.runtime.engine(), run.runtime.saved_tensors(),
                     run.stream, {.layers = 2});
  }
  return run.runtime.stats().saved_tensors().codec_input_bytes() > 0;
}

int64_t RunsOfALongChain(const Run& run) {
  SavedTensors& policy = run.runtime.saved_tensors();
  int64_t runs = 0;
  const auto again = [&](absl::Span<const Tensor>, Stream&) {
    ++runs;
    return std::vector{run.Bytes(4 * kKiB)};
  };
  Tensor value = run.Bytes(4 * kKiB);
  std::vector<Recipe> chain;
  for (int i = 0; i < 12; ++i) {
    chain.push_back(ValueOrDie(policy.Declare({value}, again, run.stream)));
    value = run.Bytes(4 * kKiB);
    FERRY_EXPECT_OK(chain.back().Produces(0, value));
  }
  FERRY_EXPECT_OK(SavedTensors::Unpack(
                      ValueOrDie(policy.Pack(value, run.stream)), run.stream)
                      .status());
  return runs;
}

int64_t CatchesAWrongRecipe(const Run& run) {
  SavedTensors& policy = run.runtime.saved_tensors();
  const Tensor input = run.Bytes(4 * kKiB);
  const Recipe recipe = ValueOrDie(policy.Declare(
      {Savable(input)},
      [&](absl::Span<const Tensor>, Stream&) {
        return std::vector<Tensor>{run.Bytes(64 * kKiB, 2)};
      },
      run.stream));
  SavedTensor saved;
  {
    const Tensor output = run.Bytes(64 * kKiB, 1);
    FERRY_EXPECT_OK(recipe.Produces(0, output));
    saved = ValueOrDie(policy.Pack(output, run.stream));
  }
  return !SavedTensors::Unpack(saved, run.stream).ok();
}

int64_t BytesOfBufferB(const Run& run) {
  const auto buffer = run.runtime.buffers().Get("b");
  return buffer.ok() ? (*buffer)->data().nbytes() : 0;
}

int64_t PinnedBufferBytes(const Run& run) {
  return run.runtime.stats().buffers().pinned_bytes();
}

int64_t GapBetweenViews(const Run& run) {
  const auto buffer = ValueOrDie(run.runtime.buffers().Get("b"));
  const auto next = [&] {
    return ValueOrDie(ValueOrDie(buffer->Allocate({1}, run.stream)).tensor())
        .data();
  };
  const std::byte* first = next();
  return next() - first;
}

int64_t PercentInUse(const Run& run) {
  const auto buffer = ValueOrDie(run.runtime.buffers().Get("b"));
  FERRY_EXPECT_OK(buffer->Allocate({16}, run.stream));
  FERRY_EXPECT_OK(buffer->GetData());
  return 100 * run.runtime.stats().buffers().buffer(0).average_usage();
}

int64_t RingSize(const Run& run) {
  return ValueOrDie(run.runtime.buffers().GetRing("b"))->buffers().size();
}

int64_t WeightSlots(const Run& run) {
  const auto tree = run.runtime.residency().NewTree();
  std::vector<WeightGroup> groups;
  for (const char* name : {"a", "b", "c", "d"}) {
    FERRY_EXPECT_OK(tree->Add(name, run.Bytes(4 * kKiB)));
    groups.push_back({{name}});
  }
  return ValueOrDie(
             run.runtime.residency().NewStreamer(*tree, groups, run.stream))
      ->num_slots();
}

int64_t WritesTraceA(const Run& run) {
  FERRY_EXPECT_OK(run.runtime.WriteTrace());
  return std::remove(testing::ScratchPath("a").c_str()) == 0;
}

int64_t WritesProfileA(const Run& run) {
  run.Step();
  FERRY_EXPECT_OK(run.runtime.WriteProfile());
  return std::remove(testing::ScratchPath("a").c_str()) == 0;
}

int64_t DropsEvents(const Run& run) {
  for (int i = 0; i < 1000; ++i) run.runtime.engine().trace()->SetLevel("x", i);
  return run.runtime.stats().trace().dropped_events() > 0;
}

int64_t ProfilerSeesRanges(const Run& run) {
  testing::TakeNvtxRanges();
  PendingAfterSixSteps(run);
  return absl::StrContains(*testing::TakeNvtxRanges(),
                           "Ferry/stage a readback()");
}

int64_t EngineCopiesFor64KiB(const Run& run) {
  TransferEngine& engine = run.runtime.engine();
  const Tensor device = run.Bytes(64 * kKiB);
  const uint64_t before = run.sim.counters().engine_copies;
  FERRY_EXPECT_OK(engine.Copy(
      Tensor::Bytes(ValueOrDie(engine.pinned_pool().Allocate(64 * kKiB))),
      device, run.stream));
  return run.sim.counters().engine_copies - before;
}

std::vector<Effect> Effects() {
  const auto field = [](const std::string& text) {
    return "loader { fields { " + text + " } }";
  };
  const auto buffer = [](const std::string& text) {
    return "buffers { buffer { " + text + " } }";
  };
  return {
      {"pinned_pool.limit", "pinned_pool { limit: $ }", CanPinTwoMiB, "'1m'", 0,
       "'2m'", 1},
      {"pinned_pool.reserve", "pinned_pool { reserve: $ }", PinnedKiB, "'0'", 0,
       "'4m'", 4096},
      {"loader.slots", "loader { slots: $ }", SlotsOnLoan, "1", 1, "5", 5},
      {"loader.prefetch", "loader { prefetch: $ }", ReadsAhead, "0", 0, "1", 1},
      {"loader.fields.name", field("name: $ max_elements: 8"),
       TakesEightInt32AsX, "'x'", 1, "'y'", 0},
      {"loader.fields.dtype", field("name: 'x' max_elements: 8 dtype: $"),
       TakesEightInt32AsX, "'int32'", 1, "'fp32'", 0},
      {"loader.fields.max_elements", field("name: 'x' max_elements: $"),
       TakesEightInt32AsX, "8", 1, "7", 0},
      {"readback.lag", "readback { lag: $ }", PendingAfterSixSteps, "0", 0, "3",
       3},
      {"readback.timeout", "readback { timeout: $ }", GivesUpOnAStalledStream,
       "'unlimited'", 0, "'1ms'", 1},
      {"saved_tensors.device_budget", "saved_tensors { device_budget: $ }",
       Offloads, "'256k'", 0, "'128k'", 1},
      {"saved_tensors.min_size",
       "saved_tensors { device_budget: '0' min_size: $ }", Offloads, "'64k'", 1,
       "'65k'", 0},
      {"saved_tensors.recompute", "saved_tensors { recompute: $ }",
       RunsOfALongChain, "DECLARED", 3, "AUTO", 12},
      {"device.memory_limit", "device { memory_limit: '$' }", Offloads,
       "512KiB", 1, "auto", 0},
      {"saved_tensors.compression",
       "saved_tensors { device_budget: '0' compression: $ }", Codes, "OFF", 0,
       "LOSSLESS", 1},
      {"saved_tensors.rules.tag",
       "saved_tensors { rules { tag: $ placement: OFFLOAD } }", Offloads,
       "'lay*'", 1, "'head'", 0},
      {"saved_tensors.rules.placement",
       "saved_tensors { rules { tag: 'layer' placement: $ } }", Offloads,
       "OFFLOAD", 1, "KEEP", 0},
      {"saved_tensors.verify_recompute",
       "saved_tensors { verify_recompute: $ }", CatchesAWrongRecipe, "false", 0,
       "true", 1},
      {"buffers.buffer.name", buffer("numel: 8 name: $"), BytesOfBufferB, "'b'",
       32, "'c'", 0},
      {"buffers.buffer.numel", buffer("name: 'b' numel: $"), BytesOfBufferB,
       "8", 32, "16", 64},
      {"buffers.buffer.dtype", buffer("name: 'b' numel: 8 dtype: $"),
       BytesOfBufferB, "'bf16'", 16, "'int64'", 64},
      {"buffers.buffer.space", buffer("name: 'b' numel: 64 space: $"),
       PinnedBufferBytes, "DEVICE", 0, "PINNED", 256},
      {"buffers.buffer.alignment", buffer("name: 'b' numel: 64 alignment: $"),
       GapBetweenViews, "0", 4, "64", 64},
      {"buffers.buffer.track_usage",
       buffer("name: 'b' numel: 64 track_usage: $"), PercentInUse, "false", 0,
       "true", 25},
      {"buffers.buffer.ring_size", buffer("name: 'b' numel: 8 ring_size: $"),
       RingSize, "1", 1, "3", 3},
      {"residency.device_budget", "residency { device_budget: $ }", WeightSlots,
       "'4k'", 1, "'12k'", 3},
      {"trace.path", "trace { path: $ }", WritesTraceA, "'@b'", 0, "'@a'", 1},
      {"trace.profile_path", "trace { profile_path: $ }", WritesProfileA,
       "'@b'", 0, "'@a'", 1},
      {"trace.buffer_size", "trace { path: '@t' buffer_size: $ }", DropsEvents,
       "'16k'", 1, "'1m'", 0},
      {"trace.nvtx", "trace { nvtx: $ }", ProfilerSeesRanges, "false", 0,
       "true", 1},
      {"transfer.piece_size", "transfer { express_limit: '0' piece_size: $ }",
       EngineCopiesFor64KiB, "'16k'", 4, "'8k'", 8},
      {"transfer.express_limit", "transfer { express_limit: $ }",
       EngineCopiesFor64KiB, "'64k'", 0, "'63k'", 1},
  };
}

int64_t Measure(const Effect& effect, const std::string& value) {
  const std::shared_ptr<SimDevice> sim = SimDevice::Create();
  const std::shared_ptr<Stream> stream = ValueOrDie(sim->CreateStream());
  const std::string config =
      absl::StrReplaceAll(absl::StrReplaceAll(effect.config, {{"$", value}}),
                          {{"@", testing::ScratchPath("")}});
  const auto runtime = ValueOrDie(Runtime::Create(config, {.device = sim}));
  const int64_t result = effect.probe({*runtime, *sim, *stream});
  EXPECT_TRUE(sim->races().empty());
  return result;
}

class ConfigEffectsTest : public ::testing::TestWithParam<size_t> {};

TEST_P(ConfigEffectsTest, ChangesWhatTheRuntimeDoes) {
  const Effect effect = Effects()[GetParam()];
  if (effect.field == "trace.nvtx" && !testing::TakeNvtxRanges().has_value()) {
    FERRY_EXPECT_ERROR(Runtime::Create("trace { nvtx: true }",
                                       {.device = SimDevice::Create()}),
                       kUnimplemented, "trace.nvtx");
    return;
  }
  EXPECT_NE(effect.first_gives, effect.second_gives);
  EXPECT_EQ(Measure(effect, effect.first), effect.first_gives);
  EXPECT_EQ(Measure(effect, effect.second), effect.second_gives);
}

INSTANTIATE_TEST_SUITE_P(, ConfigEffectsTest,
                         ::testing::Range<size_t>(0, Effects().size()),
                         [](const auto& info) {
                           return absl::StrReplaceAll(
                               Effects()[info.param].field, {{".", "_"}});
                         });

TEST(ConfigFieldsTest, AllHaveAnEffectCase) {
  std::set<std::string> covered;
  for (const Effect& effect : Effects()) covered.insert(effect.field);
  for (const auto& [path, field] :
       testing::LeafFields(*RuntimeConfig::descriptor())) {
    EXPECT_TRUE(covered.contains(path)) << path;
  }
}

}  // namespace
}  // namespace ferry
