#include "ferry/tools/trainer/model.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "ferry/memory/device/host/host_device.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/tensors.h"
#include "ferry/tools/trainer/optimizer.h"
#include "gtest/gtest.h"

namespace ferry::trainer {
namespace {

using ::ferry::testing::Download;
using ::ferry::testing::Upload;
using ::ferry::testing::ValueOrDie;
using Values = std::vector<float>;

// No extent is a multiple of a warp or of a tile.
constexpr ModelOptions kOdd = {.layers = 2,
                               .width = 18,
                               .heads = 3,
                               .vocabulary = 29,
                               .length = 7,
                               .batch = 3};
// Rows longer than a warp, a tile and a block of threads.
constexpr ModelOptions kWide = {.layers = 1,
                                .width = 264,
                                .heads = 4,
                                .vocabulary = 301,
                                .length = 37,
                                .batch = 8};

// The nearest value that bfloat16 holds, so that all back ends agree on it.
float Representable(double value) {
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  return std::bit_cast<float>((bits + 0x8000U) & 0xffff0000U);
}

double Dot(const Values& a, const Values& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += double{a[i]} * b[i];
  return sum;
}

Values Minus(Values a, const Values& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] -= b[i];
  return a;
}

// A model with a fixed batch, and weights large enough for every path to count.
class Bench {
 public:
  static constexpr float kLearningRate = 0.5F;

  Bench(Device& device, const ModelOptions& options)
      : specs(ParameterSpecs(options)),
        engine_(testing::MakeEngine(device)),
        stream_(ValueOrDie(device.CreateStream())),
        policy_(ValueOrDie(SavedTensors::Create(*engine_, {}))),
        buffers_(ValueOrDie(BufferRegistry::Create(*engine_, {}))),
        ops_(ValueOrDie(Ops::Create(engine_->allocator(), *stream_))),
        model_(ValueOrDie(Model::Create(*engine_, ops_, *policy_, options))),
        optimizer_(ValueOrDie(
            Optimizer::Create(*buffers_, ops_, model_, kLearningRate))),
        shape_({options.batch, options.length}) {
    std::mt19937 random(7);
    for (const ParamSpec& spec : specs) {
      const double centre = absl::EndsWith(spec.name, ".gain") ? 1 : 0;
      const double bound =
          spec.shape.size() == 1 ? 0.3 : 1.5 / std::sqrt(options.width);
      for (float& value : weights.emplace_back(CountWeights({spec}))) {
        value = Representable(centre + bound * (random() * 0x1p-31 - 1));
      }
      Set(weights.size() - 1, weights.back());
    }
    for (int64_t i = 0; i < options.batch * options.length; ++i) {
      inputs_.push_back(static_cast<int32_t>(random() % options.vocabulary));
      targets_.push_back(static_cast<int64_t>(random() % options.vocabulary));
    }
  }

  void Set(size_t index, const Values& values) {
    FERRY_EXPECT_OK(optimizer_.SetWeights(*engine_, index, values));
  }

  double Loss() {
    FERRY_EXPECT_OK(model_.ComputeGradients(
        Upload(*engine_, *stream_, inputs_, DType::kInt32, shape_),
        Upload(*engine_, *stream_, targets_, DType::kInt64, shape_)));
    return Read(model_.loss())[0];
  }

  // With other values for one parameter.
  double LossWith(size_t index, const Values& values) {
    Set(index, values);
    const double loss = Loss();
    Set(index, weights[index]);
    return loss;
  }

  std::vector<Values> Gradients() {
    Loss();
    std::vector<Values> all;
    for (const Parameter& p : model_.parameters()) {
      all.push_back(Read(p.gradient));
    }
    return all;
  }

  // Returns the gradient's norm.
  double Update() {
    FERRY_EXPECT_OK(optimizer_.Update());
    return Read(optimizer_.gradient_norm())[0];
  }

