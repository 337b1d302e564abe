#include "ferry/tests/runtime/stress/program.h"

#include <unistd.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/tests/runtime/stress/actor.h"
#include "ferry/tests/support/backends.h"
#include "ferry/tests/support/capture.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

// In the order of Role.
constexpr std::array<std::unique_ptr<Actor> (*)(Stage&, uint64_t), kRoles>
    kMakers = {MakeStagingActor,  MakeLoaderActor,    MakeReadbackActor,
               MakeAutogradActor, MakeBufferActor,    MakeWeightActor,
               MakeTransferActor, MakeOptimizerActor, MakeCodedWeightActor};

constexpr int kDelayMicroseconds = 300;

}  // namespace

Program::Program(Reference& reference, const ProgramOptions& options)
    : options_(options), dice_(options.seed), stage_{.reference = reference} {}

Program::~Program() {
  Device& device = stage_.reference.device();
  std::shared_ptr<Stream> captured;
  if (dice_.OneIn(5) && !options_.only && !stage_.streams.empty() &&
      stage_.streams.back()->native_handle() != nullptr &&
      device.kind() != DeviceKind::kHost && device.health().ok()) {
    captured = stage_.streams.back();
  }
  Parts parts(stage_.streams.begin(), stage_.streams.end());
  stage_.streams.clear();
  parts.emplace_back(std::move(stage_.runtime));
  for (const std::unique_ptr<Actor>& actor : actors_) actor->Dismantle(parts);
  actors_.clear();
  const auto destroy = [&] {
    while (!parts.empty()) {
      std::swap(parts[dice_.Below(parts.size())], parts.back());
      parts.pop_back();
    }
  };
  if (captured != nullptr) {
    device.Fail(CaptureGraph(*captured, destroy).status());
    device.RunDeferred();
  }
  destroy();
  if (!trace_path_.empty()) unlink(trace_path_.c_str());
}

RuntimeOptions Program::DrawOptions() {
  stage_.large = dice_.OneIn(12);
  stage_.keeps = dice_.OneIn(3);
  tight_ = dice_.OneIn(5) && !options_.only;
  const size_t activation = stage_.large ? kMiB : 24 * kKiB;
  RuntimeOptions options;
  options.engine.pinned_pool.limit =
      tight_ ? (128 * kKiB) + dice_.Below(12 * activation) : 256 * kMiB;
  options.engine.piece_size = activation / 4 << dice_.Below(4);
  options.engine.express_limit = kKiB << dice_.Below(8);
  options.readback.lag = static_cast<int>(dice_.Below(4));
  options.saved_tensors.device_budget = dice_.OneIn(8) ? kUnlimited
                                        : dice_.OneIn(4)
                                            ? 0
                                            : dice_.Below(5 * activation);
  options.saved_tensors.min_size = stage_.keeps && dice_.OneIn(2) ? kKiB : 0;
  options.saved_tensors.compression =
      dice_.OneIn(2) ? Compression::kLossless : Compression::kOff;
  options.saved_tensors.verify_recompute = dice_.OneIn(10);
  if (dice_.OneIn(10) && !options_.only) {
    trace_path_ = absl::StrCat(::testing::TempDir(), "trace.", getpid(), ".",
                               options_.seed, ".json");
    options.trace = {.path = trace_path_, .buffer_size = 64 * kKiB};
  }
  return options;
}

absl::Status Program::Start() {
  Device& device = stage_.reference.device();
  const RuntimeOptions options = DrawOptions();
  const RuntimeEnvironment environment{
      .device = device.shared_from_this(),
      .allocator = device.kind() == DeviceKind::kSim
                       ? nullptr
                       : MakePoisoningAllocator()};
  FERRY_TRY_ASSIGN(stage_.runtime, Runtime::Create(options, environment));
  for (size_t i = 0, count = 1 + dice_.Below(3); i < count; ++i) {
    const bool legacy = i == 0 && dice_.OneIn(3);
    FERRY_TRY_ASSIGN(
        auto stream,
        legacy ? device.BorrowStream(nullptr)
               : device.CreateStream({.name = absl::StrCat("user ", i)}));
    stage_.streams.push_back(std::move(stream));
  }
  const auto add = [&](Role role) {
    actors_.push_back(kMakers[static_cast<size_t>(role)](stage_, dice_.Next()));
  };
  if (options_.only) {
    add(*options_.only);
    return absl::OkStatus();
  }
  for (int role = 0; role < kRoles; ++role) add(static_cast<Role>(role));
  // Two graphs in one policy.
  if (dice_.OneIn(4)) add(Role::kAutograd);
  return absl::OkStatus();
}

