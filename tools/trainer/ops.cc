#include "ferry/tools/trainer/ops.h"

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/tools/trainer/kernels/host.h"
#include "ferry/tools/trainer/kernels/kernels.h"

#if FERRY_WITH_CUDA
#include "ferry/tools/trainer/kernels/cuda.h"
#endif

namespace ferry::trainer {
namespace {

kernels::Real* Reals(const Tensor& x) { return x.data<kernels::Real>(); }
float* Floats(const Tensor& x) { return x.data<float>(); }
int64_t Size(const Tensor& x) { return static_cast<int64_t>(x.numel()); }
int64_t Width(const Tensor& x) { return x.shape().back(); }
int64_t Rows(const Tensor& x) { return Size(x) / Width(x); }

// A vector counts as a matrix of one row.
kernels::Matrices AsMatrices(Factor factor) {
  const Tensor& x = factor.tensor;
  Dims shape(x.shape().begin(), x.shape().end());
  Dims strides(x.strides().begin(), x.strides().end());
  shape.insert(shape.begin(), 3 - shape.size(), 1);
  strides.insert(strides.begin(), 3 - strides.size(), Size(x));
  if (factor.transposed) {
    std::swap(shape[1], shape[2]);
    std::swap(strides[1], strides[2]);
  }
  return {.data = x.data(),
          .is_float = x.dtype() == DType::kFloat32,
          .count = shape[0],
          .rows = shape[1],
          .columns = shape[2],
          .stride = strides[0],
          .row_stride = strides[1],
          .column_stride = strides[2]};
}

absl::Status GpuStatus(const char* what, const char* error) {
  if (error == nullptr) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(what, " failed on the GPU: ", error));
}

}  // namespace

absl::StatusOr<Ops> Ops::Create(DeviceAllocator& allocator, Stream& stream) {
  Ops ops(allocator, stream);
#if FERRY_WITH_CUDA
  if (stream.device().kind() == DeviceKind::kCuda) {
    auto gpu = std::make_shared<kernels::CudaLauncher>();
    FERRY_ASSIGN_OR_RETURN(
        ops.cublas_workspace_,
        allocator.Allocate(kernels::CudaLauncher::kWorkspaceSize, stream));
    FERRY_RETURN_IF_ERROR(
        GpuStatus("starting cuBLAS",
                  gpu->Start(stream.device().ordinal(), stream.native_handle(),
                             ops.cublas_workspace_.data())));
    ops.real_ = DType::kBFloat16;
    ops.launch_on_gpu_ = [gpu](const kernels::Kernel& kernel) {
      return gpu->Launch(kernel);
    };
  }
#endif
  return ops;
}

// Declaring what each kernel touches is all that `sim` needs to find races.
absl::Status Ops::Launch(const char* name, Operands writes, Operands reads,
                         const kernels::Kernel& kernel) {
  if (launch_on_gpu_) return GpuStatus(name, launch_on_gpu_(kernel));
  std::vector<Access> accesses;
  for (const Tensor& x : writes) {
    accesses.push_back(Access::Write(x.data(), x.span_bytes()));
  }
  for (const Tensor& x : reads) {
    if (x.storage()) accesses.push_back(Access::Read(x.data(), x.span_bytes()));
  }
  return stream_->LaunchHostKernel(name, accesses,
                                   [kernel] { kernels::RunOnHost(kernel); });
}

absl::StatusOr<Tensor> Ops::Empty(DType dtype,
                                  absl::Span<const int64_t> shape) {
  return allocator_->AllocateTensor(dtype, shape, *stream_);
}

absl::StatusOr<Tensor> Ops::Zeros(DType dtype,
                                  absl::Span<const int64_t> shape) {
  FERRY_ASSIGN_OR_RETURN(Tensor x, Empty(dtype, shape));
  FERRY_RETURN_IF_ERROR(stream_->Fill(x.data(), 0, x.nbytes()));
  return x;
}

absl::StatusOr<Tensor> Ops::Matmul(Factor a, Factor b) {
  Dims shape = {AsMatrices(a).rows, AsMatrices(b).columns};
  if (a.tensor.shape().size() == 3) {
    shape.insert(shape.begin(), a.tensor.shape()[0]);
  }
  FERRY_ASSIGN_OR_RETURN(Tensor c, Empty(real_, shape));
  FERRY_RETURN_IF_ERROR(MatmulInto(c, a, b));
  return c;
}

absl::Status Ops::MatmulInto(const Tensor& c, Factor a, Factor b) {
  return Launch(
      "matmul", {c}, {a.tensor, b.tensor},
      kernels::Matmul{AsMatrices(c), AsMatrices(a), AsMatrices(b), false});
}

absl::Status Ops::AddMatmul(const Tensor& c, Factor a, Factor b) {
  return Launch(
      "add matmul", {c}, {a.tensor, b.tensor},
      kernels::Matmul{AsMatrices(c), AsMatrices(a), AsMatrices(b), true});
}

absl::StatusOr<Tensor> Ops::Embed(const Tensor& tokens,
                                  const Tensor& token_table,
                                  const Tensor& position_table) {
  FERRY_ASSIGN_OR_RETURN(Tensor y,
                         Empty(real_, {Size(tokens), Width(token_table)}));
  FERRY_RETURN_IF_ERROR(
      Launch("embed", {y}, {tokens, token_table, position_table},
             kernels::Embed{Reals(y), tokens.data<int32_t>(),
                            Reals(token_table), Reals(position_table),
                            Rows(tokens), Width(tokens), Width(y)}));
  return y;
}

