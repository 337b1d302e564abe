#include "ferry/memory/device/cuda/native.h"

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/device/device.h"

namespace ferry {
namespace {

bool IsSticky(cudaError_t error) {
  switch (error) {
    case cudaErrorAssert:
    case cudaErrorContained:
    case cudaErrorContextIsDestroyed:
    case cudaErrorCudartUnloading:
    case cudaErrorECCUncorrectable:
    case cudaErrorExternalDevice:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchTimeout:
    case cudaErrorMisalignedAddress:
    case cudaErrorMpsClientTerminated:
    case cudaErrorNvlinkUncorrectable:
    case cudaErrorTensorMemoryLeak:
    case cudaErrorUnknown:
      return true;
    default:
      return false;
  }
}

struct Meaning {
  absl::StatusCode code;
  const char* remedy;
};

Meaning MeaningOf(cudaError_t error) {
  using enum absl::StatusCode;
  switch (error) {
    case cudaErrorMemoryAllocation:
      return {kResourceExhausted, ""};
    case cudaErrorHostMemoryAlreadyRegistered:
      return {kAlreadyExists, "; part of the range is pinned already"};
    case cudaErrorHostMemoryNotRegistered:
    case cudaErrorInvalidResourceHandle:
    case cudaErrorInvalidValue:
      return {kInvalidArgument, ""};
    case cudaErrorCapturedEvent:
    case cudaErrorStreamCaptureImplicit:
    case cudaErrorStreamCaptureInvalidated:
    case cudaErrorStreamCaptureIsolation:
    case cudaErrorStreamCaptureUnsupported:
      return {kFailedPrecondition, "; call it outside the graph capture"};
    case cudaErrorInitializationError:
      return {kFailedPrecondition,
              "; if this process was forked after CUDA started, spawn it "
              "instead"};
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
      return {kFailedPrecondition,
              "; add this GPU's compute capability to "
              "--//third_party:cuda_archs"};
    case cudaErrorCudartUnloading:
      return {kUnavailable, "; the process is exiting"};
    default:
      return {kInternal,
              IsSticky(error)
                  ? "; an earlier kernel may be the cause, and the process "
                    "must be restarted to use this GPU again"
                  : ""};
  }
}

// The runtime has no call that leaves a thread without a context.
struct ContextCalls {
  int (*get_current)(void**) = nullptr;
  int (*set_current)(void*) = nullptr;
};

const ContextCalls& Contexts() {
  static const ContextCalls kCalls = [] {
    constexpr unsigned kCuda12 = 12000;
    void* get = nullptr;
    void* set = nullptr;
    cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &get, kCuda12,
                                     cudaEnableDefault, nullptr);
    cudaGetDriverEntryPointByVersion("cuCtxSetCurrent", &set, kCuda12,
                                     cudaEnableDefault, nullptr);
    return ContextCalls{.get_current = reinterpret_cast<int (*)(void**)>(get),
                        .set_current = reinterpret_cast<int (*)(void*)>(set)};
  }();
  return kCalls;
}

// CUDA fixes the set of visible GPUs when it starts.
bool HasOneGpu() {
  static const bool kHasOne = [] {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess && count == 1;
  }();
  return kHasOne;
}

}  // namespace

absl::Status CudaStatus(cudaError_t error, absl::string_view what) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();
  const Meaning meaning = MeaningOf(error);
  return absl::Status(
      meaning.code,
      absl::StrCat(what, " failed: ", cudaGetErrorString(error), " (",
                   cudaGetErrorName(error), ")", meaning.remedy));
}

absl::Status CudaStatus(Device& device, cudaError_t error,
                        absl::string_view what) {
  if (error == cudaSuccess) return absl::OkStatus();
  absl::Status status =
      CudaStatus(error, absl::StrCat(device.name(), ": ", what));
  if (!IsSticky(error)) return status;
  device.Fail(status);
  return device.health();
}

ScopedCudaDevice::ScopedCudaDevice(int ordinal) {
  if (ordinal == 0 && HasOneGpu()) return;
  int current = 0;
  error_ = cudaGetDevice(&current);
  if (error_ != cudaSuccess) return;
  const ContextCalls& calls = Contexts();
  if (calls.get_current == nullptr || calls.set_current == nullptr ||
      calls.get_current(&previous_context_) != 0) {
    error_ = cudaErrorInitializationError;
    return;
  }
  // With no context, `current` is only the runtime's last choice. The next call
  // would bind that GPU's context, and every other library would then use it.
  if (current == ordinal && previous_context_ != nullptr) return;
  error_ = cudaSetDevice(ordinal);
  switched_ = error_ == cudaSuccess;
}

ScopedCudaDevice::~ScopedCudaDevice() {
  if (switched_) Contexts().set_current(previous_context_);
}

}  // namespace ferry
