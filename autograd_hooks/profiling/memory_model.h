#ifndef FERRY_AUTOGRAD_HOOKS_PROFILING_MEMORY_MODEL_H_
#define FERRY_AUTOGRAD_HOOKS_PROFILING_MEMORY_MODEL_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::internal {

// The device memory that one step took besides its saved tensors.
struct MemoryTrace {
  struct Call {
    int64_t other = 0;  // See StepProfile::Memory.
    int64_t growth = 0;
    // The peak until the next call, had every saved tensor left that could.
    int64_t floor = 0;
    bool is_use = false;
  };

  // For each call, what backward had allocated for good by then: gradients.
  std::vector<int64_t> Lasting() const;

  int64_t base = 0;  // In use when the step began.
  size_t saved_bytes = 0;
  size_t largest = 0;  // Of its tensors.
  std::vector<Call> calls;
  // By item: the last call at which the trainer still held it.
  std::vector<uint32_t> last_held;
};

// Predicts that memory for one kind of step. It has three parts: what is in use
// at the start, gradients, which do not depend on the batch, and working
// tensors, which do. Thread-compatible.
//
// Note [Room on a full card]
// Where a step's working tensors are a large part of the card, as a
// vocabulary's logits are, a caching allocator needs their addresses in one
// piece. If saved tensors use those in the meantime, a few of them, or
// gradients that come to lie between them, stay in the way. The allocator then
// empties its cache, which stalls the device for longer than any recompute. So
// saved tensors get the same room throughout: what is left at the peak of the
// longest measured step.
class MemoryModel {
 public:
  // What a step starts from.
  struct Level {
    int64_t base = 0;
    // The most that has stayed in use after any step. Gradients that exist
    // already, as under accumulation, are not expected a second time.
    int64_t top = 0;
    int64_t highest_base = 0;  // Of recent steps.
    // What plans may count on, and what they could under the highest limit.
    int64_t target = 0;
    int64_t card = 0;
  };

  bool empty() const { return trace_.calls.empty(); }

  // Keeps the trace of the largest step. Returns whether predictions changed
  // enough to matter.
  bool Learn(MemoryTrace trace);

  // For a step that saves `saved_bytes`.
  size_t Growth(uint32_t call, double saved_bytes) const;
  // The same up to the highest point that is still to come.
  size_t GrowthToPeak(uint32_t call, double saved_bytes) const;
  // The most that saved tensors should take, or kUnlimited. See Note [Room on a
  // full card].
  size_t Room(uint32_t call, Level level) const;
  StepProfile::Memory At(uint32_t call, double saved_bytes, Level level) const;

  // What the target leaves for saved tensors around the first use.
  size_t RoomAtTurn(double saved_bytes, Level level) const;

  const std::vector<uint32_t>& last_held() const { return trace_.last_held; }

  // No call's other memory and growth add up to more.
  size_t Bound(double saved_bytes, Level level) const;

 private:
  double Scaled(int64_t bytes, double saved_bytes) const;
  void FindPeak(const std::vector<int64_t>& lasting);

  MemoryTrace trace_;
  std::vector<int64_t> working_;  // By call.
  std::vector<int64_t> to_peak_;
  // From the step that added most, with its largest single rise.
  std::vector<int64_t> gradients_;
  int64_t largest_gradient_ = 0;
  int64_t peak_working_ = 0;
  // The most that a step took with every saved tensor gone that could go, less
  // its base and gradients, and the calls between which it came near that.
  int64_t peak_floor_ = 0;
  uint32_t peak_begin_ = 0;
  uint32_t peak_end_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_MEMORY_MODEL_H_
