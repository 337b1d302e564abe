#ifndef FERRY_MEMORY_FREE_LIST_H_
#define FERRY_MEMORY_FREE_LIST_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "ferry/memory/device/fence.h"

namespace ferry::internal {

// A free range of addresses within one slab.
struct Extent {
  uintptr_t address = 0;
  size_t size = 0;
  uintptr_t slab = 0;
  // Work that may still use the range. The list only carries these along.
  FenceSet fences;
};

// Decides where a block fits. Neighbours within a slab are merged. Each call
// takes O(log n), but for TakeAll. Thread-compatible.
class FreeList {
 public:
  void Insert(Extent extent);

  // The first `size` bytes of the smallest extent that has them.
  std::optional<Extent> TakeBestFit(size_t size);

  // The same, or failing that the whole of the largest extent.
  std::optional<Extent> TakeUpTo(size_t size);

  // The extent that is exactly this range.
  std::optional<Extent> TakeExactly(uintptr_t address, size_t size);

  std::vector<Extent> TakeAll();

  size_t bytes() const { return bytes_; }
  size_t count() const { return by_address_.size(); }

 private:
  using Map = std::map<uintptr_t, Extent>;
  using SizeIndex = std::set<std::pair<size_t, uintptr_t>>;

  // Adds an extent that cannot be merged with a neighbour.
  void Add(Extent extent);
  Extent Remove(Map::iterator it);

  Map by_address_;
  SizeIndex by_size_;
  // The nodes that Remove freed last. Splitting or merging an extent reuses
  // them, and so allocates nothing.
  Map::node_type spare_address_node_;
  SizeIndex::node_type spare_size_node_;
  size_t bytes_ = 0;
};

// The size of the next slab for a pool that holds `reserved` bytes, may pin
// `room` >= `request` more, and lacks `request`. Slabs hold a whole number of
// such requests and add about 3% to the pool, which bounds the waste.
size_t NextSlabSize(size_t request, size_t reserved, size_t room);

// The same for a request that can use the pool's `free` < `request` bytes too,
// and with any `room`. A large one gets just what it lacks: it fills a slab by
// itself, so pinning ahead would save few slabs.
size_t NextSlabSizeForPieces(size_t request, size_t free, size_t reserved,
                             size_t room);

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_FREE_LIST_H_
