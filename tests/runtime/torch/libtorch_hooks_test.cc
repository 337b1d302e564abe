#include "ferry/runtime/torch/libtorch_hooks.h"

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/randn.h>

#include <cstddef>
#include <exception>
#include <memory>
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ferry::pytorch {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class LibTorchHooksTest : public ::testing::TestWithParam<size_t> {
 protected:
  at::Tensor Forward() const {
    at::Tensor x = input_.mul(2);
    for (int i = 0; i < 4; ++i) x = x.mm(weight_.t()).tanh();
    return x.sum();
  }

  at::Tensor Backward(const at::Tensor& loss) const {
    weight_.mutable_grad().reset();
    loss.backward();
    return weight_.grad();
  }

  FerrySavedCounts counts() const {
    return FerrySavedTensorsCounts(Policy(runtime_).get());
  }

  const at::Device device_ = at::hasCUDA() ? at::kCUDA : at::kCPU;
  const at::Tensor input_ = at::randn({256, 64}, device_);
  const at::Tensor weight_ = at::randn({64, 64}, device_).requires_grad_();
  const std::shared_ptr<TorchRuntime> runtime_ = TorchRuntime::Create(
      "saved_tensors { device_budget: '" + std::to_string(GetParam()) + "' }",
      device_);
};

TEST_P(LibTorchHooksTest, GradientsAreIdenticalAndTheBudgetHolds) {
  const at::Tensor expected = Backward(Forward());
  for (int step = 0; step < 3; ++step) {
    at::Tensor loss;
    {
      const SavedTensorsGuard guard(runtime_);
      loss = Forward();
    }
    EXPECT_EQ(counts().live_bytes, 5 * input_.nbytes());
    EXPECT_LE(counts().retained_bytes, GetParam());
    EXPECT_TRUE(Backward(loss).equal(expected));
    EXPECT_EQ(counts().live_bytes, 0);
  }
  EXPECT_EQ(counts().resident_hits, 3 * 3);
}

TEST_P(LibTorchHooksTest, LeavesResidentTensorsAndLaterSavesAlone) {
  at::Tensor inside;
  {
    const SavedTensorsGuard guard(runtime_, {input_});
    inside = input_.mm(weight_);
  }
  const at::Tensor outside = Forward();
  EXPECT_EQ(counts().resident_hits, 1);
  EXPECT_EQ(counts().live_bytes, 0);
}

TEST_P(LibTorchHooksTest, GuardsOfOneRuntimeKeepTheirSavesApart) {
  const auto forward = [&](int scale) {
    return input_.mul(scale).mm(weight_).sum();
  };
  const auto guarded = [&](int scale) {
    const SavedTensorsGuard guard(runtime_);
    return forward(scale);
  };
  const at::Tensor first = guarded(2);
  const at::Tensor second = guarded(3);
  EXPECT_EQ(counts().live_bytes, 2 * input_.nbytes());
  EXPECT_TRUE(Backward(second).equal(Backward(forward(3))));
  EXPECT_TRUE(Backward(first).equal(Backward(forward(2))));
}

TEST_P(LibTorchHooksTest, AnInPlaceChangeThrows) {
  const SavedTensorsGuard guard(runtime_);
  const at::Tensor a = weight_.mul(2);
  const at::Tensor loss = a.sin().sum();
  a.add_(1);
  EXPECT_THAT([&] { loss.backward(); },
              ThrowsMessage<std::exception>(HasSubstr("inplace operation")));
}

// Runs `depth` backward passes, each inside the one before, and counts them.
int NestedBackward(int depth) {
  const at::AutoGradMode with_gradients(true);
  const at::Tensor x = at::randn({4}).requires_grad_();
  int count = 0;
  x.register_hook([&](const at::Tensor& /*gradient*/) {
    count = 1 + (depth > 1 ? NestedBackward(depth - 1) : 0);
  });
  x.sin().sum().backward();
  return count;
}

// LibTorch sets up its threads once a process, for the engine that runs first.
// A GPU needs them, and so does deep nesting. This test runs before any guard.
TEST(TorchRuntimeTest, TheFirstGuardMayComeAfterABackwardPass) {
  EXPECT_EQ(NestedBackward(1), 1);
  {
    const SavedTensorsGuard guard(TorchRuntime::Create("", at::kCPU));
  }
  EXPECT_EQ(NestedBackward(70), 70);
}

TEST(TorchRuntimeTest, NamesABadDeviceOrFile) {
  EXPECT_THAT([] { TorchRuntime::Create("", at::kMeta); },
              ThrowsMessage<Error>(HasSubstr("not on \"meta\"")));
  EXPECT_THAT([] { TorchRuntime::Create("", {at::kCUDA, 99}); },
              ThrowsMessage<Error>(HasSubstr("cuda:99")));
  EXPECT_THAT([] { TorchRuntime::CreateFromFile("absent.txtpb", at::kCPU); },
              ThrowsMessage<Error>(HasSubstr("cannot read absent.txtpb")));
}

INSTANTIATE_TEST_SUITE_P(Budgets, LibTorchHooksTest,
                         ::testing::Values(0, 150'000, 1 << 30));

}  // namespace
}  // namespace ferry::pytorch
