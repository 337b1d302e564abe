#ifndef FERRY_MEMORY_DEVICE_HOST_BLOCK_CACHE_H_
#define FERRY_MEMORY_DEVICE_HOST_BLOCK_CACHE_H_

#include <cstddef>
#include <functional>
#include <map>

#include "ferry/memory/device/device.h"

namespace ferry::internal {

// Blocks from the system's allocator, kept for reuse once freed, as a GPU's
// pool keeps them. Thread-compatible.
class BlockCache {
 public:
  BlockCache() = default;
  ~BlockCache();
  BlockCache(const BlockCache&) = delete;
  BlockCache& operator=(const BlockCache&) = delete;

  // Null if the system has no room.
  void* Allocate(size_t size);

  // False unless Allocate gave `data` for this size.
  bool Free(void* data, size_t size);

  // Releases cached blocks until no more than `bytes` are reserved.
  void TrimTo(size_t bytes);

  bool Contains(const void* data) const;
  const DeviceStats& stats() const { return stats_; }

 private:
  struct Block {
    size_t size;
    size_t capacity;
  };

  std::map<void*, Block, std::less<>> live_;
  std::multimap<size_t, void*> cached_;  // By capacity.
  DeviceStats stats_;
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_DEVICE_HOST_BLOCK_CACHE_H_
