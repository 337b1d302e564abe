// The calls for buffers and weights that the Python package's tests do not
// make.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ferry/runtime/c_api/buffers.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/c_api/residency.h"
#include "ferry/runtime/runtime.h"
#include "ferry/tests/support/sim_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using Bytes = std::vector<uint8_t>;
using c_api::ToStatus;

class CApiWeightsTest : public SimTest {
 protected:
  FerryTensor OnDevice(const Bytes& bytes) {
    return {Upload(runtime_.runtime->engine(), stream(), bytes)};
  }

  // Reads, and destroys, the tensor that the last call gave.
  Bytes ReadOutput() {
    const std::unique_ptr<FerryTensor> owner(out_);
    return Download(runtime_.runtime->engine(), stream(), owner->tensor);
  }

  FerryRuntime runtime_ = {
      ValueOrDie(Runtime::Create("", {.device = shared_device()}))};
  FerryStream stream_ = {stream().shared_from_this()};
  FerryTensor* out_ = nullptr;
};

TEST_F(CApiWeightsTest, AViewOfABufferGoesStale) {
  FerryBufferOptions options = {"b", 4, FERRY_BYTES,
                                static_cast<FerrySpace>(3)};
  FerryBuffer* buffer = nullptr;
  const auto create = [&] {
    return ToStatus(
        FerryBufferCreate(&runtime_, &options, true, &stream_, &buffer));
  };
  FERRY_EXPECT_ERROR(create(), kInvalidArgument, "FerrySpace");
  options.space = FERRY_DEVICE;
  FERRY_ASSERT_OK(create());
  const FerryTensor source = OnDevice({1, 2});
  FerryBufferView* view = nullptr;
  FERRY_ASSERT_OK(ToStatus(FerryBufferAdd(buffer, &source, &stream_, &view)));
  FERRY_ASSERT_OK(ToStatus(FerryBufferViewTensor(view, &out_)));
  EXPECT_EQ(ReadOutput(), (Bytes{1, 2}));
  FERRY_ASSERT_OK(ToStatus(FerryBufferReset(buffer)));
  FerryBufferDestroy(buffer);
  FERRY_EXPECT_ERROR(ToStatus(FerryBufferViewTensor(view, &out_)),
                     kFailedPrecondition, "stale");
  FerryBufferViewDestroy(view);
}

TEST_F(CApiWeightsTest, ACompositeIsMovedStreamedReplacedAndFreed) {
  FerryWeightTree* tree = FerryWeightTreeCreate(&runtime_);
  const FerryTensor data = OnDevice({1, 2});
  const FerryTensor scale = OnDevice({3});
  const std::vector<FerryWeightPart> parts = {
      {"data", &data}, {"scale", &scale}, {"", &data}};
  FERRY_ASSERT_OK(
      ToStatus(FerryWeightTreeAdd(tree, "m.q", parts.data(), 2, false)));
  FERRY_ASSERT_OK(ToStatus(FerryWeightTreeAdd(tree, "b", &parts[2], 1, true)));
  FerryString* names = nullptr;
  FERRY_ASSERT_OK(ToStatus(FerryWeightTreeList(tree, "", &names)));
  EXPECT_EQ(names->text, std::string("b\0m.q\0", 6));
  FerryStringDestroy(names);

  Delay(stream());
  FERRY_ASSERT_OK(
      ToStatus(FerryWeightTreeMove(tree, "m", FERRY_PINNED, &stream_, false)));
  FERRY_ASSERT_OK(ToStatus(FerryWeightTreeSynchronize(tree)));
  FERRY_ASSERT_OK(ToStatus(FerryWeightTreeGet(tree, "b", "", &out_)));
  EXPECT_EQ(*out_->tensor.data<uint8_t>(), 1);
  FerryTensorDestroy(out_);
  FERRY_EXPECT_ERROR(ToStatus(FerryWeightTreeGetResident(tree, "b", "", &out_)),
                     kFailedPrecondition, "not resident");

  const char* path = "m";
  const FerryWeightGroup group = {&path, 1};
  FerryWeightStreamer* streamer = nullptr;
  const auto create = [&](const char* budget) {
    return ToStatus(FerryWeightStreamerCreate(&runtime_, tree, &group, 1,
                                              budget, &stream_, &streamer));
  };
  FERRY_EXPECT_ERROR(create("1,5GB"), kInvalidArgument, "device_budget");
  FERRY_ASSERT_OK(create("1KiB"));
  FERRY_ASSERT_OK(
      ToStatus(FerryWeightStreamerAcquire(streamer, 0, false, &stream_)));
  FERRY_ASSERT_OK(
      ToStatus(FerryWeightStreamerGet(streamer, "m.q", "scale", &out_)));
  EXPECT_EQ(ReadOutput(), Bytes{3});
  FerryWeightStreamerDestroy(streamer);

  FERRY_ASSERT_OK(ToStatus(FerryWeightTreeZero(tree, "b")));
  FERRY_ASSERT_OK(ToStatus(FerryWeightTreeFree(tree, "m")));
  FERRY_EXPECT_ERROR(ToStatus(FerryWeightTreeGet(tree, "m.q", "data", &out_)),
                     kFailedPrecondition, "freed");
  FERRY_ASSERT_OK(ToStatus(FerryWeightTreeReplace(tree, "m.q", &parts[2], 1)));
  FERRY_ASSERT_OK(ToStatus(FerryWeightTreeGet(tree, "m.q", "", &out_)));
  EXPECT_EQ(ReadOutput(), (Bytes{1, 2}));
  FerryWeightTreeDestroy(tree);
}

TEST_F(CApiWeightsTest, WeightsOutliveTheWorkOfARecordedStream) {
  FerryWeightTree* tree = FerryWeightTreeCreate(&runtime_);
  FerryStream reader = {NewStream()};
  {
    const FerryTensor weight = OnDevice({1});
    const FerryWeightPart part = {"", &weight};
    FERRY_ASSERT_OK(ToStatus(FerryWeightTreeAdd(tree, "w", &part, 1, false)));
    FERRY_ASSERT_OK(reader.stream->WaitFor(stream()));
    FERRY_ASSERT_OK(ToStatus(FerryWeightTreeRecordStream(tree, "w", &reader)));
    Delay(*reader.stream);
    FERRY_ASSERT_OK(reader.stream->Fill(weight.tensor.data(), 0, 1));
  }
  FerryWeightTreeDestroy(tree);
  EXPECT_TRUE(sim()->races().empty());
}

TEST_F(CApiWeightsTest, ABufferIsReusedAfterTheWorkOfARecordedStream) {
  const FerryBufferOptions options = {"b", 1, FERRY_BYTES, FERRY_DEVICE};
  FerryBuffer* buffer = nullptr;
  FERRY_ASSERT_OK(ToStatus(
      FerryBufferCreate(&runtime_, &options, false, &stream_, &buffer)));
  const std::unique_ptr<FerryTensor> data(FerryBufferData(buffer));
  FerryStream other = {NewStream()};
  for (FerryStream* user : {&other, &stream_}) {
    FERRY_ASSERT_OK(ToStatus(FerryBufferRecordStream(buffer, user)));
    Delay(*user->stream);
    FERRY_EXPECT_OK(user->stream->Fill(data->tensor.data(), 0, 1));
    FERRY_ASSERT_OK(ToStatus(FerryBufferReset(buffer)));
  }
  FerryBufferDestroy(buffer);
}

}  // namespace
}  // namespace ferry::testing
