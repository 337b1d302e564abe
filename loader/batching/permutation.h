#ifndef FERRY_LOADER_BATCHING_PERMUTATION_H_
#define FERRY_LOADER_BATCHING_PERMUTATION_H_

#include <bit>
#include <cassert>
#include <cstdint>

#include "ferry/loader/formats/stable_hash.h"

namespace ferry::internal {

// Where `index` goes in the shuffle of [0, size) that `key` picks. It needs no
// table: a Feistel network permutes the next power of four, and is applied
// again until the result is in range. A change to this function needs a new
// cursor version.
constexpr uint64_t Permute(uint64_t index, uint64_t size, uint64_t key) {
  assert(index < size && size <= uint64_t{1} << 62);
  constexpr int kRounds = 8;
  const int half = (static_cast<int>(std::bit_width(size)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    for (int round = 0; round < kRounds; ++round) {
      const uint64_t right = index & mask;
      const uint64_t left = index >> half;
      index = right << half | ((left ^ Mix(key + round, right)) & mask);
    }
  } while (index >= size);
  return index;
}

}  // namespace ferry::internal

#endif  // FERRY_LOADER_BATCHING_PERMUTATION_H_
