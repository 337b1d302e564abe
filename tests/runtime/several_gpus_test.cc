// The `cuda` back end on a host with several GPUs.

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "ferry/loader/pinned_staging.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/buffers/flat_buffer.h"
#include "ferry/memory/codec/codec.h"
#include "ferry/memory/device/cuda/cuda_device.h"
#include "ferry/memory/residency/weight_streamer.h"
#include "ferry/memory/residency/weight_tree.h"
#include "ferry/runtime/readback/future_tensors.h"
#include "ferry/runtime/runtime.h"
#include "ferry/tests/runtime/training_step.h"
#include "ferry/tests/support/sim_cuda/sim_host.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

// A runtime on one GPU, and a stream there.
struct Rank {
  explicit Rank(int gpu)
      : runtime(ValueOrDie(Runtime::Create(
            "saved_tensors { device_budget: '1MiB' compression: LOSSLESS }",
            {.device = ValueOrDie(CreateCudaDevice(gpu))}))),
        stream(ValueOrDie(runtime->device().CreateStream())) {}

  TransferEngine& engine() const { return runtime->engine(); }

  void Step() const { RunStep(engine(), runtime->saved_tensors(), *stream); }

  Tensor OnDevice(int64_t bytes = 256) const {
    return ValueOrDie(
        engine().allocator().AllocateTensor(DType::kUInt8, {bytes}, *stream));
  }
  Tensor Pinned(int64_t bytes = 256) const {
    return ValueOrDie(
        engine().pinned_pool().AllocateTensor(DType::kUInt8, {bytes}));
  }

  std::unique_ptr<Runtime> runtime;
  std::shared_ptr<Stream> stream;
};

class SeveralGpusTest : public ::testing::Test {
 protected:
  SimHost host_;
};

TEST_F(SeveralGpusTest, TwoRuntimesLeaveTheCurrentGpuAlone) {
  ASSERT_EQ(cudaSetDevice(1), cudaSuccess);
  {
    const Rank one(1);
    const Rank two(2);
    for (int step = 0; step < 3; ++step) {
      one.Step();
      two.Step();
      EXPECT_EQ(SimHost::BoundGpu(), 1);
    }
  }
  EXPECT_EQ(SimHost::BoundGpu(), 1);
  EXPECT_EQ(host_.GpusWithContext(), (std::vector<int>{1, 2}));
  for (const int gpu : {1, 2}) {
    EXPECT_GT(host_.gpu(gpu).counters().downloaded_bytes, 0);
  }
}

TEST_F(SeveralGpusTest, ThreadsThatChoseNoGpuStillHaveNone) {
  const Rank one(1);
  const Rank two(2);
  const auto train = [](const Rank* rank) {
    for (int step = 0; step < 3; ++step) rank->Step();
    EXPECT_EQ(SimHost::BoundGpu(), std::nullopt);
  };
  std::thread first(train, &one);
  std::thread second(train, &two);
  first.join();
  second.join();
  EXPECT_EQ(host_.GpusWithContext(), (std::vector<int>{1, 2}));
}

TEST_F(SeveralGpusTest, TheDefaultStreamIsThatOfTheRuntimesGpu) {
  ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
  Rank rank(2);
  FERRY_ASSERT_OK_AND_ASSIGN(rank.stream,
                             rank.runtime->device().BorrowStream(nullptr));
  rank.Step();
  EXPECT_EQ(host_.gpu(0).counters().kernels, 0);
  EXPECT_GT(host_.gpu(2).counters().kernels, 0);
}

