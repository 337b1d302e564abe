#include "ferry/tools/ferryctl/budget_curve.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "ferry/autograd_hooks/prediction.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::ferryctl {

double BudgetPoint::slowdown() const {
  return static_cast<double>(std::max<int64_t>(1, prediction.step_nanos)) /
         std::max<int64_t>(1, prediction.compute_nanos);
}

double BudgetPoint::memory_saved() const {
  if (prediction.peak_device_bytes >= prediction.needed_bytes) return 0;
  return 1 - static_cast<double>(prediction.peak_device_bytes) /
                 prediction.needed_bytes;
}

absl::StatusOr<BudgetCurve> BudgetCurve::Create(
    const StepProfile& profile, const SavedTensorOptions& options) {
  BudgetCurve curve(profile, options);
  FERRY_ASSIGN_OR_RETURN(const BudgetPoint whole, curve.At(kMaxBytes));
  curve.needed_bytes_ = whole.prediction.needed_bytes;
  if (curve.needed_bytes_ == 0 || curve.needed_bytes_ > kMaxBytes) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the recorded step saved %s, so there is nothing to plan",
        FormatBytes(curve.needed_bytes_)));
  }
  return curve;
}

absl::StatusOr<BudgetPoint> BudgetCurve::At(size_t budget) const {
  SavedTensorOptions options = options_;
  options.device_budget = budget;
  options.memory_limit = {};
  FERRY_ASSIGN_OR_RETURN(const StepPrediction prediction,
                         PredictStep(*profile_, options));
  return BudgetPoint{budget, prediction};
}

absl::StatusOr<std::vector<BudgetPoint>> BudgetCurve::Sample(
    size_t intervals) const {
  std::vector<BudgetPoint> points;
  for (size_t i = 0; i <= intervals; ++i) {
    FERRY_ASSIGN_OR_RETURN(
        const BudgetPoint point,
        At(Round(needed_bytes_ * (intervals - i) / intervals)));
    points.push_back(point);
  }
  return points;
}

absl::StatusOr<BudgetPoint> BudgetCurve::LeastBudgetWithin(
    double slowdown) const {
  const auto is_good = [&](const BudgetPoint& point) {
    return point.fits() && point.slowdown() <= slowdown;
  };
  // Storages are offloaded whole, so the curve is not monotonic. A scan finds
  // the interval, and bisection finds the budget within it.
  FERRY_ASSIGN_OR_RETURN(const std::vector<BudgetPoint> points, Sample(40));
  const auto found = std::find_if(points.rbegin(), points.rend(), is_good);
  if (found == points.rend()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "no budget gives a slowdown of %.3fx; even with room for everything it "
        "is %.3fx, so allow that much or remove the OFFLOAD rules",
        slowdown, points.front().slowdown()));
  }
  BudgetPoint good = *found;
  size_t bad = found == points.rbegin() ? good.budget : (found - 1)->budget;
  while (true) {
    const size_t middle = Round(bad + (good.budget - bad) / 2);
    if (middle <= bad || middle >= good.budget) return good;
    FERRY_ASSIGN_OR_RETURN(const BudgetPoint point, At(middle));
    if (is_good(point)) {
      good = point;
    } else {
      bad = middle;
    }
  }
}

size_t BudgetCurve::Round(size_t budget) const {
  return RoundUp(budget, needed_bytes_ >= 256 * kMiB ? kMiB : kKiB);
}

}  // namespace ferry::ferryctl
