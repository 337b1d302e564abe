// The `cuda` back end on drivers and cards other than the usual ones.

#include <cuda_runtime_api.h>

#include <memory>

#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/device/open.h"
#include "ferry/runtime/runtime.h"
#include "ferry/tests/runtime/training_step.h"
#include "ferry/tests/support/sim_cuda/sim_host.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

constexpr const char* kOffloadAll =
    "saved_tensors { device_budget: '0' compression: LOSSLESS }";

TEST(DriversTest, OneBefore570RunsOnBorrowedStreams) {
  const SimHost host({.has_stream_get_device = false});
  cudaStream_t own = nullptr;
  cudaStream_t foreign = nullptr;
  ASSERT_EQ(cudaStreamCreateWithPriority(&own, 0, 0), cudaSuccess);
  ASSERT_EQ(cudaSetDevice(1), cudaSuccess);
  ASSERT_EQ(cudaStreamCreateWithPriority(&foreign, 0, 0), cudaSuccess);
  {
    FERRY_ASSERT_OK_AND_ASSIGN(const auto runtime,
                               Runtime::Create(kOffloadAll));
    Device& device = runtime->device();
    FERRY_EXPECT_ERROR(device.BorrowStream(foreign), kInvalidArgument,
                       "one runtime for each GPU");
    FERRY_ASSERT_OK_AND_ASSIGN(const auto stream, device.BorrowStream(own));
    RunStep(runtime->engine(), runtime->saved_tensors(), *stream);
    EXPECT_GT(runtime->saved_tensors().stats().cpu_copies, 0);
  }
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  cudaStreamDestroy(own);
  cudaStreamDestroy(foreign);
}

TEST(DriversTest, OneTooOldForTheToolkitIsRefusedWithTheVersionNeeded) {
  const SimHost host({.driver_version = 11080});
  FERRY_EXPECT_ERROR(
      OpenDevice("auto"), kFailedPrecondition,
      absl::StrCat("driver ", CUDART_VERSION < 13000 ? 525 : 580, " or newer"));
}

TEST(DriversTest, ACardWithNoKernelIsRefusedAtStartUp) {
  for (const cudaError_t error :
       {cudaErrorNoKernelImageForDevice, cudaErrorInvalidDeviceFunction,
        cudaErrorUnsupportedPtxVersion, cudaErrorJitCompilerNotFound,
        cudaErrorJitCompilationDisabled}) {
    const SimHost host({.compute_capability = 61, .load_error = error});
    for (const char* text : {"compute capability 6.1", "cuda_archs=61"}) {
      FERRY_EXPECT_ERROR(Runtime::Create(""), kFailedPrecondition, text);
    }
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  }
}

TEST(DriversTest, Wsl2PinsThroughTheDriverWithinTheLimit) {
  const SimHost host({.maps_registered_memory_in_place = false});
  FERRY_ASSERT_OK_AND_ASSIGN(
      const auto runtime, Runtime::Create(absl::StrCat(
                              kOffloadAll, "pinned_pool { limit: '32MiB' }")));
  FERRY_ASSERT_OK_AND_ASSIGN(const auto stream,
                             runtime->device().CreateStream());
  RunStep(runtime->engine(), runtime->saved_tensors(), *stream);
  EXPECT_GT(runtime->saved_tensors().stats().cpu_copies, 0);

  PinnedPool& pool = runtime->engine().pinned_pool();
  FERRY_EXPECT_ERROR(pool.Allocate(33 * kMiB), kResourceExhausted, "limit");
  FERRY_ASSERT_OK(pool.Trim());
  host.gpu(0).FailAllocation(1);
  FERRY_EXPECT_ERROR(pool.Allocate(16 * kMiB), kResourceExhausted,
                     "cannot pin");
  FERRY_ASSERT_OK_AND_ASSIGN(const Storage block, pool.Allocate(16 * kMiB));
  FERRY_EXPECT_OK(
      Storage::WrapPinned(block.data(), block.size(), runtime->device()));
}

}  // namespace
}  // namespace ferry::testing
