#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "ferry/memory/buffers/buffer_registry.h"
#include "ferry/memory/buffers/param_and_grad_buffer.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using Ints = std::vector<int32_t>;

class BuffersTest : public DeviceTest {
 protected:
  std::unique_ptr<MemoryBuffer> NewBuffer(
      const MemoryBuffer::Options& options) {
    return ValueOrDie(MemoryBuffer::Create(*engine_, options, stream()));
  }
  Tensor OnDevice(const Ints& values) {
    return Upload(*engine_, stream(), values, DType::kInt32);
  }
  Ints Read(const Tensor& tensor) {
    return Download<int32_t>(*engine_, stream(), tensor);
  }
  Ints Read(const BufferView& view) { return Read(ValueOrDie(view.tensor())); }

  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
};

TEST_P(BuffersTest, AddsFromAnyMemoryToEitherSpace) {
  for (const MemorySpace space : {MemorySpace::kDevice, MemorySpace::kPinned}) {
    const auto buffer =
        NewBuffer({.numel = 8, .dtype = DType::kInt32, .space = space});
    EXPECT_FALSE(buffer->is_in_use());
    const Tensor transposed = ValueOrDie(Tensor::View(
        OnDevice({1, 2, 3, 4}).storage(),
        ValueOrDie(Layout::Strided(DType::kInt32, {2, 2}, {1, 2}))));
    FERRY_ASSERT_OK_AND_ASSIGN(const BufferView first,
                               buffer->Add(transposed, stream()));
    Ints host = {5, 6};
    FERRY_ASSERT_OK(buffer->Add(
        ValueOrDie(Tensor::View(Storage::WrapPageable(host.data(), 8),
                                DType::kInt32, {2})),
        stream()));
    host = {0, 0};
    EXPECT_EQ(first.tensor()->layout().ToString(), "int32[2, 2]");
    EXPECT_EQ(first.tensor()->space(), space);
    EXPECT_EQ(buffer->numel_in_use(), 6);
    EXPECT_EQ(Read(ValueOrDie(buffer->GetData())), (Ints{1, 3, 2, 4, 5, 6}));
  }
}

TEST_P(BuffersTest, AlignsAMatrixAfterThreeValues) {
  for (const size_t alignment : {0, 16, 256, 4096}) {
    const auto buffer = NewBuffer(
        {.numel = 4096, .dtype = DType::kBFloat16, .alignment = alignment});
    FERRY_ASSERT_OK(buffer->Allocate({3}, stream()));
    const Tensor matrix =
        ValueOrDie(ValueOrDie(buffer->Allocate({8, 8}, stream())).tensor());
    EXPECT_EQ(matrix.data() - buffer->data().data(),
              alignment == 0 ? 6 : alignment);
    if (alignment != 0) {
      EXPECT_EQ(reinterpret_cast<uintptr_t>(matrix.data()) % alignment, 0);
    }
  }
}

TEST_P(BuffersTest, AFailedAddTakesNothing) {
  const auto buffer =
      NewBuffer({.name = "b", .numel = 4, .dtype = DType::kInt32});
  FERRY_ASSERT_OK(buffer->Add(OnDevice({1}), stream()));
  FERRY_EXPECT_ERROR(buffer->Add(OnDevice({1, 2, 3, 4}), stream()),
                     kResourceExhausted, "\"b\" has 3 of its 4 elements left");
  FERRY_EXPECT_ERROR(buffer->Add(Upload(*engine_, stream(), Ints{1}), stream()),
                     kInvalidArgument, "holds int32");
  FERRY_EXPECT_ERROR(buffer->Allocate({-1}, stream()), kInvalidArgument,
                     "\"b\"");
  Ints host = {1, 2, 3};
  const Tensor gapped = ValueOrDie(
      Tensor::View(Storage::WrapPageable(host.data(), 12),
                   ValueOrDie(Layout::Strided(DType::kInt32, {2}, {2}))));
  FERRY_EXPECT_ERROR(buffer->Add(gapped, stream()), kInvalidArgument,
                     "not contiguous");
  EXPECT_EQ(buffer->stats().high_water_bytes, 4);
  EXPECT_EQ(buffer->stats().allocations, 1);
  FERRY_ASSERT_OK(buffer->Add(OnDevice({2, 3, 4}), stream()));
  FERRY_EXPECT_OK(buffer->Allocate({0, 5}, stream()));
  EXPECT_EQ(Read(buffer->data()), (Ints{1, 2, 3, 4}));
}

