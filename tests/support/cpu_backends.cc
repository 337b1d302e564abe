#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/host/host_device.h"
#include "ferry/memory/device/sim/sim_device.h"
#include "ferry/tests/support/backends.h"
#include "ferry/tests/support/capture.h"

namespace ferry::testing {

std::vector<std::string> BackendNames() { return {"host", "sim"}; }

absl::StatusOr<std::shared_ptr<Device>> OpenBackend(const std::string& name,
                                                    const SimOptions& options) {
  if (name == "host") return CreateHostDevice();
  if (name == "sim") return SimDevice::Create(options);
  return absl::NotFoundError("no back end named " + name + " is linked");
}

absl::Status DelayStream(Stream& stream, int /*microseconds*/) {
  if (stream.device().kind() == DeviceKind::kSim) {
    static_cast<SimDevice&>(stream.device()).Delay(stream);
  }
  return absl::OkStatus();
}

absl::StatusOr<Replay> CaptureGraph(Stream& stream,
                                    const std::function<void()>& body) {
  if (stream.device().kind() != DeviceKind::kSim) {
    return absl::UnimplementedError("the host back end has no graphs");
  }
  auto& sim = static_cast<SimDevice&>(stream.device());
  FERRY_RETURN_IF_ERROR(sim.BeginCapture(stream));
  body();
  FERRY_ASSIGN_OR_RETURN(const auto graph, sim.EndCapture(stream));
  return Replay([&sim, &stream, graph] { return sim.Replay(*graph, stream); });
}

}  // namespace ferry::testing
