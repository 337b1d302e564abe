#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/prediction.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/runtime/profile.h"
#include "ferry/tests/fuzz/target.h"

namespace ferry::fuzz {

std::vector<std::string> ValidInputs() {
  const std::string text = R"(version: 1 device: "sim"
config { saved_tensors { device_budget: "3MiB" compression: LOSSLESS } }
items { size: 2097152 span_size: 2097152 coded_size: 1500000 dtype: "bf16" }
items { size: 4194304 span_size: 4194304 dtype: "fp32" }
items { size: 1048576 span_offset: 16 span_size: 64 dtype: "int64" held: true }
items { size: 1048576 span_size: 1048576 dtype: "bool" placement: OFFLOAD }
recipes { inputs: 0 outputs: 1 nanos: 5000 }
events { kind: SAVE index: 0 } events { kind: DECLARE index: 0 }
events { kind: SAVE index: 1 compute_nanos: 90000 }
events { kind: SAVE index: 2 } events { kind: SAVE index: 3 }
events { kind: USE index: 3 compute_nanos: 70000 }
events { kind: RELEASE index: 3 }
events { kind: USE index: 2 } events { kind: RELEASE index: 2 }
events { kind: USE index: 1 } events { kind: RELEASE index: 1 }
events { kind: FORGET index: 0 }
events { kind: USE index: 0 } events { kind: RELEASE index: 0 }
rates { upload: 5e10 download: 5e10 encode: 2e12 decode: 2e12 })";
  return {text, internal::SerializeProfile(
                    internal::ParseProfile(text, "profile").value())};
}

Verdict Try(absl::string_view input) {
  const auto recording = internal::ParseProfile(input, "profile");
  if (!recording.ok()) return Refused(recording.status());
  FERRY_RETURN_IF_ERROR(
      internal::ParseProfile(internal::SerializeProfile(*recording), "copy")
          .status());
  // The planner must cope with whatever the parser lets through.
  SavedTensorOptions options = recording->options.saved_tensors;
  for (const size_t budget : {options.device_budget, size_t{0}, kUnlimited}) {
    options.device_budget = budget;
    const auto prediction = PredictStep(recording->step, options);
    if (!prediction.ok()) return Refused(prediction.status());
    FERRY_PROMISE(prediction->compute_nanos >= 0);
    FERRY_PROMISE(prediction->step_nanos >= prediction->compute_nanos);
  }
  return true;
}

}  // namespace ferry::fuzz
