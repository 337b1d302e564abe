#ifndef FERRY_MEMORY_BASE_BYTE_SIZE_H_
#define FERRY_MEMORY_BASE_BYTE_SIZE_H_

#include <cstddef>
#include <limits>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ferry {

inline constexpr size_t kKiB = size_t{1} << 10;
inline constexpr size_t kMiB = size_t{1} << 20;
inline constexpr size_t kGiB = size_t{1} << 30;

// A limit or budget that never binds.
inline constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

// The largest size that Ferry accepts anywhere: 1 PiB. Sums of thousands of
// accepted sizes therefore cannot overflow.
inline constexpr size_t kMaxBytes = size_t{1} << 50;

// Parses "8GiB", "1.5 gb", "8g", "4096" or "unlimited", in any letter case.
// KB, MB, GB and TB are powers of 1000. KiB, MiB, GiB and TiB, and the short
// forms K, Ki, M, Mi and so on, are powers of 1024. Fractions round down.
absl::StatusOr<size_t> ParseByteSize(absl::string_view text);

// For people: "1.50 GiB", "512 B", "unlimited".
std::string FormatBytes(size_t bytes);

// For configs: a short text that ParseByteSize reads back as exactly `bytes`.
std::string FormatBytesExactly(size_t bytes);

// The sum or product, or nothing if it exceeds kMaxBytes.
constexpr std::optional<size_t> CheckedAdd(size_t a, size_t b) {
  if (a > kMaxBytes || b > kMaxBytes - a) return std::nullopt;
  return a + b;
}
constexpr std::optional<size_t> CheckedMul(size_t a, size_t b) {
  size_t product = 0;
  if (__builtin_mul_overflow(a, b, &product) || product > kMaxBytes) {
    return std::nullopt;
  }
  return product;
}

// These require arguments of at most kMaxBytes, and a `multiple` above zero.
constexpr size_t CeilDiv(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple;
}
constexpr size_t RoundUp(size_t value, size_t multiple) {
  return CeilDiv(value, multiple) * multiple;
}
constexpr size_t RoundDown(size_t value, size_t multiple) {
  return value / multiple * multiple;
}

}  // namespace ferry

#endif  // FERRY_MEMORY_BASE_BYTE_SIZE_H_
