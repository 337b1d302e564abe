#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/host/host_device.h"
#include "ferry/memory/device/sim/sim_device.h"
#include "ferry/tests/support/backends.h"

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

}  // namespace ferry::testing
