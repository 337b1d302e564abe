#ifndef FERRY_AUTOGRAD_HOOKS_PREDICTION_H_
#define FERRY_AUTOGRAD_HOOKS_PREDICTION_H_

#include <cstddef>
#include <cstdint>
#include <vector>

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
  size_t pinned_bytes = 0;
  // The most by which the step would pass the memory limit.
  size_t over_limit_bytes = 0;
  std::vector<Recomputed> recomputed = {};  // In the order of their names.
};

// Plans the step as the policy would, and simulates its compute and its copies.
// Needs no device. The effect of rules is in the profile. A memory limit needs
// a profile that was recorded under one, and unless it has `bytes` it stands
// for the recorded limit.
absl::StatusOr<StepPrediction> PredictStep(const StepProfile& profile,
                                           const SavedTensorOptions& options);

}  // namespace ferry

#endif  // FERRY_AUTOGRAD_HOOKS_PREDICTION_H_
