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
#include "ferry/memory/device/device.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/pinned_pool.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"

namespace ferry::internal {

// Gathers what only the device knows about a step, its times and coded sizes,
// and hands it to the step's kind once the device has got that far. It never
// waits. Thread-compatible.
class Observer {
 public:
  struct Interval {
    uint32_t index = 0;  // Of a call, or of a recipe.
    Fence begin;
    Fence end;
  };

  struct Coding {
    uint32_t item = 0;
    DType dtype = DType::kBytes;
    size_t size = 0;
    size_t capacity = 0;
    Tensor coded_size;
    Fence done;
  };

  explicit Observer(PinnedPool& pool) : pool_(pool) {}

  // A host that is far ahead of the device skips observing some steps.
  void BeginStep(bool timed);

  // `kind` is null for a step that nothing is to be learned from.
  void EndStep(const std::shared_ptr<KnownStep>& kind);

  // Whether calls of the step in progress are to be timed.
  bool timing() const;

  // The time between two calls' intervals is the trainer's own.
  void AddCall(Interval call);
  void AddRecipeRun(Interval run);
  void AddCoding(Coding coding);

  // Where the next coding should leave its size, after the fences that this
  // adds to `after`. That is a word of the observer's own if the pool can spare
  // them, so that a host that runs ahead does not keep the spills of earlier
  // steps pinned; otherwise the head of `spill`.
  absl::StatusOr<Tensor> NextSizeWord(const Storage& spill, FenceSet& after);

  // Reads whatever has finished.
  absl::Status Collect();

  // What Collect still waits for, of steps that have ended.
  FenceSet Outstanding() const;

  // The coded size over the plain size of a dtype's recent codings, or 0.
  double RecentFraction(DType dtype) const {
    return recent_fractions_[static_cast<size_t>(dtype)];
  }

  uint64_t spilled_bytes() const { return spilled_bytes_; }

 private:
  struct Step {
    bool timed = false;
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
  std::array<double, kDTypeCount> recent_fractions_ = {};
  uint64_t spilled_bytes_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_OBSERVER_H_
