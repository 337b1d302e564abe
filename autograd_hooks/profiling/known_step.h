#ifndef FERRY_AUTOGRAD_HOOKS_PROFILING_KNOWN_STEP_H_
#define FERRY_AUTOGRAD_HOOKS_PROFILING_KNOWN_STEP_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::internal {

// Whether an event is one of the trainer's calls. The others come from
// destructors, whose order says nothing about which kind of step this is.
inline bool IsCall(StepProfile::EventKind kind) {
  return kind != StepProfile::EventKind::kRelease &&
         kind != StepProfile::EventKind::kForget;
}

// What the device reported about one step, some time after it.
struct Measurements {
  // By the number of a call in the step: compute time since the last one timed.
  std::vector<std::pair<uint32_t, int64_t>> call_nanos;
  std::vector<std::pair<uint32_t, int64_t>> recipe_nanos;
  std::vector<std::pair<uint32_t, double>> coded_fractions;  // By item.
};

// One kind of step: a sequence of calls that has been seen, what is known about
// it, and its plan. Sizes may differ between steps of a kind.
class KnownStep {
 public:
  explicit KnownStep(StepProfile seen);

  // Takes in another step of this kind. The sizes that times belong to are
  // those of the last step that was `timed`.
  void Repeat(StepProfile& seen, bool timed);
  void Learn(const Measurements& measurements);

  // Whether the next step of this kind should be timed: the first few are, and
  // then ever fewer.
  bool WantsTiming() const;

  // Whether it has run long enough at its present sizes for the choice of what
  // to recompute to be fixed. See Note [A settled pool].
  bool settled() const { return count_ - count_at_resize_ >= kStepsToSettle; }

  // The plan for steps whose sizes are `scale` times the profile's.
  std::shared_ptr<const Plan> PlanFor(double scale,
                                      const StepProfile::Rates& rates,
                                      const SavedTensorOptions& options);

  // The calls and sizes, without times or compressed sizes.
  const StepProfile& outline() const { return outline_; }
  size_t total_bytes() const { return total_bytes_; }

  StepProfile Profile(const StepProfile::Rates& rates, double scale = 1) const;

  // The kind of step that came after this one last time.
  std::weak_ptr<KnownStep> successor;

 private:
  // Enough for several timed steps to have been learned from.
  static constexpr uint64_t kStepsToSettle = 100;

  void Adopt(StepProfile& seen);

  StepProfile outline_;
  size_t total_bytes_ = 0;
  uint64_t count_ = 1;
  uint64_t count_at_resize_ = 0;
  uint64_t timed_count_ = 0;
  std::vector<std::pair<uint32_t, int64_t>> call_nanos_;
  std::vector<int64_t> recipe_nanos_;
  std::vector<double> coded_fractions_;  // 0 where not known.
  std::shared_ptr<const Plan> plan_;     // For scale 1; null if out of date.
  std::vector<bool> active_recipes_;     // In the last plan for scale 1.
  std::vector<bool> fixed_recipes_;      // The hint that it was made with.
  bool planned_with_all_recipes_ = false;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_KNOWN_STEP_H_
