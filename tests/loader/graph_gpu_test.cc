#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <utility>

#include "ferry/loader/token_loader.h"
#include "ferry/memory/device/cuda/cuda_device.h"
#include "ferry/memory/device/cuda/native.h"
#include "ferry/runtime/readback/delayed_handler.h"
#include "ferry/tests/loader/token_files.h"
#include "ferry/tests/support/sim_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

class GraphTest : public ::testing::Test,
                  public DeviceFixture,
                  public TempFolder {
 protected:
  GraphTest() : DeviceFixture(ValueOrDie(CreateCudaDevice(0))) {}

  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
};

TEST_F(GraphTest, AGlobalCaptureSurvivesTheLoaderAndIsReplayedBetweenBatches) {
  const auto staging =
      ValueOrDie(PinnedStaging::Create(*engine_, {2, TokenFields(1 << 18)}));
  const auto loader =
      ValueOrDie(TokenLoader::Create(*staging, Source({CountingTokens(10000)}),
                                     {.batch_size = {8}, .prefetch = 6}));
  const auto handler =
      ValueOrDie(DelayedDeviceHostHandler::Create(*engine_, {.lag = 3}));
  const Tensor fixed = Upload(*engine_, stream(), Tokens(16), DType::kInt32);
  const Tensor result = Upload(*engine_, stream(), Tokens(1), DType::kInt32);
  TokenBatch earlier = ValueOrDie(loader->Next(stream()));
  FERRY_ASSERT_OK(handler->Stage(stream(), result));

  cudaStream_t native = NativeStream(stream());
  ASSERT_EQ(cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal),
            cudaSuccess);
  // Each change of size has the thread wait for slots, read and upload.
  for (size_t tokens = 9; tokens <= 16; ++tokens) {
    FERRY_EXPECT_OK(loader->SetBatchSize({tokens}));
    EXPECT_TRUE(loader->WaitReady(std::chrono::seconds(30)));
  }
  FERRY_EXPECT_ERROR(loader->Next(stream()), kFailedPrecondition, "graph");
  FERRY_EXPECT_ERROR(staging->Upload({}, stream()), kFailedPrecondition,
                     "graph");
  FERRY_EXPECT_ERROR(handler->Stage(stream(), result), kFailedPrecondition,
                     "graph");
  FERRY_EXPECT_OK(handler->Wait());
  earlier = {};
  FERRY_EXPECT_OK(stream().Copy({result.data(), fixed.data(), 4}));
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(native, &graph), cudaSuccess);
  cudaGraphExec_t step = nullptr;
  ASSERT_EQ(cudaGraphInstantiate(&step, graph, 0), cudaSuccess);

  int64_t delivered = 0;
  const auto check = [&](StepResult& got) {
    EXPECT_EQ(ValueOrDie(got.values.GetScalar()), 8 + 16 * delivered++);
    return absl::OkStatus();
  };
  for (int i = 0; i < 200; ++i) {
    FERRY_ASSERT_OK(loader->Next(stream(), {{"inputs", fixed}}));
    ASSERT_EQ(cudaGraphLaunch(step, native), cudaSuccess);
    FERRY_ASSERT_OK(handler->Step(stream(), result, check));
  }
  FERRY_ASSERT_OK(handler->Flush(check));
  EXPECT_EQ(delivered, 200);
  EXPECT_EQ(cudaGraphExecDestroy(step), cudaSuccess);
  EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
}

}  // namespace
}  // namespace ferry::testing
