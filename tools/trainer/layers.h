// The layers of a GPT. A layer lives for one step: Forward packs the
// activations that Backward needs, and Backward unpacks and releases them.
//
// Ferry can free only what nobody else holds, so activations are passed by
// value and moved, and each saved tensor is dropped as it is unpacked.

#ifndef FERRY_TOOLS_TRAINER_LAYERS_H_
#define FERRY_TOOLS_TRAINER_LAYERS_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/memory/tensor.h"
#include "ferry/tools/trainer/ops.h"

namespace ferry::trainer {

// Two views into the model's flat buffers.
struct Parameter {
  Tensor weights;
  Tensor gradient;
};

// What the layers of one step share.
struct Context {
  Ops& ops;
  SavedTensors& policy;
  // Whether norms and GELU declare recompute functions.
  bool recompute;
  // A 1 for each token. Multiplying by it sums a matrix's rows.
  const Tensor& ones;
};

// A tensor that is still to be saved, and how to recompute it if that is known.
struct Activation {
  Tensor tensor;
  Recipe recipe;
};

class Norm {
 public:
  Norm(Context& context, const Parameter& gain, const Parameter& bias)
      : context_(context), gain_(gain), bias_(bias) {}

  absl::StatusOr<Activation> Forward(const Tensor& x);
  // `d_skip` is the gradient that reaches x around this layer, or empty.
  absl::StatusOr<Tensor> Backward(Tensor dy, const Tensor& d_skip);

 private:
  Context& context_;
  const Parameter& gain_;
  const Parameter& bias_;
  SavedTensor x_;
};

// y = x W + bias + skip.
class Linear {
 public:
  Linear(Context& context, const Parameter& matrix, const Parameter& bias)
      : context_(context), matrix_(matrix), bias_(bias) {}

  absl::StatusOr<Tensor> Forward(Activation x, const Tensor& skip = {});
  absl::StatusOr<Tensor> Backward(Tensor dy);

 private:
  Context& context_;
  const Parameter& matrix_;
  const Parameter& bias_;
  SavedTensor x_;
};

class Gelu {
 public:
  explicit Gelu(Context& context) : context_(context) {}

  absl::StatusOr<Activation> Forward(Tensor x);
  absl::StatusOr<Tensor> Backward(Tensor dy);

 private:
  Context& context_;
  SavedTensor x_;
};

// Causal self-attention. Each row of `qkv` holds a query, a key and a value for
// one head after another.
class Attention {
 public:
  Attention(Context& context, int64_t length, int64_t head_width)
      : context_(context), length_(length), head_width_(head_width) {}

  absl::StatusOr<Activation> Forward(Tensor qkv);
  absl::StatusOr<Tensor> Backward(Tensor dy);

 private:
  struct Heads {
    Tensor queries, keys, values;
  };

  absl::StatusOr<Tensor> ByHead(const Tensor& x, int part, int parts) const;
  absl::StatusOr<Heads> Split(const Tensor& qkv) const;
  absl::StatusOr<Tensor> Probabilities(const Tensor& qkv) const;
  float scale() const;

  Context& context_;
  int64_t length_;
  int64_t head_width_;
  SavedTensor qkv_;
  SavedTensor probabilities_;
};

// Scores every token of the vocabulary, with the embedding table as its matrix.
class Unembed {
 public:
  Unembed(Context& context, const Parameter& table)
      : context_(context), table_(table) {}

  absl::StatusOr<Tensor> Forward(Activation x);
  absl::StatusOr<Tensor> Backward(Tensor d_logits);

 private:
  Context& context_;
  const Parameter& table_;
  SavedTensor x_;
};

}  // namespace ferry::trainer

#endif  // FERRY_TOOLS_TRAINER_LAYERS_H_
