#ifndef FERRY_TESTS_RUNTIME_TRAINING_STEP_H_
#define FERRY_TESTS_RUNTIME_TRAINING_STEP_H_

#include <cstddef>
#include <cstdint>

#include "absl/strings/string_view.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::testing {

struct StepShape {
  int layers = 4;
  size_t layer_bytes = size_t{1} << 20;
  absl::string_view tag = "layer";
  // Of each layer, each way; on `sim` only.
  int64_t compute_nanos = 0;
};

// Saves one bf16 activation for each layer, restores them in reverse, and
// expects their bytes back. They compress well. Ends with the device idle.
void RunStep(TransferEngine& engine, SavedTensors& policy, Stream& stream,
             const StepShape& shape = {});

}  // namespace ferry::testing

#endif  // FERRY_TESTS_RUNTIME_TRAINING_STEP_H_
