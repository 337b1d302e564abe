#include "ferry/tests/memory/codec/samples.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <vector>

#include "absl/types/span.h"
#include "ferry/memory/codec/host_codec.h"
#include "ferry/memory/dtype.h"

namespace ferry::testing {
namespace {

// SplitMix64: the same numbers with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint32_t Bits() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return static_cast<uint32_t>((z ^ z >> 31) >> 32);
  }
  bool OneIn(uint32_t n) { return Bits() % n == 0; }
  float Gaussian() {
    const double radius = std::sqrt(-2 * std::log((Bits() + 0.5) * 0x1p-32));
    return static_cast<float>(radius *
                              std::cos(Bits() * 0x1p-31 * std::numbers::pi));
  }

 private:
  uint64_t state_;
};

// Rounds towards zero. For a mask, it gives the sign and exponent.
uint32_t BitsOf(DType dtype, float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (dtype != DType::kFloat16) return bits >> (32 - 8 * SizeOf(dtype));
  const auto rebased = std::bit_cast<uint32_t>(std::abs(value) * 0x1p-112F);
  return (bits >> 16 & 0x8000) | std::min(rebased >> 13, 0x7c00U);
}

uint32_t Element(DType dtype, Pattern pattern, float scale, Random& random) {
  const auto gaussian = [&] { return scale * random.Gaussian(); };
  switch (pattern) {
    case Pattern::kGated: {
      const float gate = random.Gaussian();
      return BitsOf(dtype, gate / (1 + std::exp(-gate)) * gaussian());
    }
    case Pattern::kWidened:
      return BitsOf(dtype, std::bit_cast<float>(
                               BitsOf(DType::kBFloat16, gaussian()) << 16));
    case Pattern::kRelu:
      return BitsOf(dtype, std::max(gaussian(), 0.0F));
    case Pattern::kDropout: {
      const float kept = random.OneIn(10) ? 0 : 1;
      return BitsOf(dtype, gaussian() * kept);
    }
    case Pattern::kSparse:
      return random.OneIn(20) ? BitsOf(dtype, gaussian()) : 0;
    case Pattern::kOutliers:
      return random.OneIn(50) ? random.Bits() : BitsOf(dtype, gaussian());
    case Pattern::kMask:
      return random.Bits() & 0x01010101;
    case Pattern::kDirtyMask:
      return random.OneIn(8192) ? random.Bits() : random.Bits() & 0x01010101;
    case Pattern::kZeros:
      return 0;
    case Pattern::kNoise:
      return random.Bits();
    default:
      return BitsOf(dtype, gaussian());
  }
}

}  // namespace

std::vector<Sample> Samples() {
  return {
      {"bf16_gaussian", DType::kBFloat16, Pattern::kGaussian, 1.47},
      {"bf16_gated", DType::kBFloat16, Pattern::kGated, 1.39},
      {"bf16_relu", DType::kBFloat16, Pattern::kRelu, 2.6},
      {"bf16_dropout", DType::kBFloat16, Pattern::kDropout, 1.45},
      {"bf16_sparse", DType::kBFloat16, Pattern::kSparse, 8.5},
      {"bf16_outliers", DType::kBFloat16, Pattern::kOutliers, 1.3},
      {"bf16_zeros", DType::kBFloat16, Pattern::kZeros, 400},
      {"bf16_noise", DType::kBFloat16, Pattern::kNoise, 0.997},
      {"fp16_gaussian", DType::kFloat16, Pattern::kGaussian, 1.15},
      {"fp16_relu", DType::kFloat16, Pattern::kRelu, 2.05},
      {"fp32_widened", DType::kFloat32, Pattern::kWidened, 2.9},
      {"fp32_gaussian", DType::kFloat32, Pattern::kGaussian, 1.18},
      {"fp32_relu", DType::kFloat32, Pattern::kRelu, 2.05},
      {"bool_mask", DType::kBool, Pattern::kMask, 7.8},
      {"uint8_dirty_mask", DType::kUInt8, Pattern::kDirtyMask, 1.8},
  };
}

Bytes MakeData(DType dtype, Pattern pattern, size_t size, uint64_t seed) {
  Random random(seed);
  Bytes data(size);
  const size_t width = SizeOf(dtype);
  Pattern now = pattern;
  float scale = 1;
  size_t stretch_end = 0;
  for (size_t at = 0; at < size; at += width) {
    if (pattern == Pattern::kPatchwork && at >= stretch_end) {
      now = static_cast<Pattern>(random.Bits() %
                                 static_cast<uint32_t>(Pattern::kPatchwork));
      const int spread = random.OneIn(4) ? 140 : 4;
      scale = std::ldexp(
          1.0F, static_cast<int>(random.Bits() % (2 * spread)) - spread);
      stretch_end = at + random.Bits() % (random.OneIn(2) ? 500 : 6000 * width);
    }
    const uint32_t bits = Element(dtype, now, scale, random);
    std::memcpy(&data[at], &bits, std::min(width, size - at));
  }
  return data;
}

Bytes Coded(DType dtype, const Bytes& plain) {
  Bytes coded(MaxCodedSize(dtype, plain.size()));
  coded.resize(EncodeOnHost(dtype, plain, absl::MakeSpan(coded)).value());
  return coded;
}

}  // namespace ferry::testing
