// Rules about one storage that the policy and the simulator share.

#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_SIZING_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_SIZING_H_

#include <algorithm>
#include <cstddef>

#include "ferry/autograd_hooks/options.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/codec/coded_size.h"
#include "ferry/memory/dtype.h"

namespace ferry::internal {

// Data that keeps more of its size than this is stored raw.
inline constexpr double kWorstUsefulFraction = 0.92;

inline Placement PlacementForSize(Placement placement, size_t size,
                                  size_t min_size) {
  return placement == Placement::kAuto && size < min_size ? Placement::kKeep
                                                          : placement;
}

inline bool MayBeCoded(DType dtype, size_t span_size, Placement placement) {
  return placement != Placement::kKeep && IsCodable(dtype) &&
         span_size >= 16 * kKiB && span_size <= kMaxCodableSize;
}

// The share of its size that compression leaves of data not seen before.
inline double GuessedFraction(DType dtype, size_t span_size) {
  return static_cast<double>(GuessCodedSize(dtype, span_size)) /
         static_cast<double>(span_size);
}

// The device memory to reserve for compressed data; 0 if `fraction` is. The
// margin covers the drift of the data from step to step.
inline size_t CodedCapacity(DType dtype, size_t span_size, double fraction) {
  if (fraction <= 0) return 0;
  const auto expected =
      static_cast<size_t>((fraction + 0.008) * static_cast<double>(span_size));
  return RoundUp(std::max(expected, MinCapacity(dtype, span_size)), 256);
}

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_SIZING_H_
