// Kinds of data for the codec's tests, fuzz target and benchmark.

#ifndef FERRY_TESTS_MEMORY_CODEC_SAMPLES_H_
#define FERRY_TESTS_MEMORY_CODEC_SAMPLES_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ferry/memory/dtype.h"

namespace ferry::testing {

using Bytes = std::vector<std::byte>;

enum class Pattern : uint8_t {
  kGaussian,
  kGated,      // silu(a) * b: a wider spread of exponents.
  kWidened,    // Gaussian, rounded to bfloat16 first.
  kRelu,       // Half are zero, and none is negative.
  kDropout,    // A tenth are zero, of either sign.
  kSparse,     // 95% are zero.
  kOutliers,   // Gaussian, with 2% random bits: NaNs and denormals among them.
  kMask,       // Bytes of 0 and 1.
  kDirtyMask,  // The same, with one byte in 8192 random.
  kZeros,
  kNoise,
  kPatchwork,  // Stretches of all the others, of any length and scale.
};

struct Sample {
  const char* name;
  DType dtype;
  Pattern pattern;
  double least_ratio;  // That the codec should reach on large sizes.
};

std::vector<Sample> Samples();

Bytes MakeData(DType dtype, Pattern pattern, size_t size, uint64_t seed = 1);

// EncodeOnHost's output. An error ends the program.
Bytes Coded(DType dtype, const Bytes& plain);

}  // namespace ferry::testing

#endif  // FERRY_TESTS_MEMORY_CODEC_SAMPLES_H_
