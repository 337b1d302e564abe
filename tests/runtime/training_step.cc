#include "ferry/tests/runtime/training_step.h"

#include <cstdint>
#include <cstring>
#include <vector>

#include "ferry/memory/device/sim/sim_device.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {

void RunStep(TransferEngine& engine, SavedTensors& policy, Stream& stream,
             const StepShape& shape) {
  const auto compute = [&] {
    if (shape.compute_nanos == 0) return;
    static_cast<SimDevice&>(engine.device())
        .SpendStreamTime(stream, shape.compute_nanos);
  };
  const auto fill_of = [](int layer) {
    return static_cast<uint8_t>(60 + layer);
  };
  const auto numel = static_cast<int64_t>(shape.layer_bytes / 2);

  std::vector<SavedTensor> saved(shape.layers);
  for (int layer = 0; layer < shape.layers; ++layer) {
    compute();
    FERRY_ASSERT_OK_AND_ASSIGN(
        const Tensor tensor,
        engine.allocator().AllocateTensor(DType::kBFloat16, {numel}, stream));
    FERRY_ASSERT_OK(
        stream.Fill(tensor.data(), fill_of(layer), tensor.nbytes()));
    const SavedTensors::Scope scope(policy, shape.tag);
    FERRY_ASSERT_OK_AND_ASSIGN(saved[layer], policy.Pack(tensor, stream));
  }
  FERRY_ASSERT_OK(policy.Settle(stream));

  // The last element of each is kept on the device, to be read at the end.
  FERRY_ASSERT_OK_AND_ASSIGN(
      const Tensor samples,
      engine.allocator().AllocateTensor(DType::kBytes, {shape.layers}, stream));
  for (int layer = shape.layers - 1; layer >= 0; --layer) {
    FERRY_ASSERT_OK_AND_ASSIGN(const Tensor tensor,
                               SavedTensors::Unpack(saved[layer], stream));
    const RawCopy sample{samples.data() + layer,
                         tensor.data() + tensor.nbytes() - 1, 1};
    FERRY_ASSERT_OK(stream.CopyByKernel({sample}));
    compute();
    saved[layer].Reset();
  }
  std::vector<uint8_t> bytes(shape.layers);
  FERRY_ASSERT_OK(
      engine.CopyToHost(bytes.data(), bytes.size(), samples, stream));
  for (int layer = 0; layer < shape.layers; ++layer) {
    EXPECT_EQ(bytes[layer], fill_of(layer)) << "layer " << layer;
  }
}

}  // namespace ferry::testing
