#include "ferry/memory/device/host/block_cache.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <iterator>

#include "absl/base/config.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/device/device.h"

#if defined(ABSL_HAVE_ADDRESS_SANITIZER) || defined(FERRY_ADDRESS_SANITIZER)
#include <sanitizer/asan_interface.h>
#endif

namespace ferry::internal {
namespace {

// The cache may hold this much beyond twice the peak.
constexpr size_t kSlack = 64 * kMiB;

// Eight sizes to each power of two, so that changing shapes share blocks.
size_t CapacityFor(size_t size) {
  return RoundUp(size, std::max(std::bit_floor(size) / 8, Device::kAlignment));
}

// Lets AddressSanitizer see through the cache.
void SetUsableBytes(void* data, size_t usable, size_t capacity) {
#if defined(ABSL_HAVE_ADDRESS_SANITIZER) || defined(FERRY_ADDRESS_SANITIZER)
  __asan_poison_memory_region(data, capacity);
  __asan_unpoison_memory_region(data, usable);
#endif
}

}  // namespace

BlockCache::~BlockCache() { TrimTo(0); }

void* BlockCache::Allocate(size_t size) {
  const size_t capacity = CapacityFor(size);
  void* data = nullptr;
  // The block freed last is the likeliest to be in the processor's cache.
  const auto [first, last] = cached_.equal_range(capacity);
  if (first != last) {
    data = std::prev(last)->second;
    cached_.erase(std::prev(last));
  } else {
    TrimTo((2 * stats_.peak_allocated_bytes) + kSlack);
    data = std::aligned_alloc(Device::kAlignment, capacity);
    if (data == nullptr) {
      TrimTo(0);
      data = std::aligned_alloc(Device::kAlignment, capacity);
    }
    if (data == nullptr) return nullptr;
    ++stats_.driver_allocations;
    stats_.reserved_bytes += capacity;
  }
  SetUsableBytes(data, size, capacity);
  live_.emplace(data, Block{.size = size, .capacity = capacity});
  stats_.allocated_bytes += size;
  stats_.peak_allocated_bytes =
      std::max(stats_.peak_allocated_bytes, stats_.allocated_bytes);
  return data;
}

bool BlockCache::Free(void* data, size_t size) {
  const auto it = live_.find(data);
  if (it == live_.end() || it->second.size != size) return false;
  SetUsableBytes(data, 0, it->second.capacity);
  cached_.emplace(it->second.capacity, data);
  live_.erase(it);
  stats_.allocated_bytes -= size;
  return true;
}

void BlockCache::TrimTo(size_t bytes) {
  while (stats_.reserved_bytes > bytes && !cached_.empty()) {
    const auto largest = std::prev(cached_.end());
    stats_.reserved_bytes -= largest->first;
    std::free(largest->second);
    cached_.erase(largest);
  }
}

bool BlockCache::Contains(const void* data) const {
  auto it = live_.upper_bound(data);
  if (it == live_.begin()) return false;
  --it;
  return reinterpret_cast<uintptr_t>(data) -
             reinterpret_cast<uintptr_t>(it->first) <
         it->second.size;
}

}  // namespace ferry::internal
