#ifndef FERRY_AUTOGRAD_HOOKS_PREDICTION_H_
#define FERRY_AUTOGRAD_HOOKS_PREDICTION_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry {

// What a profiled step would cost under some options, once they are learned.
struct StepPrediction {
  // From the first save to the last use.
  int64_t step_nanos = 0;
  // That time, and the device memory, with every tensor kept as it is.
  int64_t compute_nanos = 0;
  size_t needed_bytes = 0;
  size_t peak_device_bytes = 0;
  size_t offloaded_bytes = 0;  // Sent to the host in one step.
  size_t coded_bytes = 0;      // Before compression.
  size_t recomputed_bytes = 0;
};

// Plans the step as the policy would, and simulates its compute and its copies.
// Needs no device. Of `options` it reads device_budget, min_size and
// compression; the effect of rules is in the profile.
absl::StatusOr<StepPrediction> PredictStep(const StepProfile& profile,
                                           const SavedTensorOptions& options);

}  // namespace ferry

#endif  // FERRY_AUTOGRAD_HOOKS_PREDICTION_H_
