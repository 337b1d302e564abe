#ifndef FERRY_MEMORY_DEVICE_OPEN_H_
#define FERRY_MEMORY_DEVICE_OPEN_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/device/device.h"

namespace ferry {

// Opens "cuda" (GPU 0), "cuda:N", "host" or "auto", in any letter case. Blocks
// while CUDA starts.
//
// "auto" is GPU 0. It is `host` only where there is no GPU, no driver or no
// CUDA in this build, and then `why_host` says which; a GPU that is there but
// cannot be used is an error.
absl::StatusOr<std::shared_ptr<Device>> OpenDevice(
    absl::string_view name, std::string* why_host = nullptr);

}  // namespace ferry

#endif  // FERRY_MEMORY_DEVICE_OPEN_H_
