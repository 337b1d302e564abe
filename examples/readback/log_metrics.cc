// Logs a value from the device on every step, without waiting for the step.

#include <cinttypes>
#include <cstdio>
#include <utility>

#include "absl/status/status.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/open.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/runtime/readback/delayed_handler.h"

namespace {

absl::Status Run() {
  FERRY_ASSIGN_OR_RETURN(auto device, ferry::OpenDevice("auto"));
  FERRY_ASSIGN_OR_RETURN(auto engine, ferry::TransferEngine::Create(device));
  FERRY_ASSIGN_OR_RETURN(auto stream, device->CreateStream());
  FERRY_ASSIGN_OR_RETURN(
      const ferry::Tensor loss,
      engine->allocator().AllocateTensor(ferry::DType::kUInt8, {}, *stream));

  FERRY_ASSIGN_OR_RETURN(auto handler, ferry::DelayedDeviceHostHandler::Create(
                                           *engine, {.lag = 2}));
  double total = 0;
  const auto log = [&](ferry::StepResult& result) {
    FERRY_ASSIGN_OR_RETURN(const double value, result.values.GetScalar("loss"));
    std::printf("step %" PRId64 ": loss %g\n", result.tag, value);
    total += value;
    return absl::OkStatus();
  };
  for (int step = 0; step < 5; ++step) {
    // This stands for the step's kernels, which overwrite the loss each time.
    FERRY_RETURN_IF_ERROR(stream->Fill(loss.data(), 5 - step, loss.nbytes()));
    ferry::NamedValues metrics;
    metrics.Add("loss", loss);
    FERRY_RETURN_IF_ERROR(handler->Step(*stream, std::move(metrics), log));
  }
  FERRY_RETURN_IF_ERROR(handler->Flush(log));
  return total == 15 ? absl::OkStatus() : absl::DataLossError("a loss differs");
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
