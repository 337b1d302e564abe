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
class MemoryModel {
 public:
  // What a step starts from.
  struct Level {
    int64_t base = 0;
    // The most that has stayed in use after any step. Gradients that exist
    // already, as under accumulation, are not expected a second time.
    int64_t top = 0;
  };

  bool empty() const { return trace_.calls.empty(); }

  // Keeps the trace of the largest step. Returns whether predictions changed
  // enough to matter.
  bool Learn(MemoryTrace trace);

  // For a step that saves `saved_bytes`.
  size_t Growth(uint32_t call, double saved_bytes) const;
  // The same up to the highest point that is still to come.
  size_t GrowthToPeak(uint32_t call, double saved_bytes) const;
  StepProfile::Memory At(uint32_t call, double saved_bytes, Level level) const;

  const std::vector<uint32_t>& last_held() const { return trace_.last_held; }

  // No call's other memory and growth add up to more.
  size_t Bound(double saved_bytes, Level level) const;

 private:
  double Scaled(int64_t bytes, double saved_bytes) const;

  MemoryTrace trace_;
  std::vector<int64_t> working_;  // By call.
  std::vector<int64_t> to_peak_;
  // From the step that added most, with its largest single rise.
  std::vector<int64_t> gradients_;
  int64_t largest_gradient_ = 0;
  int64_t peak_working_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_MEMORY_MODEL_H_
