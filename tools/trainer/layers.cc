#include "ferry/tools/trainer/layers.h"

#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"

// NOLINTBEGIN(performance-unnecessary-value-param): by value, to be dropped.
namespace ferry::trainer {
namespace {

absl::Status Save(Context& context, const Tensor& x, SavedTensor& saved) {
  FERRY_ASSIGN_OR_RETURN(saved, context.policy.Pack(x, context.ops.stream()));
  return absl::OkStatus();
}

// Unpacks `saved` for the last time.
absl::StatusOr<Tensor> Take(Context& context, SavedTensor& saved) {
  return SavedTensors::Unpack(std::exchange(saved, {}), context.ops.stream());
}

// Declares `y` to be `function(inputs)`, so that Ferry may keep the inputs and
// recompute y in backward.
template <typename Function>
absl::StatusOr<Activation> Recomputable(Context& context, Tensor y,
                                        absl::Span<const Savable> inputs,
                                        Function function) {
  if (!context.recompute) return Activation{std::move(y)};
  const auto again = [function](
                         absl::Span<const Tensor> saved,
                         Stream&) -> absl::StatusOr<std::vector<Tensor>> {
    FERRY_ASSIGN_OR_RETURN(Tensor result, function(saved));
    return std::vector<Tensor>{std::move(result)};
  };
  FERRY_ASSIGN_OR_RETURN(
      Recipe recipe,
      context.policy.Declare(inputs, again, context.ops.stream()));
  FERRY_RETURN_IF_ERROR(recipe.Produces(0, y));
  return Activation{std::move(y), std::move(recipe)};
}

}  // namespace

absl::StatusOr<Activation> Norm::Forward(const Tensor& x) {
  Ops& ops = context_.ops;
  FERRY_RETURN_IF_ERROR(Save(context_, x, x_));
  FERRY_ASSIGN_OR_RETURN(Tensor y, ops.Norm(x, gain_.weights, bias_.weights));
  return Recomputable(context_, std::move(y), {x, gain_.weights, bias_.weights},
                      [&ops](absl::Span<const Tensor> in) {
                        return ops.Norm(in[0], in[1], in[2]);
                      });
}

absl::StatusOr<Tensor> Norm::Backward(Tensor dy, const Tensor& d_skip) {
  Ops& ops = context_.ops;
  FERRY_RETURN_IF_ERROR(ops.AddMatmul(bias_.gradient, context_.ones, dy));
  FERRY_ASSIGN_OR_RETURN(const Tensor x, Take(context_, x_));
  FERRY_ASSIGN_OR_RETURN(const Ops::NormGradients d,
                         ops.NormBackward(dy, d_skip, x, gain_.weights));
  FERRY_RETURN_IF_ERROR(
      ops.AddMatmul(gain_.gradient, context_.ones, d.d_gain_rows));
  return d.dx;
}

absl::StatusOr<Tensor> Linear::Forward(Activation x, const Tensor& skip) {
  Ops& ops = context_.ops;
  FERRY_RETURN_IF_ERROR(Save(context_, x.tensor, x_));
  FERRY_ASSIGN_OR_RETURN(Tensor y, ops.Matmul(x.tensor, matrix_.weights));
  FERRY_RETURN_IF_ERROR(ops.AddBias(y, bias_.weights, skip));
  return y;
}

// Work that needs no saved tensor comes first, so that it overlaps the
// prefetch.
absl::StatusOr<Tensor> Linear::Backward(Tensor dy) {
  Ops& ops = context_.ops;
  FERRY_RETURN_IF_ERROR(ops.AddMatmul(bias_.gradient, context_.ones, dy));
  FERRY_ASSIGN_OR_RETURN(Tensor dx,
                         ops.Matmul(dy, Transposed(matrix_.weights)));
  FERRY_ASSIGN_OR_RETURN(const Tensor x, Take(context_, x_));
  FERRY_RETURN_IF_ERROR(ops.AddMatmul(matrix_.gradient, Transposed(x), dy));
  return dx;
}

absl::StatusOr<Activation> Gelu::Forward(Tensor x) {
  Ops& ops = context_.ops;
  FERRY_RETURN_IF_ERROR(Save(context_, x, x_));
  FERRY_ASSIGN_OR_RETURN(Tensor y, ops.Gelu(x));
  return Recomputable(
      context_, std::move(y), {x},
      [&ops](absl::Span<const Tensor> in) { return ops.Gelu(in[0]); });
}

absl::StatusOr<Tensor> Gelu::Backward(Tensor dy) {
  FERRY_ASSIGN_OR_RETURN(const Tensor x, Take(context_, x_));
  FERRY_RETURN_IF_ERROR(context_.ops.GeluBackward(dy, x));
  return dy;
}

// Views one of the `parts` that each head has in `x`, as a [length, head_width]
// matrix for every head of every sequence.
absl::StatusOr<Tensor> Attention::ByHead(const Tensor& x, int part,
                                         int parts) const {
  const int64_t pitch = static_cast<int64_t>(x.numel()) / length_;
  const int64_t head_stride = parts * head_width_;
  FERRY_ASSIGN_OR_RETURN(
      Layout layout,
      Layout::Strided(x.dtype(), {pitch / head_stride, length_, head_width_},
                      {head_stride, pitch, 1}));
  return Tensor::View(x.storage(), std::move(layout),
                      x.offset() + part * head_width_ * SizeOf(x.dtype()));
}

absl::StatusOr<Attention::Heads> Attention::Split(const Tensor& qkv) const {
  Heads heads;
  FERRY_ASSIGN_OR_RETURN(heads.queries, ByHead(qkv, 0, 3));
  FERRY_ASSIGN_OR_RETURN(heads.keys, ByHead(qkv, 1, 3));
  FERRY_ASSIGN_OR_RETURN(heads.values, ByHead(qkv, 2, 3));
  return heads;
}

float Attention::scale() const {
  return 1 / std::sqrt(static_cast<float>(head_width_));
}

absl::StatusOr<Tensor> Attention::Probabilities(const Tensor& qkv) const {
  Ops& ops = context_.ops;
  FERRY_ASSIGN_OR_RETURN(const Heads in, Split(qkv));
  FERRY_ASSIGN_OR_RETURN(Tensor scores,
                         ops.Matmul(in.queries, Transposed(in.keys)));
  FERRY_RETURN_IF_ERROR(ops.CausalSoftmax(scores, scale()));
  return scores;
}

absl::StatusOr<Activation> Attention::Forward(Tensor qkv) {
  Ops& ops = context_.ops;
  FERRY_RETURN_IF_ERROR(Save(context_, qkv, qkv_));
  FERRY_ASSIGN_OR_RETURN(const Heads in, Split(qkv));
  FERRY_ASSIGN_OR_RETURN(const Tensor probabilities, Probabilities(qkv));
  FERRY_ASSIGN_OR_RETURN(const Activation declared,
                         Recomputable(context_, probabilities, {qkv},
                                      [this](absl::Span<const Tensor> saved) {
                                        return Probabilities(saved[0]);
                                      }));
  FERRY_RETURN_IF_ERROR(Save(context_, probabilities, probabilities_));

  FERRY_ASSIGN_OR_RETURN(
      Tensor y, ops.Empty(ops.real(), {qkv.shape()[0], qkv.shape()[1] / 3}));
  FERRY_ASSIGN_OR_RETURN(const Tensor out, ByHead(y, 0, 1));
  FERRY_RETURN_IF_ERROR(ops.MatmulInto(out, probabilities, in.values));
  return Activation{std::move(y)};
}

absl::StatusOr<Tensor> Attention::Backward(Tensor dy) {
  Ops& ops = context_.ops;
  FERRY_ASSIGN_OR_RETURN(const Tensor d_out, ByHead(dy, 0, 1));
  FERRY_ASSIGN_OR_RETURN(
      Tensor d_qkv, ops.Empty(ops.real(), {dy.shape()[0], dy.shape()[1] * 3}));
  FERRY_ASSIGN_OR_RETURN(const Heads d, Split(d_qkv));

  FERRY_ASSIGN_OR_RETURN(const Tensor probabilities,
                         Take(context_, probabilities_));
  FERRY_RETURN_IF_ERROR(
      ops.MatmulInto(d.values, Transposed(probabilities), d_out));

  FERRY_ASSIGN_OR_RETURN(const Tensor qkv, Take(context_, qkv_));
  FERRY_ASSIGN_OR_RETURN(const Heads in, Split(qkv));
  FERRY_ASSIGN_OR_RETURN(const Tensor d_scores,
                         ops.Matmul(d_out, Transposed(in.values)));
  FERRY_RETURN_IF_ERROR(
      ops.CausalSoftmaxBackward(d_scores, probabilities, scale()));
  FERRY_RETURN_IF_ERROR(ops.MatmulInto(d.queries, d_scores, in.keys));
  FERRY_RETURN_IF_ERROR(
      ops.MatmulInto(d.keys, Transposed(d_scores), in.queries));
  return d_qkv;
}

absl::StatusOr<Tensor> Unembed::Forward(Activation x) {
  FERRY_RETURN_IF_ERROR(Save(context_, x.tensor, x_));
  return context_.ops.Matmul(x.tensor, Transposed(table_.weights));
}

absl::StatusOr<Tensor> Unembed::Backward(Tensor d_logits) {
  Ops& ops = context_.ops;
  FERRY_ASSIGN_OR_RETURN(Tensor dx, ops.Matmul(d_logits, table_.weights));
  FERRY_ASSIGN_OR_RETURN(const Tensor x, Take(context_, x_));
  FERRY_RETURN_IF_ERROR(
      ops.AddMatmul(table_.gradient, Transposed(d_logits), x));
  return dx;
}

}  // namespace ferry::trainer
// NOLINTEND(performance-unnecessary-value-param)
