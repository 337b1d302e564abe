#ifndef FERRY_TOOLS_TRAINER_GRAPH_H_
#define FERRY_TOOLS_TRAINER_GRAPH_H_

#include <functional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/device/device.h"

namespace ferry::trainer {

// Queues work on a stream.
using Work = std::function<absl::Status()>;

// Records what `work` queues on `stream`, without running it. Each call of the
// result queues all of that again, as one CUDA graph. Fails if `stream` is not
// a GPU's.
absl::StatusOr<Work> CaptureCudaGraph(Stream& stream, const Work& work);

}  // namespace ferry::trainer

#endif  // FERRY_TOOLS_TRAINER_GRAPH_H_
