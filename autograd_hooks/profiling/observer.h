#ifndef FERRY_AUTOGRAD_HOOKS_PROFILING_OBSERVER_H_
#define FERRY_AUTOGRAD_HOOKS_PROFILING_OBSERVER_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/profiling/known_step.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/pinned_pool.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"

namespace ferry::internal {

// Tracks of the engine's timeline.
inline constexpr const char* kEncodeTrack = "encode";
inline constexpr const char* kDecodeTrack = "decode";
inline constexpr const char* kRecomputeTrack = "recompute";
inline constexpr const char* kOffloadWaitTrack = "wait: offload";
inline constexpr const char* kRestoreWaitTrack = "wait: restore";

// Gathers what only the device knows about a step, its times and compressed
// sizes, and hands it to the step's kind once the device has got that far. It
// never waits. Thread-compatible.
class Observer {
 public:
  struct Interval {
    uint32_t index = 0;  // Of a call, or of a recompute function.
    Fence begin;
    Fence end;
    // Ferry's work for a recorded operation, some time before call `index`.
    bool is_aside = false;
  };

  // One run of the encoder.
  struct Coding {
    uint32_t item = 0;
    DType dtype = DType::kBytes;
    size_t size = 0;
    size_t capacity = 0;
    Tensor coded_size;
    Fence done;
  };

  explicit Observer(PinnedPool& pool) : pool_(pool) {}

  // `expected` is the step's likely kind, or null. A host that is far ahead of
  // the device skips observing some steps.
  void BeginStep(const KnownStep* expected);

  // `kind` is null for a step that nothing is to be learned from.
  void EndStep(const std::shared_ptr<KnownStep>& kind);

  // Whether calls of the step in progress are to be timed.
  bool timing() const { return timing_; }

  // The same for work on `size` bytes. Work on smaller storages is not timed:
  // there is much of it, and it decides little.
  bool ShouldTime(size_t size, const Stream& stream) const {
    return timing_ && size >= 64 * kKiB && !stream.IsCapturing().value_or(true);
  }

  bool times_codec() const { return times_codec_; }

  // The time between two calls' intervals is the trainer's own.
  void AddCall(Interval call);
  void AddRecipeRun(Interval run);
  void AddCoding(Coding coding);

  // Where the next compression should leave its size, after the fences that
  // this adds to `after`. That is a word of the observer's own if the pool can
  // spare them, so that a host that runs ahead does not keep the spills of
  // earlier steps pinned; otherwise the head of `spill`.
  absl::StatusOr<Tensor> NextSizeWord(const Storage& spill, FenceSet& after);

  // Reads whatever has finished.
  absl::Status Collect();

  // What Collect still waits for, of steps that have ended.
  FenceSet Outstanding() const;

  // The share of its size that a dtype has kept in recent compressions, or 0.
  double RecentFraction(DType dtype) const {
    return recent_fractions_[static_cast<size_t>(dtype)];
  }

  uint64_t spilled_bytes() const { return spilled_bytes_; }

 private:
  struct Step {
    bool ended = false;
    PinnedPool::Scattered words;
    size_t words_left = 0;
    std::weak_ptr<KnownStep> kind;
    std::vector<Interval> calls;
    std::vector<Interval> recipe_runs;
    std::deque<Coding> codings;
    FenceSet last_fences;
    Measurements measurements;
  };

  bool observing() const { return !steps_.empty() && !steps_.back().ended; }
  absl::Status TakeWords(Step& step);
  absl::Status ReadCodings(Step& step);
  static absl::Status ReadTimes(Step& step);

  PinnedPool& pool_;
  std::deque<Step> steps_;
  bool timing_ = false;
  bool times_codec_ = false;
  std::array<double, kDTypeCount> recent_fractions_ = {};
  uint64_t spilled_bytes_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_OBSERVER_H_
