#ifndef FERRY_RUNTIME_TRACE_NVTX_SINK_H_
#define FERRY_RUNTIME_TRACE_NVTX_SINK_H_

#include <memory>

#include "absl/status/statusor.h"
#include "ferry/memory/base/trace_sink.h"

namespace ferry::internal {

// A sink that shows host ranges in the NVTX domain "Ferry", and passes all
// events on to `next`, which may be null. Fails in a build without NVTX.
absl::StatusOr<std::shared_ptr<TraceSink>> NewNvtxSink(
    std::shared_ptr<TraceSink> next);

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_TRACE_NVTX_SINK_H_