TEST_F(SeveralGpusTest, DestructorsRunUnderAnotherCurrentGpu) {
  auto rank = std::make_unique<Rank>(2);
  const std::weak_ptr<Device> device = rank->runtime->device().weak_from_this();
  std::vector<Tensor> tensors = {rank->Pinned(kMiB), rank->OnDevice(kMiB)};
  FERRY_ASSERT_OK(rank->engine().Copy(tensors[0], tensors[1], *rank->stream));
  FERRY_ASSERT_OK_AND_ASSIGN(SavedTensor saved,
                             rank->runtime->saved_tensors().Pack(
                                 rank->OnDevice(4 * kMiB), *rank->stream));
  std::thread([&] {
    ASSERT_EQ(cudaSetDevice(1), cudaSuccess);
    rank.reset();
    saved.Reset();
    tensors.clear();
    EXPECT_EQ(SimHost::BoundGpu(), 1);
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  }).join();
  EXPECT_TRUE(device.expired());
  EXPECT_EQ(host_.GpusWithContext(), (std::vector<int>{1, 2}));
}

// Each refusal names the other GPU, and leaves the runtime working.
class WrongGpuTest : public SeveralGpusTest {
 protected:
  void TearDown() override {
    rank_.Step();
    other_.Step();
  }

  template <typename Result>
  static bool Refused(const Result& result) {
    const auto check = FailsWith(absl::StatusCode::kInvalidArgument, "cuda:2")
                           .Check(StatusOf(result));
    EXPECT_TRUE(check);
    return check;
  }

  const Rank rank_{1};
  const Rank other_{2};
  TransferEngine& engine_ = rank_.engine();
  Stream& own_ = *rank_.stream;
  Stream& foreign_ = *other_.stream;
};

TEST_F(WrongGpuTest, TheDeviceRefusesStreamsAndAddresses) {
  Device& device = engine_.device();
  EXPECT_TRUE(Refused(device.BorrowStream(foreign_.native_handle())));
  EXPECT_TRUE(Refused(device.Allocate(256, foreign_)));
  EXPECT_TRUE(Refused(device.SpaceOf(other_.OnDevice().data())));
}

TEST_F(WrongGpuTest, CopiesRefuseStreamsAndTensors) {
  for (const int64_t size : {int64_t{256}, int64_t{4} << 20}) {
    const Tensor host = rank_.Pinned(size);
    const Tensor here = rank_.OnDevice(size);
    const Tensor there = other_.OnDevice(size);
    std::vector<uint8_t> bytes(size);
    for (const auto& [tensor, stream] :
         {std::pair(&here, &foreign_), std::pair(&there, &own_),
          std::pair(&there, &foreign_)}) {
      const CopyRegion down = {&host.storage(), 0, &tensor->storage(), 0, 256};
      EXPECT_TRUE(Refused(engine_.Express({down}, *stream)));
      EXPECT_TRUE(Refused(engine_.Plain(down, *stream)));
      EXPECT_TRUE(Refused(engine_.Copy(host, *tensor, *stream)));
      EXPECT_TRUE(
          Refused(engine_.CopyFromHost(*tensor, bytes.data(), size, *stream)));
      EXPECT_TRUE(
          Refused(engine_.CopyToHost(bytes.data(), size, *tensor, *stream)));
    }
    EXPECT_TRUE(Refused(
        engine_.Bulk({{&host.storage(), 0, &there.storage(), 0, 256}}, {})));
  }
}

TEST_F(WrongGpuTest, ReadbackRefusesStreamsAndTensors) {
  const auto read = [&](Tensor tensor, Stream& stream) {
    NamedValues values;
    values.Add("x", std::move(tensor));
    return FutureTensors::DeviceToHost(engine_, std::move(values), stream);
  };
  for (const int64_t size : {int64_t{256}, int64_t{4} << 20}) {
    EXPECT_TRUE(Refused(read(rank_.OnDevice(size), foreign_)));
    EXPECT_TRUE(Refused(read(other_.OnDevice(size), own_)));
  }
}

TEST_F(WrongGpuTest, BatchesRefuseStreamsAndDestinations) {
  FERRY_ASSERT_OK_AND_ASSIGN(
      const auto staging,
      rank_.runtime->NewStagingFor({{"x", DType::kUInt8, {256}}}));
  const std::vector<uint8_t> bytes(256);
  const HostField field = HostField::Of("x", bytes);
  EXPECT_TRUE(Refused(staging->Upload({field}, foreign_)));
  EXPECT_TRUE(
      Refused(staging->Upload({field}, own_, {{"x", other_.OnDevice()}})));
  FERRY_EXPECT_OK(staging->Upload({field}, own_));
}

