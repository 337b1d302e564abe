// Builds every component from one config, and logs what they did.

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/runtime/runtime.h"

namespace {

constexpr char kConfig[] = R"pb(
  loader { fields { name: "tokens" dtype: "int32" max_elements: 1024 } }
  readback { lag: 2 }
  saved_tensors { device_budget: "0" }
)pb";

absl::Status Train() {
  FERRY_ASSIGN_OR_RETURN(auto runtime, ferry::Runtime::Create(kConfig));
  FERRY_ASSIGN_OR_RETURN(auto stream, runtime->device().CreateStream());
  FERRY_ASSIGN_OR_RETURN(ferry::PinnedStaging * staging, runtime->staging());

  // Each step's tensor holds the step's number.
  const auto check = [](ferry::StepResult& result) -> absl::Status {
    FERRY_ASSIGN_OR_RETURN(const ferry::Tensor values, result.values.Get());
    return *values.data<int32_t>() == result.tag
               ? absl::OkStatus()
               : absl::DataLossError("a tensor changed on its way");
  };

  for (int step = 0; step < 10; ++step) {
    const std::vector<int32_t> tokens(1024, step);
    FERRY_ASSIGN_OR_RETURN(
        const ferry::Batch batch,
        staging->Upload({ferry::HostField::Of("tokens", tokens)}, *stream));
    FERRY_ASSIGN_OR_RETURN(const ferry::Tensor input, batch.Get("tokens"));
    FERRY_ASSIGN_OR_RETURN(const ferry::SavedTensor saved,
                           runtime->saved_tensors().Pack(input, *stream));
    // The trainer's forward pass would go on here.
    FERRY_ASSIGN_OR_RETURN(const ferry::Tensor restored,
                           ferry::SavedTensors::Unpack(saved, *stream));
    FERRY_RETURN_IF_ERROR(runtime->readback().Step(*stream, restored, check));
  }
  FERRY_RETURN_IF_ERROR(runtime->readback().Flush(check));

  std::puts(runtime->Summary().c_str());
  for (const std::string& advice : runtime->Advice()) std::puts(advice.c_str());
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Train();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
