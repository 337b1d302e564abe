// Files that a release wrote must open, with the same meaning, in every later
// one. Never change the files in stored/; add a folder for a new version.

#include <fstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/runtime/config.h"
#include "ferry/runtime/cursor.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/profile.h"
#include "ferry/runtime/proto/config.pb.h"
#include "ferry/tests/runtime/scratch.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

std::string Stored(absl::string_view name) {
  return absl::StrCat("tests/runtime/stored/1/", name);
}

std::string InEffect(const RuntimeOptions& options) {
  return internal::MessageToText(ConfigFromOptions(options));
}

LoaderCursor SampleCursor() {
  return {.position = {1000, 2, 3, 5'000'000'000},
          .batch_size = {49152, 2048, 128},
          .plan = {.rule = BatchRule::kDocumentAligned,
                   .bos_token = 50256,
                   .merge_excess_documents = true,
                   .world_size = 8,
                   .shuffle_seed = 42,
                   .shuffle_block = 7},
          .data_name = "train_*.bin",
          .data_shards = 9,
          .data_tokens = 90'000'000'000,
          .data_fingerprint = 0xfedcba9876543210};
}

internal::Recording SampleRecording() {
  using enum StepProfile::EventKind;
  internal::Recording recording = {.device = "sim"};
  recording.options.saved_tensors.device_budget = 3 * kMiB;
  recording.step = {.items = {{4 * kMiB, 256, kMiB, 700'000, DType::kBFloat16,
                               Placement::kOffload, true},
                              {2 * kMiB, 0, 2 * kMiB, 0, DType::kFloat32}},
                    .recipes = {{.inputs = {0}, .outputs = {1}, .nanos = 9000}},
                    .events = {{kDeclare, 0, 0},
                               {kSave, 1, 100},
                               {kForget, 0, 200},
                               {kUse, 1, 300},
                               {kRelease, 1, 400}},
                    .rates = {51e9, 52e9, 1.5e12, 1.6e12}};
  return recording;
}

TEST(StoredFormatsTest, AConfigMeansWhatItDidInEachForm) {
  const RuntimeOptions options = ValueOrDie(LoadConfig(Stored("config.txtpb")));
  EXPECT_EQ(options.engine.pinned_pool.limit, 2 * kGiB);
  EXPECT_EQ(options.staging.slots, 5);
  EXPECT_EQ(options.token_loader.prefetch, 3);
  EXPECT_EQ(options.readback.lag, 4);
  EXPECT_EQ(options.saved_tensors.device_budget, 8 * kGiB);
  EXPECT_EQ(options.residency.device_budget, 3 * kGiB);
  EXPECT_EQ(options.trace.buffer_size, kMiB);
  // The text names its fields and the binary form numbers them.
  for (const char* name : {"config.json", "config.binpb"}) {
    EXPECT_EQ(InEffect(ValueOrDie(LoadConfig(Stored(name)))), InEffect(options))
        << name;
  }
}

TEST(StoredFormatsTest, ACursorNamesTheSamePlace) {
  EXPECT_EQ(ValueOrDie(ParseCursor(Contents(Stored("cursor.binpb")))),
            SampleCursor());
}

TEST(StoredFormatsTest, AProfileHoldsTheSameStep) {
  const internal::Recording stored = ValueOrDie(
      internal::ParseProfile(Contents(Stored("profile.binpb")), "profile"));
  EXPECT_EQ(stored.step.events.size(), 5);
  EXPECT_EQ(internal::SerializeProfile(stored),
            internal::SerializeProfile(SampleRecording()));
}

// Writes a new version's samples to the working directory; run it from the
// root of the checkout with --gtest_also_run_disabled_tests.
TEST(StoredFormatsTest, DISABLED_WriteSamples) {
  const auto write = [](const char* name, const std::string& bytes) {
    EXPECT_TRUE((std::ofstream(name, std::ios::binary) << bytes).flush());
  };
  const RuntimeConfig config =
      ConfigFromOptions(ValueOrDie(LoadConfig(Stored("config.txtpb"))));
  write("config.json", internal::MessageToJson(config));
  write("config.binpb", config.SerializeAsString());
  write("cursor.binpb", SerializeCursor(SampleCursor()));
  write("profile.binpb", internal::SerializeProfile(SampleRecording()));
}

}  // namespace
}  // namespace ferry::testing