TEST_F(WrongGpuTest, SavedTensorsRefuseStreamsAndLeaveTensorsWhereTheyAre) {
  SavedTensors& policy = rank_.runtime->saved_tensors();
  EXPECT_TRUE(Refused(policy.Pack(rank_.OnDevice(), foreign_)));
  const Tensor there = other_.OnDevice(4 * kMiB);
  FERRY_ASSERT_OK_AND_ASSIGN(const SavedTensor saved, policy.Pack(there, own_));
  FERRY_ASSERT_OK(policy.Settle(own_));
  FERRY_ASSERT_OK_AND_ASSIGN(const Tensor back,
                             SavedTensors::Unpack(saved, own_));
  EXPECT_EQ(back.data(), there.data());
}

TEST_F(WrongGpuTest, BuffersRefuseStreamsAndTensors) {
  BufferRegistry& buffers = rank_.runtime->buffers();
  const MemoryBuffer::Options options = {
      .name = "b", .numel = 1024, .dtype = DType::kUInt8};
  EXPECT_TRUE(Refused(buffers.Allocate(options, foreign_)));
  FERRY_ASSERT_OK_AND_ASSIGN(const auto buffer,
                             buffers.Allocate(options, own_));
  EXPECT_TRUE(Refused(buffer->Allocate({16}, foreign_)));
  EXPECT_TRUE(Refused(buffer->Add(other_.OnDevice(), own_)));
  EXPECT_EQ(buffer->numel_in_use(), 0);
  EXPECT_TRUE(Refused(
      buffers.workspaces().GetTensor({16}, DType::kUInt8, "w", foreign_)));

  const std::vector<ParamSpec> params = {{.shape = {16}}};
  EXPECT_TRUE(Refused(
      FlatBuffer::Create(engine_, DType::kUInt8, params, {}, foreign_)));
  FERRY_ASSERT_OK_AND_ASSIGN(
      const FlatBuffer flat,
      FlatBuffer::Create(engine_, DType::kUInt8, params, {}, own_));
  EXPECT_TRUE(Refused(flat.Zero(foreign_)));
}

TEST_F(WrongGpuTest, WeightsRefuseStreamsAndTensors) {
  FERRY_ASSERT_OK_AND_ASSIGN(const auto tree, WeightTree::Create(engine_));
  FERRY_ASSERT_OK(tree->Add("there", other_.OnDevice()));
  EXPECT_TRUE(Refused(tree->Move("there", MemorySpace::kDevice, own_)));
  EXPECT_TRUE(Refused(tree->Move("there", MemorySpace::kPinned, own_)));
  FERRY_ASSERT_OK(tree->Add("w", rank_.Pinned()));
  EXPECT_TRUE(Refused(tree->Move("w", MemorySpace::kDevice, foreign_)));

  const std::vector<WeightGroup> groups = {{{"w"}}};
  EXPECT_TRUE(Refused(WeightStreamer::Create(*tree, groups, {}, foreign_)));
  FERRY_ASSERT_OK_AND_ASSIGN(const auto streamer,
                             WeightStreamer::Create(*tree, groups, {}, own_));
  EXPECT_TRUE(Refused(streamer->Acquire(0, Pass::kForward, foreign_)));
  FERRY_ASSERT_OK(streamer->Acquire(0, Pass::kForward, own_));
  EXPECT_TRUE(Refused(streamer->Release(0, foreign_)));
  FERRY_EXPECT_OK(streamer->Release(0, own_));
}

TEST_F(WrongGpuTest, TheCodecRefusesAStream) {
  const Tensor plain = rank_.OnDevice(4096);
  const Tensor primary = rank_.OnDevice(8192);
  const Tensor spill = rank_.Pinned(8192);
  EXPECT_TRUE(
      Refused(Codec().Encode({&plain.storage(), 0, 4096, DType::kUInt8},
                             primary.storage(), spill.storage(), foreign_)));
}

}  // namespace
}  // namespace ferry::testing
