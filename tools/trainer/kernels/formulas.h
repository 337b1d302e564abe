// Arithmetic on single elements, shared by the host's kernels and the GPU's.

#ifndef FERRY_TOOLS_TRAINER_KERNELS_FORMULAS_H_
#define FERRY_TOOLS_TRAINER_KERNELS_FORMULAS_H_

#include <cmath>
#include <cstdint>

#include "ferry/tools/trainer/kernels/kernels.h"

#ifdef __CUDACC__
#define FERRY_FORMULA __device__ inline
#else
#define FERRY_FORMULA inline
#endif

namespace ferry::trainer::kernels {

inline constexpr float kNormEpsilon = 1e-5F;

// GPT-2's GELU is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
inline constexpr float kGeluLinear = 1.5957691F;
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

FERRY_FORMULA float GeluGate(float x) {
  return 1 / (1 + expf(-x * (kGeluLinear + kGeluCubic * x * x)));
}

FERRY_FORMULA float GeluSlope(float x) {
  const float gate = GeluGate(x);
  return gate + x * gate * (1 - gate) * (kGeluLinear + 3 * kGeluCubic * x * x);
}

// Where the token of an activation's row lies in a [batch, length] array.
FERRY_FORMULA int64_t TokenOfRow(int64_t row, int64_t batch, int64_t length) {
  return row % batch * length + row / batch;
}

inline constexpr float kBeta1 = 0.9F;
inline constexpr float kBeta2 = 0.95F;
inline constexpr float kAdamEpsilon = 1e-8F;
inline constexpr float kWarmUpSteps = 20;
inline constexpr float kMaxGradientNorm = 1;

// What all the elements of an AdamW update have in common.
struct AdamWFactors {
  float rate, clip, mean_correction, variance_correction;
};

FERRY_FORMULA AdamWFactors FactorsOf(const AdamW& k) {
  const auto step = static_cast<float>(*k.step);
  return {k.learning_rate * fminf(1, step / kWarmUpSteps),
          kMaxGradientNorm / fmaxf(*k.gradient_norm, kMaxGradientNorm),
          1 / (1 - powf(kBeta1, step)), 1 / (1 - powf(kBeta2, step))};
}

// Updates the state of element `i`, and returns its new weight.
FERRY_FORMULA float UpdateElement(const AdamW& k, const AdamWFactors& f,
                                  int64_t i) {
  const float gradient = k.gradient[i] * f.clip;
  const float mean = kBeta1 * k.mean[i] + (1 - kBeta1) * gradient;
  const float variance =
      kBeta2 * k.variance[i] + (1 - kBeta2) * gradient * gradient;
  const float direction =
      mean * f.mean_correction /
      (sqrtf(variance * f.variance_correction) + kAdamEpsilon);
  k.mean[i] = mean;
  k.variance[i] = variance;
  k.master[i] -= f.rate * (direction + k.weight_decay * k.master[i]);
  return k.master[i];
}

}  // namespace ferry::trainer::kernels

#endif  // FERRY_TOOLS_TRAINER_KERNELS_FORMULAS_H_
