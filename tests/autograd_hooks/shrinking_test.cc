// Compression and recomputation, on every back end.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/tests/autograd_hooks/toy_trainer.h"
#include "ferry/tests/support/device_test.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

constexpr size_t kSize = 128 * kKiB;
using Tape = ToyTrainer::Tape;
using Tensors = absl::StatusOr<std::vector<Tensor>>;

class ShrinkingTest : public DeviceTest {
 protected:
  // A cheap function: its outputs are `count` copies of its input.
  RecomputeFunction Copies(ToyTrainer& toy, int count) {
    return [this, &toy, count](absl::Span<const Tensor> in,
                               Stream& stream) -> Tensors {
      ++runs_;
      std::vector<Tensor> outputs(count);
      for (Tensor& out : outputs) {
        FERRY_ASSIGN_OR_RETURN(out, toy.engine().allocator().AllocateTensor(
                                        in[0].dtype(), in[0].shape(), stream));
        FERRY_RETURN_IF_ERROR(stream.Copy({out.data(), in[0].data(), kSize}));
      }
      return outputs;
    };
  }

  // Runs `first` on `input`, declares `again` as its recipe, and saves the
  // outputs. Returns the last of them.
  Tensor Marked(ToyTrainer& toy, const Tensor& input, Tape& tape,
                const RecomputeFunction& first,
                const RecomputeFunction& again) {
    const Recipe recipe =
        ValueOrDie(toy.policy().Declare({input}, again, stream()));
    const std::vector<Tensor> outputs = ValueOrDie(first({input}, stream()));
    --runs_;
    for (size_t i = 0; i < outputs.size(); ++i) {
      FERRY_EXPECT_OK(recipe.Produces(i, outputs[i]));
      tape.push_back(
          {ValueOrDie(toy.policy().Pack(outputs[i], stream())), bytes_});
    }
    return outputs.back();
  }

  const std::shared_ptr<const Bytes> bytes_ = std::make_shared<const Bytes>(
      MakeData(DType::kBFloat16, Pattern::kGaussian, kSize));
  int runs_ = 0;
};

TEST_P(ShrinkingTest, CodedStoragesLiveOnTheDeviceAndOnTheHost) {
  ToyTrainer toy(stream(), Budget(4 * kSize, Compression::kLossless));
  Tape tape = toy.Forward(8, kSize);
  const SavedTensors::Stats stats = toy.stats();
  EXPECT_GT(stats.device_coded_bytes, 3 * kSize);
  EXPECT_GT(stats.host_coded_bytes, 0);
  EXPECT_LT(stats.device_coded_bytes + stats.host_coded_bytes, 8 * kSize * 0.8);
  toy.Backward(tape);
}

TEST_P(ShrinkingTest, NothingIsCodedUnlessAskedForAndNeeded) {
  for (const auto& options : {Budget(kSize, Compression::kOff),
                              Budget(kUnlimited, Compression::kLossless)}) {
    ToyTrainer toy(stream(), options);
    for (int step = 0; step < 3; ++step) toy.Step(4, kSize);
    EXPECT_EQ(toy.stats().codec_input_bytes, 0);
  }
}

TEST_P(ShrinkingTest, DataThatTurnsToNoiseStaysExactAndIsThenLeftRaw) {
  ToyTrainer toy(stream(), Budget(kMiB / 2, Compression::kLossless));
  const auto steps = [&](int count) {
    for (int step = 0; step < count; ++step) {
      toy.Step(8, kMiB);
      FERRY_ASSERT_OK(stream().Synchronize());
    }
  };
  toy.pattern = Pattern::kSparse;
  steps(1);
  toy.pattern = Pattern::kNoise;
  steps(8);
  const SavedTensors::Stats learned = toy.stats();
  EXPECT_GT(learned.spilled_bytes, kMiB / 2);
  steps(3);
  EXPECT_EQ(toy.stats().codec_input_bytes, learned.codec_input_bytes);
  EXPECT_LE(toy.peak_memory(), 7 * kMiB / 2);
}

