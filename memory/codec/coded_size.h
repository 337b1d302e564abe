// How much memory compressed data needs. Every `size` is that of the
// uncompressed data, in bytes, and at most kMaxCodableSize.
// See Note [Primary and spill].

#ifndef FERRY_MEMORY_CODEC_CODED_SIZE_H_
#define FERRY_MEMORY_CODEC_CODED_SIZE_H_

#include <cstddef>

#include "ferry/memory/dtype.h"

namespace ferry {

// The most that one call compresses: 512 GiB.
inline constexpr size_t kMaxCodableSize = size_t{1} << 39;

// bfloat16, float16, float32, and masks: bool and uint8.
bool IsCodable(DType dtype);

// The compressed size of random bytes: about 0.2% above `size`, in whole tiles.
size_t MaxCodedSize(DType dtype, size_t size);

// The smallest primary, and the compressed size of zeros: about 0.2% of `size`.
size_t MinCapacity(DType dtype, size_t size);

// A primary size that holds typical activations, for when no compressed size
// has been measured yet. It assumes that float32 values use all their bits.
size_t GuessCodedSize(DType dtype, size_t size);

// The spill that goes with a primary of `capacity` bytes. Never 0.
size_t SpillSize(DType dtype, size_t size, size_t capacity);

}  // namespace ferry

#endif  // FERRY_MEMORY_CODEC_CODED_SIZE_H_