absl::Status Ops::EmbedBackward(const Tensor& d_token_table,
                                const Tensor& d_position_table,
                                const Tensor& dy, const Tensor& tokens) {
  return Launch(
      "embed backward", {d_token_table, d_position_table}, {dy, tokens},
      kernels::EmbedBackward{Floats(d_token_table), Floats(d_position_table),
                             Reals(dy), tokens.data<int32_t>(), Rows(tokens),
                             Width(tokens), Width(dy)});
}

absl::Status Ops::AddBias(const Tensor& y, const Tensor& bias,
                          const Tensor& skip) {
  return Launch(
      "add bias", {y}, {bias, skip},
      kernels::AddBias{Reals(y), Reals(bias), Reals(skip), Rows(y), Width(y)});
}

absl::StatusOr<Tensor> Ops::Norm(const Tensor& x, const Tensor& gain,
                                 const Tensor& bias) {
  FERRY_ASSIGN_OR_RETURN(Tensor y, Empty(real_, x.shape()));
  FERRY_RETURN_IF_ERROR(Launch("norm", {y}, {x, gain, bias},
                               kernels::Norm{Reals(y), Reals(x), Reals(gain),
                                             Reals(bias), Rows(x), Width(x)}));
  return y;
}

absl::StatusOr<Ops::NormGradients> Ops::NormBackward(const Tensor& dy,
                                                     const Tensor& d_skip,
                                                     const Tensor& x,
                                                     const Tensor& gain) {
  NormGradients out;
  FERRY_ASSIGN_OR_RETURN(out.dx, Empty(real_, x.shape()));
  FERRY_ASSIGN_OR_RETURN(out.d_gain_rows, Empty(real_, x.shape()));
  FERRY_RETURN_IF_ERROR(
      Launch("norm backward", {out.dx, out.d_gain_rows}, {dy, d_skip, x, gain},
             kernels::NormBackward{Reals(out.dx), Reals(out.d_gain_rows),
                                   Reals(dy), Reals(d_skip), Reals(x),
                                   Reals(gain), Rows(x), Width(x)}));
  return out;
}

absl::StatusOr<Tensor> Ops::Gelu(const Tensor& x) {
  FERRY_ASSIGN_OR_RETURN(Tensor y, Empty(real_, x.shape()));
  FERRY_RETURN_IF_ERROR(
      Launch("gelu", {y}, {x}, kernels::Gelu{Reals(y), Reals(x), Size(x)}));
  return y;
}

absl::Status Ops::GeluBackward(const Tensor& d, const Tensor& x) {
  return Launch("gelu backward", {d}, {x},
                kernels::GeluBackward{Reals(d), Reals(x), Size(x)});
}

absl::Status Ops::CausalSoftmax(const Tensor& scores, float scale) {
  return Launch("softmax", {scores}, {},
                kernels::CausalSoftmax{Reals(scores), Rows(scores),
                                       Width(scores), scale});
}

absl::Status Ops::CausalSoftmaxBackward(const Tensor& d,
                                        const Tensor& probabilities,
                                        float scale) {
  return Launch("softmax backward", {d}, {probabilities},
                kernels::CausalSoftmaxBackward{Reals(d), Reals(probabilities),
                                               Rows(d), Width(d), scale});
}

absl::Status Ops::CrossEntropy(const Tensor& loss, const Tensor& logits,
                               const Tensor& targets) {
  FERRY_ASSIGN_OR_RETURN(Tensor shares, Empty(DType::kFloat32, {Rows(logits)}));
  FERRY_RETURN_IF_ERROR(
      Launch("cross entropy", {shares, logits}, {targets},
             kernels::CrossEntropy{Floats(shares), Reals(logits),
                                   targets.data<int64_t>(), Rows(targets),
                                   Width(targets), Width(logits)}));
  return Launch(
      "sum", {loss}, {shares},
      kernels::Reduce{Floats(loss), Floats(shares), Size(shares), 1, false});
}

absl::Status Ops::Magnitude(const Tensor& result, const Tensor& x) {
  constexpr int64_t kParts = 1024;
  FERRY_ASSIGN_OR_RETURN(Tensor parts, Empty(DType::kFloat32, {kParts}));
  FERRY_RETURN_IF_ERROR(
      Launch("norms of parts", {parts}, {x},
             kernels::Reduce{Floats(parts), Floats(x), Size(x), kParts, true}));
  return Launch(
      "norm of norms", {result}, {parts},
      kernels::Reduce{Floats(result), Floats(parts), kParts, 1, true});
}

absl::Status Ops::Increment(const Tensor& counter) {
  return Launch("increment", {counter}, {},
                kernels::Increment{counter.data<int32_t>()});
}

absl::Status Ops::Round(const Tensor& y, const Tensor& x) {
  return Launch("round", {y}, {x},
                kernels::Round{Reals(y), Floats(x), Size(x)});
}

absl::Status Ops::AdamW(const AdamWTensors& t, const Tensor& gradient_norm,
                        const Tensor& step, float learning_rate,
                        float weight_decay) {
  return Launch(
      "adamw", {t.weights, t.master, t.mean, t.variance},
      {t.gradient, gradient_norm, step},
      kernels::AdamW{Reals(t.weights), Floats(t.master), Floats(t.mean),
                     Floats(t.variance), Floats(t.gradient),
                     Floats(gradient_norm), step.data<int32_t>(),
                     Size(t.weights), learning_rate, weight_decay});
}

}  // namespace ferry::trainer
