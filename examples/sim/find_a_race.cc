// Finds a missing wait between a trainer's own streams, without a GPU.

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/sim/sim_device.h"
#include "ferry/memory/device_allocator.h"
#include "ferry/memory/tensor.h"
#include "gtest/gtest.h"

namespace {

using ferry::Access;

// In place of a CUDA launch, declare the bytes that the kernel touches.
absl::Status Scale(const ferry::Tensor& x, float by, ferry::Stream& stream) {
  return stream.LaunchHostKernel(
      "scale", {Access::Write(x.data(), x.nbytes())},
      [values = x.data<float>(), count = x.numel(), by] {
        for (size_t i = 0; i < count; ++i) values[i] *= by;
      });
}

absl::Status Step(ferry::Device& device, bool wait) {
  FERRY_ASSIGN_OR_RETURN(auto compute, device.CreateStream({"compute"}));
  FERRY_ASSIGN_OR_RETURN(auto reduce, device.CreateStream({"reduce"}));
  ferry::DeviceAllocator allocator;
  FERRY_ASSIGN_OR_RETURN(
      const ferry::Tensor grads,
      allocator.AllocateTensor(ferry::DType::kFloat32, {1024}, *compute));
  FERRY_RETURN_IF_ERROR(compute->Fill(grads.data(), 0, grads.nbytes()));
  if (wait) FERRY_RETURN_IF_ERROR(reduce->WaitFor(*compute));
  grads.storage().RecordStream(*reduce);
  return Scale(grads, 0.125F, *reduce);
}

TEST(Trainer, HasNoRace) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    const auto sim = ferry::SimDevice::Create({.seed = seed});
    EXPECT_EQ(Step(*sim, /*wait=*/true), absl::OkStatus());
    EXPECT_EQ(sim->SynchronizeAll(), absl::OkStatus());
    EXPECT_TRUE(sim->races().empty());
    EXPECT_TRUE(sim->leaks().empty());
  }
}

TEST(Trainer, RacesWithoutItsWait) {
  const auto sim = ferry::SimDevice::Create();
  EXPECT_EQ(Step(*sim, /*wait=*/false).message(),
            "race: \"scale\" on stream \"reduce\" writes bytes [0, 4096) of a "
            "device block of 4096 without waiting for \"fill\" on stream "
            "\"compute\", which writes them");
}

}  // namespace