TEST_P(BuffersTest, DetectsStaleViewsAndLetsOthersOutliveTheBuffer) {
  auto buffer = NewBuffer({.name = "b", .numel = 2, .dtype = DType::kInt32});
  const BufferView old = ValueOrDie(buffer->Add(OnDevice({1, 2}), stream()));
  FERRY_ASSERT_OK(buffer->Reset());
  const BufferView fresh = ValueOrDie(buffer->Add(OnDevice({3}), stream()));
  buffer.reset();
  EXPECT_TRUE(old.stale());
  FERRY_EXPECT_ERROR(old.tensor(), kFailedPrecondition, "\"b\" is stale");
  EXPECT_EQ(Read(fresh), Ints{3});
}

TEST_P(BuffersTest, ReuseWaitsForASlowReader) {
  const auto buffer = NewBuffer({.numel = 2, .dtype = DType::kInt32});
  const Tensor seen = OnDevice({0, 0});
  const Tensor next = OnDevice({3, 4});
  FERRY_ASSERT_OK(buffer->Add(OnDevice({1, 2}), stream()));
  const auto reader = NewStream();
  FERRY_ASSERT_OK(buffer->RecordStream(*reader));
  FERRY_ASSERT_OK(reader->WaitFor(stream()));
  Delay(*reader);
  FERRY_ASSERT_OK(reader->Copy({seen.data(), buffer->data().data(), 8}));
  FERRY_ASSERT_OK(buffer->Reset());
  FERRY_ASSERT_OK(buffer->Add(next, stream()));
  EXPECT_EQ(Read(seen), (Ints{1, 2}));
}

TEST_P(BuffersTest, TracksUsageAndTheHighWaterMark) {
  FERRY_EXPECT_ERROR(NewBuffer({.numel = 1})->AverageUsage(),
                     kFailedPrecondition, "track_usage");
  const auto buffer = NewBuffer({.numel = 100, .track_usage = true});
  FERRY_EXPECT_ERROR(buffer->AverageUsage(), kFailedPrecondition, "yet");
  for (const int64_t numel : {80, 20}) {
    FERRY_ASSERT_OK(buffer->Reset());
    FERRY_ASSERT_OK(buffer->Allocate({numel}, stream()));
    FERRY_ASSERT_OK(buffer->GetData());
  }
  EXPECT_DOUBLE_EQ(ValueOrDie(buffer->AverageUsage()), 0.5);
  const MemoryBuffer::Stats stats = buffer->stats();
  EXPECT_EQ(stats.high_water_bytes, 320);
  EXPECT_EQ(stats.in_use_bytes, 80);
  EXPECT_EQ(stats.resets, 2);
}

TEST_P(BuffersTest, RingSkipsNoBufferAfterARefusal) {
  FERRY_ASSERT_OK_AND_ASSIGN(
      const auto ring, RingMemBuffer::Create(
                           *engine_, {{.name = "r", .numel = 4}, 3}, stream()));
  for (const auto& buffer : ring->buffers()) {
    ASSERT_EQ(ValueOrDie(ring->GetNextBuffer()), buffer);
    FERRY_ASSERT_OK(buffer->Allocate({1}, stream()));
  }
  FERRY_ASSERT_OK(ring->buffers()[1]->Reset());
  for (int attempt = 0; attempt < 2; ++attempt) {
    FERRY_EXPECT_ERROR(ring->GetNextBuffer(), kFailedPrecondition,
                       "\"r 0\" is already in use");
  }
  FERRY_ASSERT_OK(ring->buffers()[0]->Reset());
  EXPECT_EQ(ValueOrDie(ring->GetNextBuffer()), ring->buffers()[0]);
}

TEST_P(BuffersTest, RegistryFindsWhatWasDeclared) {
  const BufferRegistry::Options options = {
      .buffers = {{.name = "a", .numel = 4, .dtype = DType::kInt32}},
      .rings = {{{.name = "r", .numel = 2, .space = MemorySpace::kPinned}, 3}}};
  EXPECT_EQ(ValueOrDie(BufferRegistry::Measure(options)).pinned_bytes, 24);
  FERRY_ASSERT_OK_AND_ASSIGN(auto registry,
                             BufferRegistry::Create(*engine_, options));
  EXPECT_EQ(registry->stats().device_bytes, 16);
  EXPECT_EQ(registry->stats().pinned_bytes, 24);
  EXPECT_EQ(ValueOrDie(registry->Get("r 2")),
            ValueOrDie(registry->GetRing("r"))->buffers()[2]);
  FERRY_EXPECT_ERROR(registry->Get("b"), kNotFound, R"("a", "r 0")");
  FERRY_EXPECT_ERROR(registry->Allocate({.name = "r 1", .numel = 1}, stream()),
                     kAlreadyExists, "r 1");
  FERRY_EXPECT_ERROR(registry->Remove("r 1"), kFailedPrecondition, "ring");
  FERRY_ASSERT_OK(registry->Remove("r"));
  FERRY_ASSERT_OK(registry->Allocate({.name = "r 1", .numel = 1}, stream()));
  FERRY_EXPECT_ERROR(
      registry->AllocateRing({{.name = "r", .numel = 1}, 2}, stream()),
      kAlreadyExists, "r 1");
  EXPECT_EQ(registry->stats().buffers.size(), 2);

  const auto buffer = ValueOrDie(registry->Get("a"));
  registry.reset();
  EXPECT_EQ(Read(ValueOrDie(buffer->Add(OnDevice({7}), stream()))), Ints{7});
}

