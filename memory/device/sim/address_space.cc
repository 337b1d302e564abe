#include "ferry/memory/device/sim/address_space.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <iterator>
#include <memory>
#include <utility>
#include <vector>

#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/device/device.h"

namespace ferry::internal::sim {
namespace {

// The simulated pool grows in these steps.
constexpr size_t kGranule = 2 * kMiB;

// Freed blocks are kept, to be reused and recognised, up to this much beyond
// the peak.
constexpr size_t kSlack = 64 * kMiB;

// At least one byte more, so that an overrun never lands in a neighbour.
size_t CapacityFor(size_t size) {
  return RoundUp(size + 1, Device::kAlignment);
}

uintptr_t Address(const void* data) {
  return reinterpret_cast<uintptr_t>(data);
}

}  // namespace

std::shared_ptr<Region> AddressSpace::Find(const void* data) const {
  auto it = regions_.upper_bound(Address(data));
  if (it == regions_.begin()) return nullptr;
  --it;
  return Address(data) - it->first < it->second->size ? it->second : nullptr;
}

std::shared_ptr<Region> AddressSpace::Allocate(size_t size, size_t lane,
                                               bool may_reuse) {
  auto region = std::make_shared<Region>();
  const size_t capacity = CapacityFor(size);
  const auto next = reusable_.lower_bound({lane, capacity + 1, 0});
  if (may_reuse && next != reusable_.begin() &&
      std::prev(next)->first > FreeKey(lane, capacity, 0)) {
    region->bytes = std::prev(next)->second->bytes;
    Forget(std::prev(next)->second);
  } else {
    void* data = std::aligned_alloc(Device::kAlignment, capacity);
    if (data == nullptr) return nullptr;
    region->bytes.reset(data, [](void* bytes) { std::free(bytes); });
  }
  region->data = static_cast<std::byte*>(region->bytes.get());
  region->size = size;
  region->lane = lane;
  regions_.emplace(Address(region->data), region);

  stats_.allocated_bytes += size;
  stats_.peak_allocated_bytes =
      std::max(stats_.peak_allocated_bytes, stats_.allocated_bytes);
  if (stats_.allocated_bytes > stats_.reserved_bytes) {
    stats_.reserved_bytes = RoundUp(stats_.allocated_bytes, kGranule);
    ++stats_.driver_allocations;
  }
  return region;
}

void AddressSpace::Free(const std::shared_ptr<Region>& region, size_t lane) {
  stats_.allocated_bytes -= region->size;
  region->lane = lane;
  region->freed_at = ++frees_;
  const size_t capacity = CapacityFor(region->size);
  reusable_.emplace(FreeKey(lane, capacity, frees_), region);
  freed_.emplace(frees_, region);
  freed_bytes_ += capacity;
  while (freed_bytes_ > stats_.peak_allocated_bytes + kSlack) {
    Forget(freed_.begin()->second);
  }
}

void AddressSpace::Detach(const Region& region) {
  if (region.space == MemorySpace::kDevice) {
    stats_.allocated_bytes -= region.size;
  }
  regions_.erase(Address(region.data));
}

bool AddressSpace::Pin(void* data, size_t size) {
  const auto next = regions_.lower_bound(Address(data) + size);
  if (next != regions_.begin() &&
      std::prev(next)->first + std::prev(next)->second->size > Address(data)) {
    return false;
  }
  auto region = std::make_shared<Region>();
  region->data = static_cast<std::byte*>(data);
  region->size = size;
  region->space = MemorySpace::kPinned;
  regions_.emplace(Address(data), std::move(region));
  ++stats_.driver_allocations;
  return true;
}

void AddressSpace::Trim() {
  while (!freed_.empty()) Forget(freed_.begin()->second);
  stats_.reserved_bytes = RoundUp(stats_.allocated_bytes, kGranule);
}

std::vector<std::shared_ptr<Region>> AddressSpace::LiveRegions() const {
  std::vector<std::shared_ptr<Region>> live;
  for (const auto& [address, region] : regions_) {
    if (region->freed_at == 0) live.push_back(region);
  }
  return live;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): outlives its entries.
void AddressSpace::Forget(std::shared_ptr<Region> freed) {
  const size_t capacity = CapacityFor(freed->size);
  freed_bytes_ -= capacity;
  reusable_.erase({freed->lane, capacity, freed->freed_at});
  freed_.erase(freed->freed_at);
  regions_.erase(Address(freed->data));
}

}  // namespace ferry::internal::sim
