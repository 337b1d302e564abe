#ifndef FERRY_TOOLS_FERRYCTL_BUDGET_CURVE_H_
#define FERRY_TOOLS_FERRYCTL_BUDGET_CURVE_H_

#include <cstddef>
#include <vector>

#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/prediction.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::ferryctl {

struct BudgetPoint {
  // The step's time, relative to its time with no offloading.
  double slowdown() const;
  // The share of the saved tensors' device memory that is given back.
  double memory_saved() const;
  // False if what must stay on the device exceeds the budget.
  bool fits() const { return prediction.peak_device_bytes <= budget; }

  size_t budget = 0;
  StepPrediction prediction;
};

// A profiled step's cost as a function of the budget. It refers to the profile.
class BudgetCurve {
 public:
  static absl::StatusOr<BudgetCurve> Create(const StepProfile& profile,
                                            const SavedTensorOptions& options);

  // The budget at which nothing has to be offloaded.
  size_t needed_bytes() const { return needed_bytes_; }

  absl::StatusOr<BudgetPoint> At(size_t budget) const;

  // At `intervals` + 1 evenly spaced budgets, from needed_bytes() down to zero.
  absl::StatusOr<std::vector<BudgetPoint>> Sample(size_t intervals) const;

  // The least budget found that holds and costs at most `slowdown`.
  absl::StatusOr<BudgetPoint> LeastBudgetWithin(double slowdown) const;

 private:
  BudgetCurve(const StepProfile& profile, const SavedTensorOptions& options)
      : profile_(&profile), options_(options) {}

  // Rounds up to a number that reads well in a config.
  size_t Round(size_t budget) const;

  const StepProfile* profile_;
  SavedTensorOptions options_;
  size_t needed_bytes_ = 0;
};

}  // namespace ferry::ferryctl

#endif  // FERRY_TOOLS_FERRYCTL_BUDGET_CURVE_H_
