#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <variant>

#include "ferry/tools/trainer/kernels/cuda.h"
#include "ferry/tools/trainer/kernels/formulas.h"
#include "ferry/tools/trainer/kernels/kernels.h"

namespace ferry::trainer::kernels {
namespace {

constexpr int kWarp = 32;
constexpr int kThreads = 256;  // In every block.
constexpr int kWarps = kThreads / kWarp;
constexpr unsigned kAllLanes = 0xffffffffU;

__device__ float Load(const Real* data, int64_t i) {
  return __bfloat162float(reinterpret_cast<const __nv_bfloat16*>(data)[i]);
}
__device__ void Store(Real* data, int64_t i, float value) {
  reinterpret_cast<__nv_bfloat16*>(data)[i] = __float2bfloat16(value);
}

// A kernel gives a row to each warp or block, or elements to threads in turn.
__device__ int Lane() { return threadIdx.x % kWarp; }
__device__ int64_t ThreadIndex() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}
__device__ int64_t ThreadCount() { return int64_t{gridDim.x} * kThreads; }
__device__ int64_t WarpIndex() { return ThreadIndex() / kWarp; }

int64_t WarpForEach(int64_t rows) { return (rows + kWarps - 1) / kWarps; }
int64_t ThreadsShare(int64_t size) {
  return std::min<int64_t>((size + kThreads - 1) / kThreads, 4096);
}

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Both combine in a fixed order, and give every thread the result.
template <typename Combine>
__device__ float OverWarp(float value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = Combine()(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}
template <typename Combine>
__device__ float OverBlock(float value) {
  __shared__ float partial[kWarps];
  value = OverWarp<Combine>(value);
  if (Lane() == 0) partial[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = partial[0];
  for (int i = 1; i < kWarps; ++i) value = Combine()(value, partial[i]);
  __syncthreads();
  return value;
}

// Each kernel is a Run function, and the number of Blocks that it needs.

int64_t Blocks(const Embed& k) { return WarpForEach(k.batch * k.length); }
__device__ void Run(const Embed& k) {
  const int64_t row = WarpIndex();
  if (row >= k.batch * k.length) return;
  const int64_t token = k.tokens[TokenOfRow(row, k.batch, k.length)];
  for (int i = Lane(); i < k.width; i += kWarp) {
    Store(k.y, row * k.width + i,
          Load(k.token_table, token * k.width + i) +
              Load(k.position_table, row / k.batch * k.width + i));
  }
}

// A block for each token of the batch. In place of atomic additions, whose
// order varies, the first occurrence of a token sums all of them.
int64_t Blocks(const EmbedBackward& k) { return k.batch * k.length; }
__device__ void Run(const EmbedBackward& k) {
  const int self = blockIdx.x;
  const int count = k.batch * k.length;
  const int length = k.length;
  if (self < length) {
    for (int i = threadIdx.x; i < k.width; i += kThreads) {
      float sum = 0;
      for (int b = 0; b < k.batch; ++b) {
        sum += Load(k.dy, (self * k.batch + b) * k.width + i);
      }
      k.d_position_table[self * k.width + i] += sum;
    }
  }

  const int32_t token = k.tokens[self];
  bool seen = false;
  for (int at = threadIdx.x; at < self; at += kThreads) {
    seen |= k.tokens[at] == token;
  }
  if (__syncthreads_or(seen)) return;

  for (int i = threadIdx.x; i - Lane() < k.width; i += kThreads) {
    float sum = 0;
    for (int first = self; first < count; first += kWarp) {
      const int mine = first + Lane();
      unsigned matches =
          __ballot_sync(kAllLanes, mine < count && k.tokens[mine] == token);
      for (; matches != 0; matches &= matches - 1) {
        const int at = first + __ffs(matches) - 1;
        const int64_t row = at % length * k.batch + at / length;
        if (i < k.width) sum += Load(k.dy, row * k.width + i);
      }
    }
    if (i < k.width) k.d_token_table[token * k.width + i] += sum;
  }
}

struct Moments {
  float mean;
  float scale;  // One over the standard deviation.
};

__device__ Moments MomentsOf(const Real* x, int64_t at, int width) {
  float sum = 0;
  for (int i = Lane(); i < width; i += kWarp) sum += Load(x, at + i);
  const float mean = OverWarp<Sum>(sum) / width;
  float squares = 0;
  for (int i = Lane(); i < width; i += kWarp) {
    const float deviation = Load(x, at + i) - mean;
    squares += deviation * deviation;
  }
  return {mean, rsqrtf(OverWarp<Sum>(squares) / width + kNormEpsilon)};
}

int64_t Blocks(const Norm& k) { return WarpForEach(k.rows); }
__device__ void Run(const Norm& k) {
  if (WarpIndex() >= k.rows) return;
  const int64_t at = WarpIndex() * k.width;
  const auto [mean, scale] = MomentsOf(k.x, at, k.width);
  for (int i = Lane(); i < k.width; i += kWarp) {
    const float normal = (Load(k.x, at + i) - mean) * scale;
    Store(k.y, at + i, normal * Load(k.gain, i) + Load(k.bias, i));
  }
}

int64_t Blocks(const NormBackward& k) { return WarpForEach(k.rows); }
__device__ void Run(const NormBackward& k) {
  if (WarpIndex() >= k.rows) return;
  const int64_t at = WarpIndex() * k.width;
  const auto [mean, scale] = MomentsOf(k.x, at, k.width);
  float shift = 0;
  float stretch = 0;
  for (int i = Lane(); i < k.width; i += kWarp) {
    const float d = Load(k.dy, at + i) * Load(k.gain, i);
    shift += d;
    stretch += d * (Load(k.x, at + i) - mean) * scale;
  }
  shift = OverWarp<Sum>(shift) / k.width;
  stretch = OverWarp<Sum>(stretch) / k.width;
  for (int i = Lane(); i < k.width; i += kWarp) {
    const float dy = Load(k.dy, at + i);
    const float normal = (Load(k.x, at + i) - mean) * scale;
    const float skip = k.d_skip == nullptr ? 0 : Load(k.d_skip, at + i);
    Store(k.dx, at + i,
          (dy * Load(k.gain, i) - shift - normal * stretch) * scale + skip);
    Store(k.d_gain_rows, at + i, dy * normal);
  }
}

int64_t Blocks(const AddBias& k) { return k.rows; }
__device__ void Run(const AddBias& k) {
  const int64_t at = blockIdx.x * k.width;
  for (int i = threadIdx.x; i < k.width; i += kThreads) {
    const float skip = k.skip == nullptr ? 0 : Load(k.skip, at + i);
    Store(k.y, at + i, Load(k.y, at + i) + Load(k.bias, i) + skip);
  }
}

int64_t Blocks(const Gelu& k) { return ThreadsShare(k.size); }
__device__ void Run(const Gelu& k) {
  for (int64_t i = ThreadIndex(); i < k.size; i += ThreadCount()) {
    const float x = Load(k.x, i);
    Store(k.y, i, x * GeluGate(x));
  }
}

int64_t Blocks(const GeluBackward& k) { return ThreadsShare(k.size); }
__device__ void Run(const GeluBackward& k) {
  for (int64_t i = ThreadIndex(); i < k.size; i += ThreadCount()) {
    Store(k.d, i, Load(k.d, i) * GeluSlope(Load(k.x, i)));
  }
}

int64_t Blocks(const CausalSoftmax& k) { return WarpForEach(k.rows); }
__device__ void Run(const CausalSoftmax& k) {
  if (WarpIndex() >= k.rows) return;
  const int64_t at = WarpIndex() * k.length;
  const int visible = WarpIndex() % k.length + 1;
  float largest = -INFINITY;
  for (int i = Lane(); i < visible; i += kWarp) {
    largest = fmaxf(largest, Load(k.scores, at + i));
  }
  largest = OverWarp<Max>(largest);
  const auto weight = [&](int i) {
    return __expf((Load(k.scores, at + i) - largest) * k.scale);
  };
  float sum = 0;
  for (int i = Lane(); i < visible; i += kWarp) sum += weight(i);
  const float inverse = 1 / OverWarp<Sum>(sum);
  for (int i = Lane(); i < k.length; i += kWarp) {
    Store(k.scores, at + i, i < visible ? weight(i) * inverse : 0);
  }
}

int64_t Blocks(const CausalSoftmaxBackward& k) { return WarpForEach(k.rows); }
__device__ void Run(const CausalSoftmaxBackward& k) {
  if (WarpIndex() >= k.rows) return;
  const int64_t at = WarpIndex() * k.length;
  const int visible = WarpIndex() % k.length + 1;
  const auto p = [&](int i) { return Load(k.probabilities, at + i); };
  const auto d = [&](int i) { return Load(k.d, at + i); };
  float expected = 0;
  for (int i = Lane(); i < visible; i += kWarp) expected += p(i) * d(i);
  expected = OverWarp<Sum>(expected);
  for (int i = Lane(); i < k.length; i += kWarp) {
    Store(k.d, at + i, i < visible ? k.scale * p(i) * (d(i) - expected) : 0);
  }
}

int64_t Blocks(const CrossEntropy& k) { return k.batch * k.length; }
__device__ void Run(const CrossEntropy& k) {
  const int64_t row = blockIdx.x;
  const int64_t at = row * k.vocabulary;
  const int64_t target = k.targets[TokenOfRow(row, k.batch, k.length)];
  const float share = 1.0F / (k.batch * k.length);
  float largest = -INFINITY;
  for (int i = threadIdx.x; i < k.vocabulary; i += kThreads) {
    largest = fmaxf(largest, Load(k.logits, at + i));
  }
  largest = OverBlock<Max>(largest);
  float sum = 0;
  for (int i = threadIdx.x; i < k.vocabulary; i += kThreads) {
    sum += __expf(Load(k.logits, at + i) - largest);
  }
  const float log_sum = largest + logf(OverBlock<Sum>(sum));
  for (int i = threadIdx.x; i < k.vocabulary; i += kThreads) {
    const float log_p = Load(k.logits, at + i) - log_sum;
    if (i == target) k.losses[row] = -log_p * share;
    Store(k.logits, at + i, (__expf(log_p) - (i == target ? 1 : 0)) * share);
  }
}

int64_t Blocks(const Reduce& k) { return k.parts; }
__device__ void Run(const Reduce& k) {
  const int64_t run = (k.size + k.parts - 1) / k.parts;
  const int64_t begin = blockIdx.x * run;
  const int64_t end = min(k.size, begin + run);
  float sum = 0;
  for (int64_t i = begin + threadIdx.x; i < end; i += kThreads) {
    sum += k.norm ? k.x[i] * k.x[i] : k.x[i];
  }
  sum = OverBlock<Sum>(sum);
  if (threadIdx.x == 0) k.results[blockIdx.x] = k.norm ? sqrtf(sum) : sum;
}

int64_t Blocks(const Increment&) { return 1; }
__device__ void Run(const Increment& k) {
  if (threadIdx.x == 0) ++*k.counter;
}

int64_t Blocks(const Round& k) { return ThreadsShare(k.size); }
__device__ void Run(const Round& k) {
  for (int64_t i = ThreadIndex(); i < k.size; i += ThreadCount()) {
    Store(k.y, i, k.x[i]);
  }
}

int64_t Blocks(const AdamW& k) { return ThreadsShare(k.size); }
__device__ void Run(const AdamW& k) {
  const AdamWFactors factors = FactorsOf(k);
  for (int64_t i = ThreadIndex(); i < k.size; i += ThreadCount()) {
    Store(k.weights, i, UpdateElement(k, factors, i));
  }
}

template <typename K>
__global__ void __launch_bounds__(kThreads) Entry(K k) {
  Run(k);
}

const char* TextOf(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
const char* TextOf(cublasStatus_t status) {
  return status == CUBLAS_STATUS_SUCCESS ? nullptr
                                         : cublasGetStatusString(status);
}

// cuBLAS is column-major, so it is asked for the transpose, c' = b' a'.
cublasStatus_t Multiply(cublasHandle_t cublas, const Matmul& k) {
  const auto by_rows = [](const Matrices& m) {
    return m.column_stride == 1 && m.row_stride >= m.columns;
  };
  const auto op = [&](const Matrices& m) {
    return by_rows(m) ? CUBLAS_OP_N : CUBLAS_OP_T;
  };
  const auto pitch = [&](const Matrices& m) {
    return by_rows(m) ? m.row_stride : m.column_stride;
  };
  const auto type = [](const Matrices& m) {
    return m.is_float ? CUDA_R_32F : CUDA_R_16BF;
  };
  const float one = 1;
  const float keep = k.accumulate ? 1 : 0;
  return cublasGemmStridedBatchedEx(
      cublas, op(k.b), op(k.a), k.c.columns, k.c.rows, k.a.columns, &one,
      k.b.data, type(k.b), pitch(k.b), k.b.stride, k.a.data, type(k.a),
      pitch(k.a), k.a.stride, &keep, k.c.data, type(k.c), pitch(k.c),
      k.c.stride, k.c.count, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

}  // namespace

CudaLauncher::~CudaLauncher() {
  if (cublas_ != nullptr) cublasDestroy(cublas_);
}

const char* CudaLauncher::Start(int ordinal, void* stream, void* workspace) {
  stream_ = stream;
  if (const char* error = TextOf(cudaSetDevice(ordinal))) return error;
  if (const char* error = TextOf(cublasCreate(&cublas_))) return error;
  if (const char* error =
          TextOf(cublasSetStream(cublas_, static_cast<cudaStream_t>(stream)))) {
    return error;
  }
  return TextOf(cublasSetWorkspace(cublas_, workspace, kWorkspaceSize));
}

const char* CudaLauncher::Launch(const Kernel& kernel) {
  return std::visit(
      [this]<typename K>(const K& k) {
        if constexpr (std::is_same_v<K, Matmul>) {
          return TextOf(Multiply(cublas_, k));
        } else {
          auto* stream = static_cast<cudaStream_t>(stream_);
          Entry<<<Blocks(k), kThreads, 0, stream>>>(k);
          return TextOf(cudaGetLastError());
        }
      },
      kernel);
}

}  // namespace ferry::trainer::kernels
