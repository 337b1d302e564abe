// The back ends that a test program runs on. Linking :cpu_backends or
// :gpu_backends defines these functions.

#ifndef FERRY_TESTS_SUPPORT_BACKENDS_H_
#define FERRY_TESTS_SUPPORT_BACKENDS_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/sim/sim_options.h"

namespace ferry::testing {

// "host" and "sim", or "cuda".
std::vector<std::string> BackendNames();

// A new device. `options` apply if it is a `sim`.
absl::StatusOr<std::shared_ptr<Device>> OpenBackend(const std::string& name,
                                                    const SimOptions& options);

// Holds up the work queued on `stream` from now on: SimDevice::Delay on `sim`,
// a kernel that spins for `microseconds` on `cuda`, nothing on `host`.
absl::Status DelayStream(Stream& stream, int microseconds);

}  // namespace ferry::testing

#endif  // FERRY_TESTS_SUPPORT_BACKENDS_H_