TEST(BufferOptionsTest, RefusesNonsense) {
  const auto measure = [](const MemoryBuffer::Options& buffer, size_t count) {
    return BufferRegistry::Measure({.rings = {{buffer, count}}});
  };
  FERRY_EXPECT_ERROR(measure({.name = "a"}, 1), kInvalidArgument, "numel is 0");
  FERRY_EXPECT_ERROR(measure({.numel = 1}, 1), kInvalidArgument, "no name");
  FERRY_EXPECT_ERROR(measure({.name = "a", .numel = 1, .alignment = 48}, 1),
                     kInvalidArgument, "power of two");
  FERRY_EXPECT_ERROR(
      measure({.name = "a", .numel = 1, .space = MemorySpace::kPageable}, 1),
      kInvalidArgument, "pageable");
  FERRY_EXPECT_ERROR(measure({.name = "a", .numel = SIZE_MAX / 2}, 1),
                     kInvalidArgument, "exceed");
  FERRY_EXPECT_ERROR(measure({.name = "a", .numel = size_t{1} << 47}, 4096),
                     kInvalidArgument, "exceed");
  FERRY_EXPECT_ERROR(measure({.name = "a", .numel = 1}, SIZE_MAX),
                     kInvalidArgument, "num_buffers");
}

TEST_P(BuffersTest, WorkspacesGrowUnlessFrozen) {
  const auto workspaces = ValueOrDie(GlobalMemoryBuffer::Create(*engine_));
  const auto get = [&](int64_t rows, DType dtype = DType::kFloat32) {
    return workspaces->GetTensor({rows, 2}, dtype, "w", stream());
  };
  const Tensor first = ValueOrDie(get(8));
  EXPECT_EQ(ValueOrDie(get(3)).data(), first.data());
  EXPECT_EQ(ValueOrDie(get(0)).numel(), 0);
  EXPECT_NE(ValueOrDie(get(3, DType::kInt32)).data(), first.data());
  workspaces->Freeze();
  FERRY_EXPECT_ERROR(get(9), kFailedPrecondition, "frozen");
  EXPECT_EQ(ValueOrDie(get(8)).data(), first.data());
  workspaces->Unfreeze();
  EXPECT_NE(ValueOrDie(get(9)).data(), first.data());
  EXPECT_EQ(workspaces->stats().bytes, 72 + 24);
  EXPECT_EQ(workspaces->stats().allocations, 3);
}

TEST_P(BuffersTest, FlatViewsBucketsAndShardsShareTheBytes) {
  const std::vector<ParamSpec> specs = {{"a", {2, 40}}, {"b", {2}}};
  FERRY_ASSERT_OK_AND_ASSIGN(
      const auto flat, ParamAndGradBuffer::Create(
                           *engine_, specs,
                           {.grad_dtype = DType::kInt32,
                            .buckets = {.data_parallel_size = 2,
                                        .bucket_size = 1,
                                        .use_distributed_optimizer = true}},
                           stream()));
  const FlatBuffer& grads = flat->grads();
  EXPECT_EQ(flat->params().views()[0].layout().ToString(), "bfloat16[2, 40]");
  EXPECT_EQ(grads.views()[0].data(), grads.buckets()[1].data());
  FERRY_ASSERT_OK(engine_->Copy(grads.views()[1], OnDevice({5, 6}), stream()));
  Ints expected(64);
  expected[0] = 5;
  expected[1] = 6;
  EXPECT_EQ(Read(ValueOrDie(grads.Shard(0, 0))), expected);
  EXPECT_EQ(ValueOrDie(grads.Shard(1, 1)).offset(), (128 + 64) * 4);
  FERRY_EXPECT_ERROR(grads.Shard(0, 2), kOutOfRange, "2 ranks");
  FERRY_ASSERT_OK(grads.Zero(stream()));
  EXPECT_EQ(Read(grads.data()), Ints(256));

  const FlatBuffer unpadded = ValueOrDie(
      FlatBuffer::Create(*engine_, DType::kInt32, specs, {}, stream()));
  FERRY_EXPECT_ERROR(unpadded.Shard(0, 0), kFailedPrecondition, "not padded");
}

FERRY_INSTANTIATE_DEVICE_TESTS(BuffersTest);

}  // namespace
}  // namespace ferry::testing
