#include <cstddef>
#include <memory>

#include "ferry/memory/codec/codec.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/tests/memory/codec/samples.h"
#include "ferry/tests/support/sim_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr size_t kSize = 8192;

// Half of the coded data spills.
class CodecSimTest : public SimTest {
 protected:
  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
  Bytes plain_ = MakeData(kBf16, Pattern::kGaussian, kSize);
  Tensor tensor_ = Upload(*engine_, stream(), plain_, kBf16);
  PlainRange range_ = PlainRange::Of(tensor_);
  Storage primary_ = ValueOrDie(engine_->allocator().Allocate(2800, stream()));
  Storage spill_ = ValueOrDie(
      engine_->pinned_pool().Allocate(SpillSize(kBf16, kSize, 2800)));
  Codec codec_;
};

TEST_F(CodecSimTest, TheHostNeverWaits) {
  const auto waits = sim()->counters().forced_waits;
  Delay(stream());
  FERRY_ASSERT_OK(codec_.Encode(range_, primary_, spill_, stream()));
  FERRY_ASSERT_OK(Codec::Decode(range_, primary_, spill_, stream()));
  EXPECT_EQ(sim()->counters().forced_waits, waits);
  FERRY_ASSERT_OK(stream().Synchronize());
}

TEST_F(CodecSimTest, UnorderedUsesAreFoundAsRaces) {
  const std::shared_ptr<Stream> other = NewStream();
  FERRY_ASSERT_OK(stream().Synchronize());
  Delay(stream());
  FERRY_ASSERT_OK(codec_.Encode(range_, primary_, spill_, stream()));
  EXPECT_FALSE(Codec::ReadCodedSize(spill_).ok());
  EXPECT_FALSE(other->Fill(tensor_.data(), 0, 1).ok());
  EXPECT_FALSE(Codec::Decode(range_, primary_, spill_, *other).ok());
  FERRY_ASSERT_OK(stream().Synchronize());

  Delay(stream());
  FERRY_ASSERT_OK(Codec::Decode(range_, primary_, spill_, stream()));
  EXPECT_FALSE(other->Fill(primary_.data() + 2799, 0, 1).ok());
  EXPECT_FALSE(other->Fill(spill_.data() + spill_.size() - 1, 0, 1).ok());
  EXPECT_GE(sim()->TakeRaces().size(), 5);
  FERRY_ASSERT_OK(stream().Synchronize());
}

TEST_F(CodecSimTest, DecodingWithoutANeededSpillFailsTheDevice) {
  AllowDeviceFailure();
  FERRY_ASSERT_OK(codec_.Encode(range_, primary_, spill_, stream()));
  Delay(stream());
  FERRY_ASSERT_OK(Codec::Decode(range_, primary_, Storage(), stream()));
  stream().Synchronize().IgnoreError();
  FERRY_EXPECT_ERROR(device().health(), kDataLoss, "pass the spill");
}

}  // namespace
}  // namespace ferry::testing
