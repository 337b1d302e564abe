#include "ferry/tools/trainer/model.h"

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::trainer {
namespace {

constexpr size_t kTables = 2;
constexpr size_t kParametersInBlock = 12;

// x += attention(norm(x)); x += mlp(norm(x)).
class Block {
 public:
  Block(Context& context, const ModelOptions& options,
        absl::Span<const Parameter> p)
      : policy_(context.policy),
        attention_norm_(context, p[0], p[1]),
        qkv_(context, p[2], p[3]),
        attention_(context, options.length, options.width / options.heads),
        attention_out_(context, p[4], p[5]),
        mlp_norm_(context, p[6], p[7]),
        mlp_in_(context, p[8], p[9]),
        gelu_(context),
        mlp_out_(context, p[10], p[11]) {}

  absl::StatusOr<Tensor> Forward(Tensor x) {
    Activation a;
    Tensor t;
    {
      // Tags name what is saved, for the config's rules and in traces.
      const SavedTensors::Scope tag(policy_, "attention");
      FERRY_ASSIGN_OR_RETURN(a, attention_norm_.Forward(x));
      FERRY_ASSIGN_OR_RETURN(t, qkv_.Forward(std::move(a)));
      FERRY_ASSIGN_OR_RETURN(a, attention_.Forward(std::move(t)));
      FERRY_ASSIGN_OR_RETURN(x, attention_out_.Forward(std::move(a), x));
    }
    const SavedTensors::Scope tag(policy_, "mlp");
    FERRY_ASSIGN_OR_RETURN(a, mlp_norm_.Forward(x));
    FERRY_ASSIGN_OR_RETURN(t, mlp_in_.Forward(std::move(a)));
    FERRY_ASSIGN_OR_RETURN(a, gelu_.Forward(std::move(t)));
    return mlp_out_.Forward(std::move(a), x);
  }

  absl::StatusOr<Tensor> Backward(Tensor dx) {
    FERRY_ASSIGN_OR_RETURN(Tensor d, mlp_out_.Backward(dx));
    FERRY_ASSIGN_OR_RETURN(d, gelu_.Backward(std::move(d)));
    FERRY_ASSIGN_OR_RETURN(d, mlp_in_.Backward(std::move(d)));
    FERRY_ASSIGN_OR_RETURN(dx, mlp_norm_.Backward(std::move(d), dx));

    FERRY_ASSIGN_OR_RETURN(d, attention_out_.Backward(dx));
    FERRY_ASSIGN_OR_RETURN(d, attention_.Backward(std::move(d)));
    FERRY_ASSIGN_OR_RETURN(d, qkv_.Backward(std::move(d)));
    return attention_norm_.Backward(std::move(d), dx);
  }

 private:
  SavedTensors& policy_;
  Norm attention_norm_;
  Linear qkv_;
  Attention attention_;
  Linear attention_out_;
  Norm mlp_norm_;
  Linear mlp_in_;
  Gelu gelu_;
  Linear mlp_out_;
};

}  // namespace

std::vector<ParamSpec> ParameterSpecs(const ModelOptions& options) {
  const int64_t width = options.width;
  std::vector<ParamSpec> specs = {{"tokens", {options.vocabulary, width}},
                                  {"positions", {options.length, width}}};
  const auto norm = [&](const std::string& name) {
    specs.push_back({name + ".gain", {width}});
    specs.push_back({name + ".bias", {width}});
  };
  const auto linear = [&](const std::string& name, int64_t in, int64_t out) {
    specs.push_back({name + ".matrix", {in, out}});
    specs.push_back({name + ".bias", {out}});
  };
  for (int64_t i = 0; i < options.layers; ++i) {
    const std::string layer = absl::StrCat("layer", i, ".");
    norm(layer + "attention_norm");
    linear(layer + "qkv", width, 3 * width);
    linear(layer + "attention_out", width, width);
    norm(layer + "mlp_norm");
    linear(layer + "mlp_in", width, 4 * width);
    linear(layer + "mlp_out", 4 * width, width);
  }
  norm("final_norm");
  return specs;
}

size_t CountWeights(absl::Span<const ParamSpec> specs) {
  size_t count = 0;
  for (const ParamSpec& spec : specs) {
    count += spec.shape[0] * (spec.shape.size() == 2 ? spec.shape[1] : 1);
  }
  return count;
}

std::vector<float> InitialValues(const ModelOptions& options, size_t index,
                                 uint64_t seed) {
  const ParamSpec spec = ParameterSpecs(options)[index];
  std::vector<float> values(CountWeights({spec}),
                            absl::EndsWith(spec.name, ".gain") ? 1 : 0);
  if (spec.shape.size() == 1) return values;

  // Weights are uniform with GPT-2's standard deviation, which is smaller for
  // projections into the residual stream.
  double bound = 0.02 * std::sqrt(3.0);
  if (absl::EndsWith(spec.name, "_out.matrix")) {
    bound /= std::sqrt(2.0 * static_cast<double>(options.layers));
  }
  std::mt19937_64 random(seed * 1'000'003 + index);
  for (float& value : values) {
    value =
        static_cast<float>(static_cast<int32_t>(random()) * 0x1p-31 * bound);
  }
  return values;
}

absl::StatusOr<Model> Model::Create(TransferEngine& engine, Ops& ops,
                                    SavedTensors& policy,
                                    const ModelOptions& options) {
  Model model(ops, policy, options);
  // The distributed optimizer's padding also gives cuBLAS aligned matrices.
  FERRY_ASSIGN_OR_RETURN(model.buffers_,
                         ParamAndGradBuffer::Create(
                             engine, ParameterSpecs(options),
                             {.param_dtype = ops.real(),
                              .grad_dtype = DType::kFloat32,
                              .buckets = {.use_distributed_optimizer = true}},
                             ops.stream()));
  const FlatBuffer& weights = model.buffers_->params();
  for (size_t i = 0; i < weights.views().size(); ++i) {
    model.parameters_.push_back(
        {weights.views()[i], model.buffers_->grads().views()[i]});
  }
  policy.RegisterResident(weights.data().storage());

  const int64_t tokens = options.batch * options.length;
  const std::vector<float> ones(tokens, 1);
  FERRY_ASSIGN_OR_RETURN(const Tensor floats,
                         ops.Empty(DType::kFloat32, {tokens}));
  FERRY_RETURN_IF_ERROR(
      engine.CopyFromHost(floats, ones.data(), floats.nbytes(), ops.stream()));
  FERRY_ASSIGN_OR_RETURN(model.ones_, ops.Empty(ops.real(), {tokens}));
  FERRY_RETURN_IF_ERROR(ops.Round(model.ones_, floats));
  FERRY_ASSIGN_OR_RETURN(model.loss_, ops.Empty(DType::kFloat32, {}));
  return model;
}

absl::Status Model::ComputeGradients(const Tensor& inputs,
                                     const Tensor& targets) {
  Context context{*ops_, *policy_, options_.recompute, ones_};
  const absl::Span<const Parameter> p = parameters_;
  const Parameter& tokens = p[0];
  const Parameter& positions = p[1];
  std::vector<Block> blocks;
  blocks.reserve(options_.layers);
  Norm final_norm(context, p[p.size() - 2], p.back());
  Unembed unembed(context, tokens);

  FERRY_ASSIGN_OR_RETURN(
      Tensor x, ops_->Embed(inputs, tokens.weights, positions.weights));
  for (int64_t i = 0; i < options_.layers; ++i) {
    const SavedTensors::Scope tag(*policy_, absl::StrCat("layer", i));
    blocks.emplace_back(context, options_,
                        p.subspan(kTables + i * kParametersInBlock));
    FERRY_ASSIGN_OR_RETURN(x, blocks.back().Forward(std::move(x)));
  }
  {
    const SavedTensors::Scope tag(*policy_, "head");
    FERRY_ASSIGN_OR_RETURN(Activation normed,
                           final_norm.Forward(std::exchange(x, {})));
    FERRY_ASSIGN_OR_RETURN(x, unembed.Forward(std::move(normed)));
  }

  // From here on, x holds the gradient instead of the activation.
  FERRY_RETURN_IF_ERROR(ops_->CrossEntropy(loss_, x, targets));
  FERRY_RETURN_IF_ERROR(buffers_->grads().Zero(ops_->stream()));
  FERRY_ASSIGN_OR_RETURN(x, unembed.Backward(std::move(x)));
  FERRY_ASSIGN_OR_RETURN(x, final_norm.Backward(std::move(x), {}));
  for (; !blocks.empty(); blocks.pop_back()) {
    FERRY_ASSIGN_OR_RETURN(x, blocks.back().Backward(std::move(x)));
  }
  return ops_->EmbedBackward(tokens.gradient, positions.gradient, x, inputs);
}

}  // namespace ferry::trainer
