#ifndef FERRY_LOADER_PERMUTATION_H_
#define FERRY_LOADER_PERMUTATION_H_

#include <bit>
#include <cstdint>

namespace ferry::internal {

// Folds `value` into a hash. Stored cursors depend on this function and on
// Permute: a change to either needs a new cursor version.
constexpr uint64_t Mix(uint64_t hash, uint64_t value) {
  uint64_t x = hash * 0xd1342543de82ef95 + value + 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Where `index` goes in the shuffle of [0, size) that `key` picks. It needs no
// table: a Feistel network permutes the next power of four, and is applied
// again until the result is in range. Requires index < size <= 2^62.
constexpr uint64_t Permute(uint64_t index, uint64_t size, uint64_t key) {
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

#endif  // FERRY_LOADER_PERMUTATION_H_
