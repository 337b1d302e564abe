// The checksum's arithmetic, for the host and for the CUDA kernel.

#ifndef FERRY_AUTOGRAD_HOOKS_RECOMPUTE_CHECKSUM_WORD_H_
#define FERRY_AUTOGRAD_HOOKS_RECOMPUTE_CHECKSUM_WORD_H_

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define FERRY_CHECKSUM_FUNCTION __host__ __device__ inline
#else
#define FERRY_CHECKSUM_FUNCTION inline
#endif

namespace ferry::internal {

// A checksum is the sum of this over all 8-byte words, in any order. For each
// `index` it is one-to-one, so a change within one word always shows.
FERRY_CHECKSUM_FUNCTION uint64_t ChecksumTerm(uint64_t word, size_t index) {
  uint64_t x = word + (index + 1) * 0x9e3779b97f4a7c15U;
  x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93U;
  x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93U;
  return x ^ (x >> 32);
}

// Word `index` of `size` bytes at any address. The last is padded with zeros.
FERRY_CHECKSUM_FUNCTION uint64_t UnalignedWord(const unsigned char* data,
                                               size_t size, size_t index) {
  uint64_t word = 0;
  for (size_t i = 0; i < 8 && 8 * index + i < size; ++i) {
    word |= uint64_t{data[8 * index + i]} << (8 * i);
  }
  return word;
}

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_RECOMPUTE_CHECKSUM_WORD_H_
