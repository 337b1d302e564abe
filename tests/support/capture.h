#ifndef FERRY_TESTS_SUPPORT_CAPTURE_H_
#define FERRY_TESTS_SUPPORT_CAPTURE_H_

#include <functional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/device/device.h"

namespace ferry::testing {

// Queues a captured graph on the stream that it was captured from.
using Replay = std::function<absl::Status()>;

// Runs `body` while `stream` is captured, on `cuda` in global mode. Fails if
// the capture was broken, and with kUnimplemented on `host`. Linking
// :cpu_backends or :gpu_backends defines it.
absl::StatusOr<Replay> CaptureGraph(Stream& stream,
                                    const std::function<void()>& body);

}  // namespace ferry::testing

#endif  // FERRY_TESTS_SUPPORT_CAPTURE_H_