TEST_P(ShrinkingTest, ARecipeKeepsItsInputAndRunsOnceForAllItsOutputs) {
  ToyTrainer toy(stream(), Budget(kUnlimited));
  Tape tape;
  Marked(toy, toy.Make(*bytes_), tape, Copies(toy, 3), Copies(toy, 3));
  EXPECT_EQ(toy.engine().allocator().stats().live_bytes, kSize);
  toy.Backward(tape);
  EXPECT_EQ(runs_, 1);
  EXPECT_EQ(toy.stats().recomputed_bytes, 3 * kSize);
  EXPECT_EQ(toy.stats().live_bytes, 0);
}

TEST_P(ShrinkingTest, ChainsOfRecipesWorkAtEveryBudget) {
  for (const size_t kept : {0, 2, 6, 40}) {
    SavedTensors::Options options =
        Budget(kept * kSize, Compression::kLossless);
    options.verify_recompute = kept == 2;
    ToyTrainer toy(stream(), options);
    for (int step = 0; step < 4; ++step) {
      Tape tape;
      Tensor x = toy.Make(*bytes_);
      for (int layer = 0; layer < 11; ++layer) {
        x = Marked(toy, x, tape, Copies(toy, 2), Copies(toy, 2));
      }
      x = Tensor();
      runs_ = 0;
      toy.Backward(tape);
      toy.Verify();
    }
    EXPECT_LE(toy.stats().peak_device_bytes, kept * kSize);
    EXPECT_EQ(toy.stats().live_bytes, 0);
    EXPECT_EQ(toy.stats().planned_steps, 3);
    // With room for everything, the plan comes to use no recipe.
    if (kept == 40) {
      EXPECT_EQ(runs_, 0);
    }
  }
}

TEST_P(ShrinkingTest, ABadRecipeIsReportedAndCanBeTriedAgain) {
  SavedTensors::Options options;
  options.verify_recompute = true;
  ToyTrainer toy(stream(), options);
  int attempt = 0;
  Tape tape;
  Marked(
      toy, toy.Make(*bytes_), tape, Copies(toy, 1),
      [&](absl::Span<const Tensor> in, Stream& stream) -> Tensors {
        if (++attempt == 1) return absl::AbortedError("no luck");
        if (attempt == 2) return std::vector<Tensor>();
        if (attempt == 3) return {{Tensor::Bytes(in[0].storage())}};
        Tensors outputs = Copies(toy, 1)(in, stream);
        if (attempt == 4) {
          FERRY_RETURN_IF_ERROR(stream.Fill((*outputs)[0].data() + 10, 0, 2));
        }
        return outputs;
      });
  const auto unpack = [&] {
    return SavedTensors::Unpack(tape[0].handle, stream());
  };
  FERRY_EXPECT_ERROR(unpack(), kAborted, "recomputing a saved tensor: no luck");
  FERRY_EXPECT_ERROR(unpack(), kFailedPrecondition, "returned 0 tensors");
  FERRY_EXPECT_ERROR(unpack(), kFailedPrecondition, "but is now bytes");
  FERRY_EXPECT_ERROR(unpack(), kDataLoss, "at element 5");
  toy.Backward(tape);
}

TEST_P(ShrinkingTest, AChangedInputIsAnErrorAndNotAWrongResult) {
  ToyTrainer toy(stream(), Budget(kUnlimited));
  const Tensor weight = toy.Make(*bytes_);
  toy.policy().RegisterResident(weight.storage());
  Tape tape;
  Marked(toy, weight, tape, Copies(toy, 1), Copies(toy, 1));
  weight.storage().MarkModified();
  FERRY_EXPECT_ERROR(SavedTensors::Unpack(tape[0].handle, stream()),
                     kFailedPrecondition, "modified before backward");
}

FERRY_INSTANTIATE_DEVICE_TESTS(ShrinkingTest);

}  // namespace
}  // namespace ferry::testing
