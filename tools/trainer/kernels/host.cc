#include "ferry/tools/trainer/kernels/host.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <variant>

#include "ferry/tools/trainer/kernels/formulas.h"
#include "ferry/tools/trainer/kernels/kernels.h"

namespace ferry::trainer::kernels {
namespace {

float* Floats(Real* data) { return reinterpret_cast<float*>(data); }
const float* Floats(const Real* data) {
  return reinterpret_cast<const float*>(data);
}

float& At(const Matrices& m, int64_t index, int64_t row, int64_t column) {
  return static_cast<float*>(
      m.data)[index * m.stride + row * m.row_stride + column * m.column_stride];
}

// Matmul copies b in tiles that fit the first-level cache.
constexpr int64_t kTileRows = 32;
constexpr int64_t kTileColumns = 128;

// Adds to matrix `index` of c the product with b's tile at (`top`, `left`).
void MultiplyTile(const Matmul& k, int64_t index, int64_t top, int64_t left) {
  const int64_t depth = std::min(kTileRows, k.b.rows - top);
  const int64_t width = std::min(kTileColumns, k.b.columns - left);
  std::array<std::array<float, kTileColumns>, kTileRows> b = {};
  for (int64_t i = 0; i < depth; ++i) {
    for (int64_t j = 0; j < width; ++j) {
      b[i][j] = At(k.b, index, top + i, left + j);
    }
  }
  std::array<float, kTileRows> a = {};
  for (int64_t row = 0; row < k.c.rows; ++row) {
    for (int64_t i = 0; i < depth; ++i) a[i] = At(k.a, index, row, top + i);
    float* __restrict c = &At(k.c, index, row, left);
    if (top == 0 && !k.accumulate) std::fill_n(c, width, 0.0F);
    for (int64_t i = 0; i < depth; i += 4) {
      for (int64_t j = 0; j < width; ++j) {
        c[j] += (a[i] * b[i][j] + a[i + 1] * b[i + 1][j]) +
                (a[i + 2] * b[i + 2][j] + a[i + 3] * b[i + 3][j]);
      }
    }
  }
}

void Run(const Matmul& k) {
  for (int64_t index = 0; index < k.c.count; ++index) {
    for (int64_t left = 0; left < k.b.columns; left += kTileColumns) {
      for (int64_t top = 0; top < k.b.rows; top += kTileRows) {
        MultiplyTile(k, index, top, left);
      }
    }
  }
}

void Run(const Embed& k) {
  for (int64_t row = 0; row < k.batch * k.length; ++row) {
    const int64_t token = k.tokens[TokenOfRow(row, k.batch, k.length)];
    for (int64_t i = 0; i < k.width; ++i) {
      Floats(k.y)[row * k.width + i] =
          Floats(k.token_table)[token * k.width + i] +
          Floats(k.position_table)[row / k.batch * k.width + i];
    }
  }
}

void Run(const EmbedBackward& k) {
  for (int64_t row = 0; row < k.batch * k.length; ++row) {
    const int64_t token = k.tokens[TokenOfRow(row, k.batch, k.length)];
    const float* dy = Floats(k.dy) + row * k.width;
    for (int64_t i = 0; i < k.width; ++i) {
      k.d_token_table[token * k.width + i] += dy[i];
      k.d_position_table[row / k.batch * k.width + i] += dy[i];
    }
  }
}

struct Moments {
  float mean;
  float scale;  // One over the standard deviation.
};

Moments MomentsOf(const float* x, int64_t width) {
  float sum = 0;
  for (int64_t i = 0; i < width; ++i) sum += x[i];
  const float mean = sum / static_cast<float>(width);
  float squares = 0;
  for (int64_t i = 0; i < width; ++i) squares += (x[i] - mean) * (x[i] - mean);
  return {mean,
          1 / std::sqrt(squares / static_cast<float>(width) + kNormEpsilon)};
}

void Run(const Norm& k) {
  for (int64_t at = 0; at < k.rows * k.width; at += k.width) {
    const float* x = Floats(k.x) + at;
    const auto [mean, scale] = MomentsOf(x, k.width);
    for (int64_t i = 0; i < k.width; ++i) {
      Floats(k.y)[at + i] =
          (x[i] - mean) * scale * Floats(k.gain)[i] + Floats(k.bias)[i];
    }
  }
}

void Run(const NormBackward& k) {
  const float* gain = Floats(k.gain);
  for (int64_t at = 0; at < k.rows * k.width; at += k.width) {
    const float* x = Floats(k.x) + at;
    const float* dy = Floats(k.dy) + at;
    const auto [mean, scale] = MomentsOf(x, k.width);
    float shift = 0;
    float stretch = 0;
    for (int64_t i = 0; i < k.width; ++i) {
      shift += dy[i] * gain[i];
      stretch += dy[i] * gain[i] * (x[i] - mean) * scale;
    }
    for (int64_t i = 0; i < k.width; ++i) {
      const float normal = (x[i] - mean) * scale;
      const float common =
          (shift + normal * stretch) / static_cast<float>(k.width);
      const float skip = k.d_skip == nullptr ? 0 : Floats(k.d_skip)[at + i];
      Floats(k.dx)[at + i] = (dy[i] * gain[i] - common) * scale + skip;
      Floats(k.d_gain_rows)[at + i] = dy[i] * normal;
    }
  }
}

void Run(const AddBias& k) {
  for (int64_t at = 0; at < k.rows * k.width; at += k.width) {
    for (int64_t i = 0; i < k.width; ++i) {
      const float skip = k.skip == nullptr ? 0 : Floats(k.skip)[at + i];
      Floats(k.y)[at + i] += Floats(k.bias)[i] + skip;
    }
  }
}

void Run(const Gelu& k) {
  const float* x = Floats(k.x);
  for (int64_t i = 0; i < k.size; ++i) Floats(k.y)[i] = x[i] * GeluGate(x[i]);
}

void Run(const GeluBackward& k) {
  const float* x = Floats(k.x);
  for (int64_t i = 0; i < k.size; ++i) Floats(k.d)[i] *= GeluSlope(x[i]);
}

// Replaces x by softmax(scale * x); returns the logarithm of the denominator.
float Softmax(float* x, int64_t size, float scale) {
  const float largest = *std::max_element(x, x + size);
  double sum = 0;
  for (int64_t i = 0; i < size; ++i) {
    x[i] = std::exp((x[i] - largest) * scale);
    sum += x[i];
  }
  for (int64_t i = 0; i < size; ++i) x[i] /= static_cast<float>(sum);
  return largest * scale + static_cast<float>(std::log(sum));
}

void Run(const CausalSoftmax& k) {
  for (int64_t row = 0; row < k.rows; ++row) {
    float* scores = Floats(k.scores) + row * k.length;
    const int64_t visible = row % k.length + 1;
    Softmax(scores, visible, k.scale);
    std::fill(scores + visible, scores + k.length, 0.0F);
  }
}

void Run(const CausalSoftmaxBackward& k) {
  for (int64_t row = 0; row < k.rows; ++row) {
    float* d = Floats(k.d) + row * k.length;
    const float* p = Floats(k.probabilities) + row * k.length;
    const int64_t visible = row % k.length + 1;
    float expected = 0;
    for (int64_t i = 0; i < visible; ++i) expected += p[i] * d[i];
    for (int64_t i = 0; i < visible; ++i) {
      d[i] = k.scale * p[i] * (d[i] - expected);
    }
    std::fill(d + visible, d + k.length, 0.0F);
  }
}

void Run(const CrossEntropy& k) {
  const float share = 1 / static_cast<float>(k.batch * k.length);
  for (int64_t row = 0; row < k.batch * k.length; ++row) {
    float* logits = Floats(k.logits) + row * k.vocabulary;
    const int64_t target = k.targets[TokenOfRow(row, k.batch, k.length)];
    const float right = logits[target];
    k.losses[row] = (Softmax(logits, k.vocabulary, 1) - right) * share;
    logits[target] -= 1;
    for (int64_t i = 0; i < k.vocabulary; ++i) logits[i] *= share;
  }
}

void Run(const Reduce& k) {
  const int64_t run = (k.size + k.parts - 1) / k.parts;
  for (int64_t part = 0; part < k.parts; ++part) {
    double sum = 0;
    for (int64_t i = part * run; i < std::min(k.size, (part + 1) * run); ++i) {
      sum += k.norm ? k.x[i] * k.x[i] : k.x[i];
    }
    k.results[part] = static_cast<float>(k.norm ? std::sqrt(sum) : sum);
  }
}

void Run(const Increment& k) { ++*k.counter; }

void Run(const Round& k) { std::copy_n(k.x, k.size, Floats(k.y)); }

void Run(const AdamW& k) {
  const AdamWFactors factors = FactorsOf(k);
  for (int64_t i = 0; i < k.size; ++i) {
    Floats(k.weights)[i] = UpdateElement(k, factors, i);
  }
}

}  // namespace

void RunOnHost(const Kernel& kernel) {
  std::visit([](const auto& k) { Run(k); }, kernel);
}

}  // namespace ferry::trainer::kernels
