#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/cuda/cuda_device.h"
#include "ferry/memory/device/cuda/native.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/sim/sim_options.h"
#include "ferry/tests/support/backends.h"
#include "ferry/tests/support/capture.h"
#include "ferry/tests/support/spin_kernel.h"

namespace ferry::testing {

std::vector<std::string> BackendNames() { return {"cuda"}; }

absl::StatusOr<std::shared_ptr<Device>> OpenBackend(
    const std::string& name, const SimOptions& /*options*/) {
  if (name != "cuda") {
    return absl::NotFoundError("no back end named " + name + " is linked");
  }
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<Device> device, CreateCudaDevice(0));
  FERRY_RETURN_IF_ERROR(
      CudaStatus(*device, LoadSpinKernel(), "loading the spin kernel"));
  return device;
}

absl::Status DelayStream(Stream& stream, int microseconds) {
  return CudaStatus(stream.device(),
                    LaunchSpinKernel(microseconds, NativeStream(stream)),
                    "launching the spin kernel");
}

absl::StatusOr<Replay> CaptureGraph(Stream& stream,
                                    const std::function<void()>& body) {
  cudaStream_t native = NativeStream(stream);
  FERRY_RETURN_IF_ERROR(
      CudaStatus(cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal),
                 "cudaStreamBeginCapture"));
  body();
  cudaGraph_t graph = nullptr;
  FERRY_RETURN_IF_ERROR(
      CudaStatus(cudaStreamEndCapture(native, &graph), "cudaStreamEndCapture"));
  cudaGraphExec_t made = nullptr;
  const cudaError_t error = cudaGraphInstantiate(&made, graph);
  cudaGraphDestroy(graph);
  FERRY_RETURN_IF_ERROR(CudaStatus(error, "cudaGraphInstantiate"));
  const std::shared_ptr<CUgraphExec_st> runnable(made, cudaGraphExecDestroy);
  return Replay([runnable, native] {
    return CudaStatus(cudaGraphLaunch(runnable.get(), native),
                      "cudaGraphLaunch");
  });
}

}  // namespace ferry::testing