  Values Weights(size_t index) {
    return Read(model_.parameters()[index].weights);
  }

  const std::vector<ParamSpec> specs;
  std::vector<Values> weights;

 private:
  Values Read(const Tensor& x) {
    if (x.dtype() == DType::kFloat32) {
      return Download<float>(*engine_, *stream_, x);
    }
    Values values;
    for (const uint32_t bits : Download<uint16_t>(*engine_, *stream_, x)) {
      values.push_back(std::bit_cast<float>(bits << 16));
    }
    return values;
  }

  std::shared_ptr<TransferEngine> engine_;
  std::shared_ptr<Stream> stream_;
  std::unique_ptr<SavedTensors> policy_;
  std::unique_ptr<BufferRegistry> buffers_;
  Ops ops_;
  Model model_;
  Optimizer optimizer_;
  Dims shape_;
  std::vector<int32_t> inputs_;
  std::vector<int64_t> targets_;
};

class ModelTest : public testing::DeviceTest {
 protected:
  bool on_gpu() const { return device().kind() == DeviceKind::kCuda; }
};

TEST(ModelSizeTest, Gpt2SmallHasItsPublishedParameterCount) {
  EXPECT_EQ(CountWeights(ParameterSpecs({.layers = 12,
                                         .width = 768,
                                         .heads = 12,
                                         .vocabulary = 50257,
                                         .length = 1024})),
            124'439'808);
}

TEST_P(ModelTest, SingleGradientsMatchFiniteDifferences) {
  if (device().kind() != DeviceKind::kHost) GTEST_SKIP() << "needs float32";
  Bench bench(device(), kOdd);
  const std::vector<Values> gradients = bench.Gradients();
  std::mt19937 random(1);
  constexpr float kStep = 1.0F / 256;
  for (size_t p = 0; p < gradients.size(); ++p) {
    for (int sample = 0; sample < 4; ++sample) {
      const size_t i = random() % gradients[p].size();
      Values up = bench.weights[p];
      Values down = up;
      up[i] += kStep;
      down[i] -= kStep;
      const double slope =
          (bench.LossWith(p, up) - bench.LossWith(p, down)) / (2 * kStep);
      EXPECT_NEAR(gradients[p][i], slope, 1.5e-4 + 0.003 * std::abs(slope))
          << bench.specs[p].name << "[" << i << "]";
    }
  }
}

// One weight moves the loss by less than bfloat16's noise; a whole tensor,
// moved along its gradient, by much more.
TEST_P(ModelTest, LossChangesAlongEachGradientAsItPredicts) {
  Bench bench(device(), on_gpu() ? kWide : kOdd);
  const std::vector<Values> gradients = bench.Gradients();
  for (size_t p = 0; p < gradients.size(); ++p) {
    const Values& gradient = gradients[p];
    const double step = (on_gpu() ? 0.02 : 0.002) / Dot(gradient, gradient);
    Values up = bench.weights[p];
    Values down = up;
    for (size_t i = 0; i < up.size(); ++i) {
      up[i] = Representable(up[i] + step * gradient[i]);
      down[i] = Representable(down[i] - step * gradient[i]);
    }
    const double predicted = Dot(gradient, Minus(up, down));
    const double measured = bench.LossWith(p, up) - bench.LossWith(p, down);
    EXPECT_NEAR(measured / predicted, 1, on_gpu() ? 0.05 : 0.01)
        << bench.specs[p].name;
  }
}

TEST_P(ModelTest, GpuGradientsMatchTheHosts) {
  if (!on_gpu()) GTEST_SKIP() << "compares a GPU with the host";
  for (const ModelOptions& options : {kOdd, kWide}) {
    Bench gpu(device(), options);
    Bench host(*CreateHostDevice(), options);
    EXPECT_NEAR(gpu.Loss(), host.Loss(), 0.01);
    const std::vector<Values> found = gpu.Gradients();
    const std::vector<Values> expected = host.Gradients();
    for (size_t p = 0; p < found.size(); ++p) {
      const Values error = Minus(found[p], expected[p]);
      EXPECT_LT(std::sqrt(Dot(error, error) / Dot(expected[p], expected[p])),
                0.03)
          << gpu.specs[p].name << " at width " << options.width;
    }
  }
}

TEST_P(ModelTest, AttentionIgnoresLaterTokens) {
  const auto engine = testing::MakeEngine(device());
  Ops ops = ValueOrDie(Ops::Create(engine->allocator(), stream()));
  const auto policy = ValueOrDie(SavedTensors::Create(*engine, {}));
  const Tensor unused;
  Context context{ops, *policy, false, unused};
  constexpr int64_t kLength = 5;
  constexpr int64_t kRows = 2 * kLength;
  const auto attend = [&](const Values& values) {
    const Tensor qkv = ValueOrDie(ops.Empty(ops.real(), {kRows, 24}));
    FERRY_EXPECT_OK(
        ops.Round(qkv, Upload(*engine, stream(), values, DType::kFloat32)));
    Attention attention(context, kLength, 4);
    return Download(*engine, stream(),
                    ValueOrDie(attention.Forward(qkv)).tensor);
  };
  Values values(kRows * 24);
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(i * 1.0F);
  const std::vector<uint8_t> before = attend(values);
  // Position 2 of sequence 1 is row 5; its later positions are rows 7 and 9.
  for (int i = 0; i < 24; ++i) values[5 * 24 + i] += 1;
  const std::vector<uint8_t> after = attend(values);
  const size_t row_bytes = before.size() / kRows;
  for (size_t row = 0; row < kRows; ++row) {
    const uint8_t* first = &before[row * row_bytes];
    EXPECT_EQ(std::equal(first, first + row_bytes, &after[row * row_bytes]),
              row < 5 || row % 2 == 0)
        << "row " << row;
  }
}

TEST_P(ModelTest, UpdatesFollowAdamWWithClippingAndWarmUp) {
  Bench bench(device(), kOdd);
  // A matrix, which decays, and a gain, which does not.
  const std::vector<size_t> checked = {4, 2};
  struct State {
    double weight, mean, variance;
  };
  std::vector<std::vector<State>> states(bench.specs.size());
  for (const size_t p : checked) {
    for (const float weight : bench.weights[p]) states[p].push_back({weight});
  }
  for (int step = 1; step <= 3; ++step) {
    const std::vector<Values> gradients = bench.Gradients();
    double norm = 0;
    for (const Values& gradient : gradients) norm += Dot(gradient, gradient);
    norm = std::sqrt(norm);
    ASSERT_GT(norm, 1) << "clipping is not exercised";
    EXPECT_NEAR(bench.Update(), norm, 1e-5 * norm);

    const double rate = Bench::kLearningRate * step / 20.0;
    for (const size_t p : checked) {
      const Values found = bench.Weights(p);
      for (size_t i = 0; i < found.size(); ++i) {
        State& s = states[p][i];
        const double gradient = gradients[p][i] / norm;
        s.mean = 0.9 * s.mean + 0.1 * gradient;
        s.variance = 0.95 * s.variance + 0.05 * gradient * gradient;
        s.weight *= 1 - rate * (p == 4 ? 0.1 : 0);
        s.weight -= rate * s.mean / (1 - std::pow(0.9, step)) /
                    (std::sqrt(s.variance / (1 - std::pow(0.95, step))) + 1e-8);
        ASSERT_NEAR(found[i], s.weight,
                    1e-5 + (on_gpu() ? std::abs(s.weight) / 256 : 0))
            << bench.specs[p].name << "[" << i << "] at step " << step;
      }
    }
  }
}

FERRY_INSTANTIATE_DEVICE_TESTS(ModelTest);

}  // namespace
}  // namespace ferry::trainer
