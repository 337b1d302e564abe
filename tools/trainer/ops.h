#ifndef FERRY_TOOLS_TRAINER_OPS_H_
#define FERRY_TOOLS_TRAINER_OPS_H_

#include <cstdint>
#include <functional>
#include <initializer_list>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device_allocator.h"
#include "ferry/memory/tensor.h"
#include "ferry/tools/trainer/kernels/kernels.h"

namespace ferry::trainer {

// An operand of a matrix product. It does not own its tensor.
struct Factor {
  Factor(const Tensor& tensor) : tensor(tensor) {}  // NOLINT(*-explicit-*)

  const Tensor& tensor;
  bool transposed = false;
};

inline Factor Transposed(Factor factor) {
  factor.transposed = !factor.transposed;
  return factor;
}

// The trainer's operators on Ferry's tensors: Ferry has none of its own. Each
// allocates its result and queues kernels on one stream, on any back end. None
// blocks, and all can be captured. kernels/kernels.h says what they compute.
class Ops {
 public:
  // Both arguments must outlive the result.
  static absl::StatusOr<Ops> Create(DeviceAllocator& allocator, Stream& stream);

  // The type of weights and activations: bfloat16 on a GPU, otherwise float32.
  DType real() const { return real_; }
  Stream& stream() const { return *stream_; }

  absl::StatusOr<Tensor> Empty(DType dtype, absl::Span<const int64_t> shape);
  absl::StatusOr<Tensor> Zeros(DType dtype, absl::Span<const int64_t> shape);

  // These take matrices or, at rank 3, batches of them, with any row stride.
  absl::StatusOr<Tensor> Matmul(Factor a, Factor b);
  absl::Status MatmulInto(const Tensor& c, Factor a, Factor b);
  absl::Status AddMatmul(const Tensor& c, Factor a, Factor b);

  absl::StatusOr<Tensor> Embed(const Tensor& tokens, const Tensor& token_table,
                               const Tensor& position_table);
  absl::Status EmbedBackward(const Tensor& d_token_table,
                             const Tensor& d_position_table, const Tensor& dy,
                             const Tensor& tokens);

  // `skip` and `d_skip` may be empty.
  absl::Status AddBias(const Tensor& y, const Tensor& bias, const Tensor& skip);
  absl::StatusOr<Tensor> Norm(const Tensor& x, const Tensor& gain,
                              const Tensor& bias);
  struct NormGradients {
    Tensor dx, d_gain_rows;
  };
  absl::StatusOr<NormGradients> NormBackward(const Tensor& dy,
                                             const Tensor& d_skip,
                                             const Tensor& x,
                                             const Tensor& gain);

  absl::StatusOr<Tensor> Gelu(const Tensor& x);
  absl::Status GeluBackward(const Tensor& d, const Tensor& x);

  absl::Status CausalSoftmax(const Tensor& scores, float scale);
  absl::Status CausalSoftmaxBackward(const Tensor& d,
                                     const Tensor& probabilities, float scale);

  // Writes the mean loss, and replaces the logits by their gradient.
  absl::Status CrossEntropy(const Tensor& loss, const Tensor& logits,
                            const Tensor& targets);

  // Writes the 2-norm of a float32 tensor.
  absl::Status Magnitude(const Tensor& result, const Tensor& x);

  absl::Status Increment(const Tensor& counter);
  absl::Status Round(const Tensor& y, const Tensor& x);

  struct AdamWTensors {
    Tensor weights, gradient, master, mean, variance;
  };
  absl::Status AdamW(const AdamWTensors& t, const Tensor& gradient_norm,
                     const Tensor& step, float learning_rate,
                     float weight_decay);

 private:
  using Operands = std::initializer_list<std::reference_wrapper<const Tensor>>;

  Ops(DeviceAllocator& allocator, Stream& stream)
      : allocator_(&allocator), stream_(&stream) {}
  absl::Status Launch(const char* name, Operands writes, Operands reads,
                      const kernels::Kernel& kernel);

  DeviceAllocator* allocator_;
  Stream* stream_;
  DType real_ = DType::kFloat32;
  // On a GPU only.
  Storage cublas_workspace_;
  std::function<const char*(const kernels::Kernel&)> launch_on_gpu_;
};

}  // namespace ferry::trainer

#endif  // FERRY_TOOLS_TRAINER_OPS_H_
