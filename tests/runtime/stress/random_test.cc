// Random programs over the whole runtime. FERRY_SEEDS=N runs one seed, and
// FERRY_SEEDS=A-B a range of them.

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "ferry/tests/runtime/stress/program.h"
#include "ferry/tests/runtime/stress/reference.h"
#include "ferry/tests/support/device_test.h"

namespace ferry::testing {
namespace {

// Names the seed under way if the program crashes, or is stopped for hanging.
class SeedReporter {
 public:
  explicit SeedReporter(uint64_t seed)
      : message_(absl::StrCat("\nto repeat: FERRY_SEEDS=", seed, "\n")),
        trace_(__FILE__, __LINE__, message_) {
    current_ = &message_;
    for (const int signal : kSignals) (void)std::signal(signal, &Report);
  }
  ~SeedReporter() {
    for (const int signal : kSignals) (void)std::signal(signal, SIG_DFL);
  }

 private:
  static constexpr auto kSignals = {SIGABRT, SIGSEGV, SIGTERM};

  static void Report(int signal) {
    if (write(STDERR_FILENO, current_->data(), current_->size()) < 0) _exit(1);
    (void)std::signal(signal, SIG_DFL);
    (void)std::raise(signal);
  }

  static inline const std::string* current_ = nullptr;
  std::string message_;
  ::testing::ScopedTrace trace_;
};

class RandomPrograms : public DeviceTest {};

// How often the programs took each path that is hard to reach.
using Coverage = std::map<std::string, uint64_t>;

void RunAndVerify(Reference& reference, uint64_t seed, Coverage& coverage) {
  {
    Program program(reference, {.seed = seed});
    FERRY_ASSERT_OK(program.Start());
    FERRY_ASSERT_OK(program.Run());
    // Half of the programs end with work outstanding.
    if (seed / 4 % 2 == 0) {
      FERRY_ASSERT_OK(program.Finish());
    }
    const Runtime& runtime = program.runtime();
    const SavedTensors::Stats saved = runtime.saved_tensors().stats();
    coverage["offloads"] += saved.cpu_copies;
    coverage["prefetches"] += saved.prefetches;
    coverage["demand fetches"] += saved.demand_fetches;
    coverage["planned steps"] += saved.planned_steps;
    coverage["coded bytes"] += saved.codec_input_bytes;
    coverage["spilled bytes"] += saved.spilled_bytes;
    coverage["recomputed bytes"] += saved.recomputed_bytes;
  }
  FERRY_ASSERT_OK_AND_ASSIGN(const size_t compared, reference.Verify());
  coverage["tensors compared"] += compared;
  EXPECT_EQ(reference.device().stats().allocated_bytes, 0);
}

TEST_P(RandomPrograms, MatchTheReference) {
  uint64_t first = 0;
  uint64_t last = GetParam() == "host" ? 9 : 99;
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (const char* seeds = std::getenv("FERRY_SEEDS")) {
    const std::pair<std::string, std::string> ends =
        absl::StrSplit(seeds, absl::MaxSplits('-', 1));
    ASSERT_TRUE(
        absl::SimpleAtoi(ends.first, &first) &&
        absl::SimpleAtoi(ends.second.empty() ? ends.first : ends.second, &last))
        << "FERRY_SEEDS is a number, or a range such as 0-9999";
    ASSERT_LE(first, last) << "FERRY_SEEDS names no seed";
  }
  Reference shared(shared_device());
  Coverage coverage;
  for (uint64_t seed = first; seed <= last && !HasFailure(); ++seed) {
    const SeedReporter reporter(seed);
    if (sim() == nullptr) {
      RunAndVerify(shared, seed, coverage);
      continue;
    }
    std::weak_ptr<Device> device;
    {
      // The seed also picks the order in which `sim` runs the work.
      const DeviceFixture fresh(SimDevice::Create({.seed = seed}));
      device = fresh.shared_device();
      Reference reference(fresh.shared_device());
      RunAndVerify(reference, seed, coverage);
    }
    EXPECT_TRUE(device.expired()) << "something keeps the device alive";
  }
  for (const auto& [path, count] : coverage) {
    std::puts(absl::StrCat(count, " ", path).c_str());
    EXPECT_TRUE(count > 0 || last - first < 99) << "no " << path;
  }
}

TEST_P(RandomPrograms, RunInTwoThreadsOnOneDeviceOrTwo) {
  for (const bool share : {false, true}) {
    const auto second = ValueOrDie(OpenBackend(GetParam(), {}));
    Reference mine(shared_device());
    Reference theirs(second);
    std::thread thread([&] {
      for (const uint64_t seed : {1, 2}) {
        FERRY_EXPECT_OK(
            RunProgram(share ? mine : theirs, {.seed = seed}, true));
      }
    });
    for (const uint64_t seed : {3, 4}) {
      FERRY_EXPECT_OK(RunProgram(mine, {.seed = seed}, true));
    }
    thread.join();
    FERRY_EXPECT_OK(mine.Verify());
    FERRY_EXPECT_OK(theirs.Verify());
  }
}

TEST_P(RandomPrograms, AForkedChildMayDestroyEverything) {
  Reference reference(shared_device());
  for (uint64_t seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    std::optional<Program> program;
    program.emplace(reference, ProgramOptions{.seed = seed, .steps = 80});
    FERRY_ASSERT_OK(program->Start());
    FERRY_ASSERT_OK(program->Run());
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);
      program.reset();
      _exit(0);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_EQ(status, 0);
    FERRY_EXPECT_OK(program->Run());
    FERRY_EXPECT_OK(program->Finish());
  }
  FERRY_EXPECT_OK(reference.Verify());
}

FERRY_INSTANTIATE_DEVICE_TESTS(RandomPrograms);

// One program is destroyed by exit(), after CUDA has been unloaded; the other
// never is, and its loader's thread is still running.
[[noreturn]] void ExitInTheMiddle() {
  static std::optional<Reference> reference;
  static std::optional<Program> destroyed;
  static std::optional<Program>& left = *new std::optional<Program>();
  alarm(60);
  reference.emplace(ValueOrDie(OpenBackend(BackendNames().back(), {})));
  destroyed.emplace(*reference, ProgramOptions{.seed = 5});
  left.emplace(*reference, ProgramOptions{.seed = 6});
  const bool ran = destroyed->Start().ok() && left->Start().ok() &&
                   destroyed->Run().ok() && left->Run().ok();
  std::exit(ran ? 0 : 1);  // NOLINT(concurrency-mt-unsafe)
}

TEST(ProgramDeathTest, TheProcessMayExitWithWorkInFlight) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(ExitInTheMiddle(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace ferry::testing
