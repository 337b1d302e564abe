#include "ferry/autograd_hooks/profiling/observer.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/codec/codec.h"

namespace ferry::internal {
namespace {

// Observations hold events and pinned memory, so both counts are bounded.
constexpr size_t kMaxSteps = 2;
constexpr size_t kMaxTimedCalls = 65536;

// A longer gap is a pause, such as a debugger's, and not compute.
constexpr int64_t kMaxGapNanos = 60'000'000'000;

constexpr size_t kWordsAtOnce = 512;

}  // namespace

void Observer::BeginStep(const KnownStep* expected) {
  if (steps_.size() < kMaxSteps) steps_.emplace_back();
  timing_ = observing() && (expected == nullptr || expected->WantsTiming());
  // A kernel's first launches say nothing about its speed.
  times_codec_ = timing_ && expected != nullptr;
}

void Observer::EndStep(const std::shared_ptr<KnownStep>& kind) {
  timing_ = false;
  if (!observing()) return;
  Step& step = steps_.back();
  step.ended = true;
  step.kind = kind;
  if (step.last_fences.empty()) steps_.pop_back();
}

void Observer::AddCall(Interval call) {
  if (!timing()) return;
  Step& step = steps_.back();
  // Calls on several threads may finish out of order.
  if (!step.calls.empty()) {
    const Interval& last = step.calls.back();
    if (last.index + (last.is_aside ? 0 : 1) > call.index) return;
  }
  step.last_fences.Add(call.end);
  step.calls.push_back(std::move(call));
  timing_ = step.calls.size() < kMaxTimedCalls;
}

void Observer::AddRecipeRun(Interval run) {
  if (!timing()) return;
  steps_.back().last_fences.Add(run.end);
  steps_.back().recipe_runs.push_back(std::move(run));
}

void Observer::AddCoding(Coding coding) {
  if (!observing()) return;
  steps_.back().last_fences.Add(coding.done);
  steps_.back().codings.push_back(std::move(coding));
}

absl::StatusOr<Tensor> Observer::NextSizeWord(const Storage& spill,
                                              FenceSet& after) {
  if (observing() && steps_.back().words_left == 0) {
    FERRY_RETURN_IF_ERROR(TakeWords(steps_.back()));
  }
  if (!observing() || steps_.back().words_left == 0) {
    return Tensor::View(spill, DType::kUInt64, {});
  }
  Step& step = steps_.back();
  after.Merge(step.words.after);
  return Tensor::View(step.words.pieces.front(), DType::kUInt64, {},
                      --step.words_left * sizeof(uint64_t));
}

absl::Status Observer::TakeWords(Step& step) {
  constexpr size_t kSize = kWordsAtOnce * sizeof(uint64_t);
  const PinnedPool::Stats stats = pool_.stats();
  if (stats.limit_bytes - stats.live_bytes < 256 * kSize) {
    return absl::OkStatus();
  }
  absl::StatusOr<PinnedPool::Scattered> words =
      pool_.TryAllocateForStreams(kSize);
  if (absl::IsResourceExhausted(words.status())) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(step.words, std::move(words));
  step.words_left = kWordsAtOnce;
  return absl::OkStatus();
}

absl::Status Observer::Collect() {
  while (!steps_.empty()) {
    Step& step = steps_.front();
    FERRY_RETURN_IF_ERROR(ReadCodings(step));
    if (!step.ended) break;
    FERRY_ASSIGN_OR_RETURN(const bool done, step.last_fences.DropDone());
    if (!done) break;
    FERRY_RETURN_IF_ERROR(ReadCodings(step));
    FERRY_RETURN_IF_ERROR(ReadTimes(step));
    if (const auto kind = step.kind.lock()) kind->Learn(step.measurements);
    steps_.pop_front();
  }
  return absl::OkStatus();
}

FenceSet Observer::Outstanding() const {
  FenceSet fences;
  for (const Step& step : steps_) {
    if (step.ended) fences.Merge(step.last_fences);
  }
  return fences;
}

absl::Status Observer::ReadCodings(Step& step) {
  for (; !step.codings.empty(); step.codings.pop_front()) {
    const Coding& coding = step.codings.front();
    FERRY_ASSIGN_OR_RETURN(const bool done, coding.done.IsDone());
    if (!done) break;
    FERRY_ASSIGN_OR_RETURN(const size_t coded,
                           Codec::ReadCodedSize(coding.coded_size));
    spilled_bytes_ += coded - std::min(coded, coding.capacity);
    const double fraction =
        static_cast<double>(coded) / static_cast<double>(coding.size);
    step.measurements.coded_fractions.emplace_back(coding.item, fraction);
    double& recent = recent_fractions_[static_cast<size_t>(coding.dtype)];
    recent = recent == 0 ? fraction : 0.9 * recent + 0.1 * fraction;
  }
  return absl::OkStatus();
}

absl::Status Observer::ReadTimes(Step& step) {
  Measurements& out = step.measurements;
  out.call_nanos.clear();
  out.recipe_nanos.clear();
  const auto sane = [](int64_t nanos) {
    return std::clamp<int64_t>(nanos, 0, kMaxGapNanos);
  };
  int64_t nanos = 0;
  for (size_t i = 0; i < step.calls.size(); ++i) {
    const Interval& call = step.calls[i];
    if (i > 0) {
      FERRY_ASSIGN_OR_RETURN(const int64_t gap,
                             call.begin.NanosSince(step.calls[i - 1].end));
      nanos += sane(gap);
    }
    if (call.is_aside) continue;
    out.call_nanos.emplace_back(call.index, sane(std::exchange(nanos, 0)));
  }
  for (const Interval& run : step.recipe_runs) {
    FERRY_ASSIGN_OR_RETURN(nanos, run.end.NanosSince(run.begin));
    out.recipe_nanos.emplace_back(run.index, sane(nanos));
  }
  return absl::OkStatus();
}

}  // namespace ferry::internal
