#ifndef FERRY_LOADER_FORMATS_STABLE_HASH_H_
#define FERRY_LOADER_FORMATS_STABLE_HASH_H_

#include <cstdint>

namespace ferry::internal {

// Folds `value` into a hash. Stored cursors depend on this function, so a
// change to it needs a new cursor version.
constexpr uint64_t Mix(uint64_t hash, uint64_t value) {
  uint64_t x = hash * 0xd1342543de82ef95 + value + 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace ferry::internal

#endif  // FERRY_LOADER_FORMATS_STABLE_HASH_H_
