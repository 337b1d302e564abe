#include "ferry/tools/trainer/graph.h"

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/status_macros.h"

#if FERRY_WITH_CUDA
#include <cuda_runtime_api.h>

#include "ferry/memory/device/cuda/native.h"
#endif

namespace ferry::trainer {

absl::StatusOr<Work> CaptureCudaGraph(Stream& stream, const Work& work) {
  Device& device = stream.device();
#if FERRY_WITH_CUDA
  if (device.kind() == DeviceKind::kCuda) {
    cudaStream_t native = NativeStream(stream);
    FERRY_RETURN_IF_ERROR(CudaStatus(
        device, cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal),
        "starting the capture"));
    const absl::Status queued = work();
    cudaGraph_t graph = nullptr;
    const absl::Status ended = CudaStatus(
        device, cudaStreamEndCapture(native, &graph), "ending the capture");
    const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(
        graph, cudaGraphDestroy);
    FERRY_RETURN_IF_ERROR(queued);
    FERRY_RETURN_IF_ERROR(ended);

    cudaGraphExec_t raw = nullptr;
    FERRY_RETURN_IF_ERROR(CudaStatus(device, cudaGraphInstantiate(&raw, graph),
                                     "instantiating the graph"));
    const std::shared_ptr<CUgraphExec_st> executable(raw, cudaGraphExecDestroy);
    return [executable, native, &device] {
      return CudaStatus(device, cudaGraphLaunch(executable.get(), native),
                        "launching the graph");
    };
  }
#endif
  return absl::InvalidArgumentError(absl::StrCat(
      "a CUDA graph needs a GPU, and the device is ", device.name()));
}

}  // namespace ferry::trainer
