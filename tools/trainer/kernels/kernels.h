// The model's kernels, as plain descriptions that host.cc and cuda.cu each run.
// Every sum is taken in a fixed order, so a run repeats to the last bit.
//
// Activations are matrices with a row for each token, in time-major order (row
// t * batch + b). All heads of all sequences then lie at one stride, and
// attention is two batched matrix products with no transposing copy.

#ifndef FERRY_TOOLS_TRAINER_KERNELS_KERNELS_H_
#define FERRY_TOOLS_TRAINER_KERNELS_KERNELS_H_

#include <cstdint>
#include <variant>

namespace ferry::trainer::kernels {

// An element of a weight or an activation: bfloat16 on a GPU, float on the
// host. The gradients of weights and the optimizer's state are always float.
struct Real;

// `count` matrices. Strides are in elements; one of the last two is 1.
struct Matrices {
  void* data;
  bool is_float;  // Otherwise bfloat16.
  int64_t count, rows, columns;
  int64_t stride, row_stride, column_stride;
};

// c = a b, or c += a b.
struct Matmul {
  Matrices c, a, b;
  bool accumulate;
};

// y[t, b] = token_table[tokens[b, t]] + position_table[t].
struct Embed {
  Real* y;
  const int32_t* tokens;
  const Real *token_table, *position_table;
  int64_t batch, length, width;
};

// Adds to the gradients of both tables.
struct EmbedBackward {
  float *d_token_table, *d_position_table;
  const Real* dy;
  const int32_t* tokens;
  int64_t batch, length, width;
};

// Layer normalisation of each row.
struct Norm {
  Real* y;
  const Real *x, *gain, *bias;
  int64_t rows, width;
};

// dx = the gradient of Norm, plus `d_skip` unless that is null. Summing the
// rows of `d_gain_rows` gives the gain's gradient.
struct NormBackward {
  Real *dx, *d_gain_rows;
  const Real *dy, *d_skip, *x, *gain;
  int64_t rows, width;
};

// Adds `bias` to each row of y, and `skip` to y unless that is null.
struct AddBias {
  Real* y;
  const Real *bias, *skip;
  int64_t rows, width;
};

struct Gelu {
  Real* y;
  const Real* x;
  int64_t size;
};

// Turns the gradient of Gelu's output into that of its input, in place.
struct GeluBackward {
  Real* d;
  const Real* x;
  int64_t size;
};

// Turns square matrices of scores into softmax(scale * score) in place, with
// zeros above the diagonal.
struct CausalSoftmax {
  Real* scores;
  int64_t rows, length;
  float scale;
};

// Turns the gradient of the probabilities into that of the scores, in place.
struct CausalSoftmaxBackward {
  Real* d;
  const Real* probabilities;
  int64_t rows, length;
  float scale;
};

// Gives each row's share of the mean loss, and replaces the logits by their
// gradient. `targets` is [batch, length].
struct CrossEntropy {
  float* losses;
  Real* logits;
  const int64_t* targets;
  int64_t batch, length, vocabulary;
};

// Sums each of `parts` equal runs of x or, with `norm`, takes its 2-norm.
struct Reduce {
  float* results;
  const float* x;
  int64_t size, parts;
  bool norm;
};

struct Increment {
  int32_t* counter;
};

// y = x, rounded.
struct Round {
  Real* y;
  const float* x;
  int64_t size;
};

// One AdamW update with clipping. The step number and the norm are read from
// device memory, so that a captured graph sees new ones at each replay.
struct AdamW {
  Real* weights;
  float *master, *mean, *variance;
  const float *gradient, *gradient_norm;
  const int32_t* step;  // From 1.
  int64_t size;
  float learning_rate, weight_decay;
};

using Kernel =
    std::variant<Matmul, Embed, EmbedBackward, Norm, NormBackward, AddBias,
                 Gelu, GeluBackward, CausalSoftmax, CausalSoftmaxBackward,
                 CrossEntropy, Reduce, Increment, Round, AdamW>;

}  // namespace ferry::trainer::kernels

#endif  // FERRY_TOOLS_TRAINER_KERNELS_KERNELS_H_
