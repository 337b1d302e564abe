#ifndef FERRY_AUTOGRAD_HOOKS_PROFILING_KNOWN_STEP_H_
#define FERRY_AUTOGRAD_HOOKS_PROFILING_KNOWN_STEP_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/profiling/memory_model.h"
#include "ferry/autograd_hooks/profiling/operation_graph.h"
#include "ferry/autograd_hooks/profiling/plan_cache.h"
#include "ferry/autograd_hooks/profiling/sites.h"
#include "ferry/autograd_hooks/step_profile.h"
#include "ferry/memory/base/byte_size.h"

namespace ferry::internal {

// What the device reported about one step, some time after it.
struct Measurements {
  // By the number of a call in the step: compute time since the last one timed.
  std::vector<std::pair<uint32_t, int64_t>> call_nanos;
  std::vector<std::pair<uint32_t, int64_t>> recipe_nanos;
  std::vector<std::pair<uint32_t, double>> coded_fractions;  // By item.
};

// What a plan depends on that does not belong to one kind of step.
struct Surroundings {
  const Sites* sites = nullptr;
  MemoryModel::Level level = {};
  size_t pinned_limit = kUnlimited;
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

  // The best plan so far for steps whose sizes are `scale` times the profile's,
  // or null. It starts making a better one if need be, and does not wait.
  std::shared_ptr<const Plan> PlanFor(double scale,
                                      const StepProfile::Rates& rates,
                                      const SavedTensorOptions& options,
                                      const Surroundings& surroundings = {});

  // The same for a step that is being captured in a CUDA graph. It makes the
  // plan now, from whatever is known.
  std::shared_ptr<const Plan> PlanForGraph(double scale,
                                           const StepProfile::Rates& rates,
                                           const SavedTensorOptions& options,
                                           const Surroundings& surroundings);

  // Blocks until the plan that is being made, if any, is ready.
  void AwaitPlan() { plans_.Wait(); }

  // Whether `plan` is the one for steps that fit with room to spare.
  bool IsRoomy(const Plan* plan) const {
    return plan != nullptr && plan == roomy_.get();
  }

  // Takes in the time for which compute has waited for copies, ever, after a
  // step under `plan`. If that keeps exceeding the plan's own estimate, later
  // plans count on less of PCIe.
  void LearnStalls(const std::shared_ptr<const Plan>& plan,
                   int64_t total_nanos);

  // Takes in what others, such as a streamer of weights, have uploaded during a
  // backward pass. Plans count on the rest of PCIe.
  void LearnOtherUploads(size_t bytes);

  void LearnMemory(MemoryTrace trace);
  const MemoryModel& memory() const { return memory_; }

  // Its operations. They are recorded again if steps keep departing from them,
  // but ever less often.
  const std::shared_ptr<const OperationGraph>& graph() const { return graph_; }
  bool WantsGraph() const;
  void SetGraph(OperationGraph graph);
  void NoteOperations(bool departed, bool planned);

  // The calls and sizes, without times or compressed sizes.
  const StepProfile& outline() const { return outline_; }
  // The trainer's device time up to the first use, and up to the last.
  std::pair<int64_t, int64_t> ForwardAndStepNanos() const;
  size_t total_bytes() const { return total_bytes_; }

  StepProfile Profile(const StepProfile::Rates& rates, double scale = 1,
                      const Surroundings& surroundings = {}) const;

  // The kind of step that came after this one last time.
  std::weak_ptr<KnownStep> successor;
  uint64_t last_seen = 0;  // See StepTracker::step.

 private:
  // Enough for several timed steps to have been learned from.
  static constexpr uint64_t kStepsToSettle = 100;

  void Adopt(StepProfile& seen);
  void LearnTimes(std::vector<std::pair<uint32_t, int64_t>> nanos);
  bool has_operations() const {
    return graph_ != nullptr && !graph_->operations.empty();
  }
  std::shared_ptr<const Plan> RoomyPlan();
  bool FitsEasily(double bytes, const SavedTensorOptions& options,
                  const Surroundings& surroundings) const;
  PlannerHints Hints(double scale, const SavedTensorOptions& options) const;

  StepProfile outline_;
  size_t total_bytes_ = 0;
  uint64_t count_ = 1;
  uint64_t count_at_resize_ = 0;
  uint64_t timed_count_ = 0;
  std::vector<std::pair<uint32_t, int64_t>> call_nanos_;
  size_t timed_bytes_ = 0;  // The size of the step that they were measured in.
  std::vector<int64_t> recipe_nanos_;
  std::vector<double> coded_fractions_;  // 0 where not known.
  size_t last_bytes_ = 0;                // Of the latest step.
  uint64_t repeats_at_size_ = 0;
  bool resized_for_good_ = false;
  MemoryModel memory_;

  std::shared_ptr<const OperationGraph> graph_;
  uint64_t departures_ = 0;  // In a row.
  uint64_t departures_to_record_ = 1;
  uint64_t planned_count_ = 0;
  uint64_t sites_version_ = 0;

  size_t other_uploads_ = 0;
  uint64_t count_at_other_uploads_ = 0;  // When a step last had about as many.
  double link_share_ = 1;
  uint64_t steps_watched_ = 0;
  int64_t stalls_before_ = 0;
  double expected_stalls_ = 0;

  PlanCache plans_;
  double highest_pressure_ = 0;
  size_t planned_limit_ = 0;
  std::shared_ptr<const Plan> roomy_;
  std::vector<bool> active_recipes_;  // In the last plan for scale 1.
  bool planned_with_all_recipes_ = false;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_KNOWN_STEP_H_
