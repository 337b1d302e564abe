// Fails every allocation and every device call of each component in turn.
// FERRY_FAULT_SEEDS=N does so for N programs of each.

#include <array>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/runtime/runtime.h"
#include "ferry/tests/runtime/stress/program.h"
#include "ferry/tests/runtime/stress/reference.h"
#include "ferry/tests/support/sim_test.h"
#include "ferry/tests/support/tensors.h"

namespace ferry::testing {
namespace {

enum class Fault : uint8_t { kOutOfMemory, kOnce, kSticky };

// Returns whether the program made an nth call.
bool RunWithFault(Role role, uint64_t seed, Fault fault, uint64_t n) {
  DeviceFixture fixture(SimDevice::Create({.seed = seed}));
  SimDevice& sim = *fixture.sim();
  Reference reference(fixture.shared_device());
  if (fault == Fault::kOutOfMemory) {
    sim.FailAllocation(n);
  } else {
    sim.FailCall(n, fault == Fault::kSticky);
  }
  const absl::Status status = RunProgram(
      reference, {.seed = seed, .steps = 20, .only = role}, seed % 2 == 0);
  sim.FailAllocation(0);
  sim.FailCall(0);
  const absl::Status verified = reference.Verify().status();
  if (sim.health().ok()) {
    FERRY_EXPECT_OK(status);
    FERRY_EXPECT_OK(verified);
  } else {
    // A fault in a destructor has nobody to go to, and so becomes sticky.
    fixture.AllowDeviceFailure();
    EXPECT_NE(fault, Fault::kOutOfMemory) << sim.health();
    EXPECT_TRUE(IsInjected(sim.health())) << sim.health();
    EXPECT_TRUE(status.ok() || IsInjected(status)) << status;
    EXPECT_TRUE(IsInjected(verified)) << verified;
  }
  return sim.counters().injected_faults > 0;
}

// A positive number from the environment; 1 if it is not set.
uint64_t Setting(const char* name) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  uint64_t value = 1;
  if (text != nullptr && (!absl::SimpleAtoi(text, &value) || value == 0)) {
    ADD_FAILURE() << name << " is not a positive number";
  }
  return value;
}

class Faults : public ::testing::TestWithParam<int> {
 protected:
  static void Sweep(Fault fault) {
    const uint64_t seeds = Setting("FERRY_FAULT_SEEDS");
    // Sanitizer builds are too slow to try every call.
    const uint64_t stride = Setting("FERRY_FAULT_STRIDE");
    uint64_t faults = 0;
    for (uint64_t seed = 0; seed < seeds; ++seed) {
      for (uint64_t n = 1; !HasFailure(); n += stride, ++faults) {
        SCOPED_TRACE(absl::StrCat("seed ", seed, ", fault at call ", n));
        if (!RunWithFault(static_cast<Role>(GetParam()), seed, fault, n)) break;
      }
    }
    EXPECT_GT(faults, 0);
    std::puts(absl::StrCat(faults, " faults injected").c_str());
  }
};

TEST_P(Faults, OutOfMemoryLeavesTheRuntimeWorking) {
  Sweep(Fault::kOutOfMemory);
}
TEST_P(Faults, AFailedCallCanBeMadeAgain) { Sweep(Fault::kOnce); }
TEST_P(Faults, AStickyErrorIsReportedAndLeaksNothing) { Sweep(Fault::kSticky); }

std::string RoleName(const ::testing::TestParamInfo<int>& info) {
  constexpr std::array<const char*, kRoles> kNames = {
      "staging", "loader",    "readback",  "autograd",     "buffers",
      "weights", "transfers", "optimizer", "coded_weights"};
  return kNames[info.param];
}

INSTANTIATE_TEST_SUITE_P(, Faults, ::testing::Range(0, kRoles), RoleName);

class StuckDevice : public SimTest {
 protected:
  StuckDevice() : SimTest({.stalls_block_host = true}) {}
};

TEST_F(StuckDevice, AStickyErrorWakesEveryWaiter) {
  AllowDeviceFailure();
  const auto runtime = ValueOrDie(
      Runtime::Create("pinned_pool { limit: \"1MiB\" }",
                      RuntimeEnvironment{.device = shared_device()}));
  TransferEngine& engine = runtime->engine();
  const std::vector<uint8_t> bytes = SeededBytes(64, 0);
  const Tensor tensor = Upload(engine, stream(), bytes);
  const auto staging = ValueOrDie(runtime->NewStaging(
      {.slots = 1, .fields = {{"x", DType::kUInt8, bytes.size()}}}));
  const auto lent = ValueOrDie(runtime->NewStaging(
      {.slots = 1, .fields = {{"x", DType::kUInt8, bytes.size()}}}));
  const auto buffer = ValueOrDie(runtime->buffers().Allocate(
      {.name = "b", .numel = 8, .space = MemorySpace::kPinned}, stream()));
  const auto tree = runtime->residency().NewTree();
  FERRY_ASSERT_OK(tree->Add("w", Upload(engine, stream(), bytes)));

  sim()->Stall(stream());
  FERRY_ASSERT_OK(staging->Upload({HostField::Of("x", bytes)}, stream()));
  FERRY_ASSERT_OK(runtime->readback().Stage(stream(), tensor));
  FERRY_ASSERT_OK(buffer->Allocate({8}, stream()));
  FERRY_ASSERT_OK(buffer->Reset());
  FERRY_ASSERT_OK(
      tree->Move("w", MemorySpace::kPinned, stream(), {.blocking = false}));
  ValueOrDie(engine.pinned_pool().Allocate(600 * kKiB)).RecordStream(stream());
  // Nobody gives this slot back.
  const PinnedStaging::Slot slot = ValueOrDie(lent->Acquire());

  std::vector<uint8_t> copy(bytes.size());
  const std::vector<std::function<absl::Status()>> waits = {
      [&] { return lent->Acquire().status(); },
      [&] { return staging->Acquire().status(); },
      [&] { return runtime->readback().Wait().status(); },
      [&] { return buffer->Allocate({8}, stream()).status(); },
      [&] { return tree->Synchronize(); },
      [&] { return engine.pinned_pool().Allocate(600 * kKiB).status(); },
      [&] { return engine.CopyToHost(copy.data(), 64, tensor, stream()); },
      [&] { return device().SynchronizeAll(); }};
  std::vector<std::jthread> threads;
  threads.reserve(waits.size());
  for (const auto& wait : waits) {
    threads.emplace_back(
        [&] { FERRY_EXPECT_ERROR(wait(), kDataLoss, "fell off the bus"); });
  }
  // All but the first wait for the device.
  for (int i = 0; i < 5000 && sim()->counters().forced_waits < waits.size() - 1;
       ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  EXPECT_EQ(sim()->counters().forced_waits, waits.size() - 1);
  device().Fail(absl::DataLossError("the GPU fell off the bus"));
}

}  // namespace
}  // namespace ferry::testing