absl::Status Program::Excuse(const absl::Status& status) const {
  const bool refused = tight_ && absl::IsResourceExhausted(status) &&
                       absl::StrContains(status.message(), "pinned_pool.limit");
  return refused ? absl::OkStatus() : status;
}

absl::Status Program::RunActors(absl::Span<const std::unique_ptr<Actor>> actors,
                                size_t steps, Dice dice) {
  // Actors that seldom wait leave the host far ahead of the device.
  const Actor* autograd =
      options_.only ? nullptr
                    : actors_[static_cast<int>(Role::kAutograd)].get();
  std::vector<Actor*> urn;
  for (const std::unique_ptr<Actor>& actor : actors) {
    const bool busy = dice.OneIn(actor.get() == autograd ? 2 : 4);
    urn.insert(urn.end(), busy ? 16 : 1, actor.get());
  }
  for (size_t step = 0; step < steps; ++step) {
    if (dice.OneIn(5)) {
      FERRY_RETURN_IF_ERROR(
          DelayStream(*stage_.streams[dice.Below(stage_.streams.size())],
                      kDelayMicroseconds));
    }
    if (dice.OneIn(50)) (void)runtime().Summary();
    FERRY_RETURN_IF_ERROR(Excuse(urn[dice.Below(urn.size())]->Step()));
  }
  return absl::OkStatus();
}

absl::Status Program::Run() {
  if (!dice_.OneIn(4) || options_.only) {
    return RunActors(actors_, options_.steps, Dice(dice_.Next()));
  }
  constexpr size_t kThreads = 3;
  std::array<absl::Status, kThreads> results;
  {
    std::array<std::jthread, kThreads> threads;
    for (size_t t = 0; t < kThreads; ++t) {
      threads[t] = std::jthread([&, t, seed = dice_.Next()] {
        results[t] = RunActors(absl::MakeConstSpan(actors_).subspan(3 * t, 3),
                               options_.steps / kThreads, Dice(seed));
      });
    }
  }
  for (const absl::Status& result : results) FERRY_RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

absl::Status Program::Finish() {
  bool complete = true;
  for (const std::unique_ptr<Actor>& actor : actors_) {
    const absl::Status status = actor->Finish();
    FERRY_RETURN_IF_ERROR(Excuse(status));
    complete = complete && status.ok();
  }
  const PinnedPool::Stats pool = runtime().engine().pinned_pool().stats();
  if (pool.peak_reserved_bytes > pool.limit_bytes) {
    return absl::InternalError("the pinned pool went over its limit");
  }
  const SavedTensors::Stats saved = runtime().saved_tensors().stats();
  const size_t budget = runtime().options().saved_tensors.device_budget;
  if (!stage_.keeps && !tight_ && saved.peak_device_bytes > budget) {
    return absl::InternalError(
        absl::StrCat("the policy held ", saved.peak_device_bytes,
                     " bytes with a budget of ", budget));
  }
  if (complete && saved.live_bytes + saved.retained_bytes + saved.host_bytes +
                          saved.device_coded_bytes + saved.host_coded_bytes >
                      0) {
    return absl::InternalError("bytes are counted as saved with no save left");
  }
  return absl::OkStatus();
}

absl::Status RunProgram(Reference& reference, const ProgramOptions& options,
                        bool finish) {
  Program program(reference, options);
  FERRY_RETURN_IF_ERROR(program.Start());
  FERRY_RETURN_IF_ERROR(program.Run());
  return finish ? program.Finish() : absl::OkStatus();
}

}  // namespace ferry::testing
