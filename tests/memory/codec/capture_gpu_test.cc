#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>

#include "ferry/memory/codec/codec.h"
#include "ferry/memory/device/cuda/native.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"
#include "ferry/tests/memory/codec/samples.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

class CodecCaptureTest : public DeviceTest {};

TEST_P(CodecCaptureTest, AGraphCodesWhatItFindsAtEachReplay) {
  constexpr DType kBf16 = DType::kBFloat16;
  constexpr size_t kSize = 1 << 18;
  const auto engine = MakeEngine(device());
  const Tensor tensor = Upload(*engine, stream(), Bytes(kSize), kBf16);
  const Storage primary = ValueOrDie(
      engine->allocator().Allocate(GuessCodedSize(kBf16, kSize), stream()));
  const Storage spill = ValueOrDie(
      engine->pinned_pool().Allocate(SpillSize(kBf16, kSize, primary.size())));
  FERRY_ASSERT_OK(stream().Fill(primary.data(), 0xff, primary.size()));

  cudaStream_t native = NativeStream(stream());
  const PlainRange range = PlainRange::Of(tensor);
  ASSERT_EQ(cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal),
            cudaSuccess);
  FERRY_EXPECT_OK(Codec().Encode(range, primary, spill, stream()));
  FERRY_EXPECT_OK(stream().Fill(tensor.data(), 0, kSize));
  FERRY_EXPECT_OK(Codec::Decode(range, primary, spill, stream()));
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(native, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiate(&executable, graph), cudaSuccess);

  for (const Pattern pattern : {Pattern::kGaussian, Pattern::kNoise}) {
    const Bytes plain = MakeData(kBf16, pattern, kSize);
    FERRY_ASSERT_OK(
        engine->CopyFromHost(tensor, plain.data(), kSize, stream()));
    ASSERT_EQ(cudaGraphLaunch(executable, native), cudaSuccess);
    EXPECT_TRUE(Download<std::byte>(*engine, stream(), tensor) == plain);
    EXPECT_EQ(ValueOrDie(Codec::ReadCodedSize(spill)),
              Coded(kBf16, plain).size());
  }
  EXPECT_EQ(cudaGraphExecDestroy(executable), cudaSuccess);
  EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
}

FERRY_INSTANTIATE_DEVICE_TESTS(CodecCaptureTest);

}  // namespace
}  // namespace ferry::testing
