#include "ferry/memory/free_list.h"

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <utility>
#include <vector>

#include "ferry/memory/base/byte_size.h"

namespace ferry::internal {

void FreeList::Insert(Extent extent) {
  const auto absorb = [&](Map::iterator it) {
    const Extent other = Remove(it);
    extent.address = std::min(extent.address, other.address);
    extent.size += other.size;
    extent.fences.Merge(other.fences);
  };
  const auto next = by_address_.lower_bound(extent.address);
  assert(next == by_address_.end() ||
         extent.address + extent.size <= next->first);
  if (next != by_address_.begin()) {
    const Extent& before = std::prev(next)->second;
    assert(before.address + before.size <= extent.address);
    if (before.slab == extent.slab &&
        before.address + before.size == extent.address) {
      absorb(std::prev(next));
    }
  }
  if (next != by_address_.end() && next->second.slab == extent.slab &&
      extent.address + extent.size == next->first) {
    absorb(next);
  }
  Add(std::move(extent));
}

void FreeList::Add(Extent extent) {
  const uintptr_t address = extent.address;
  bytes_ += extent.size;
  if (spare_address_node_.empty()) {
    by_size_.emplace(extent.size, address);
    by_address_.emplace(address, std::move(extent));
    return;
  }
  spare_size_node_.value() = {extent.size, address};
  by_size_.insert(std::exchange(spare_size_node_, {}));
  spare_address_node_.key() = address;
  spare_address_node_.mapped() = std::move(extent);
  by_address_.insert(std::exchange(spare_address_node_, {}));
}

std::optional<Extent> FreeList::TakeBestFit(size_t size) {
  const auto fit = by_size_.lower_bound({size, 0});
  if (fit == by_size_.end()) return std::nullopt;
  Extent extent = Remove(by_address_.find(fit->second));
  if (extent.size > size) {
    Add({extent.address + size, extent.size - size, extent.slab,
         extent.fences});
    extent.size = size;
  }
  return extent;
}

std::optional<Extent> FreeList::TakeUpTo(size_t size) {
  if (by_size_.empty()) return std::nullopt;
  return TakeBestFit(std::min(size, by_size_.rbegin()->first));
}

std::optional<Extent> FreeList::TakeExactly(uintptr_t address, size_t size) {
  const auto it = by_address_.find(address);
  if (it == by_address_.end() || it->second.size != size) return std::nullopt;
  return Remove(it);
}

std::vector<Extent> FreeList::TakeAll() {
  std::vector<Extent> all;
  all.reserve(count());
  while (!by_address_.empty()) all.push_back(Remove(by_address_.begin()));
  return all;
}

Extent FreeList::Remove(Map::iterator it) {
  Extent extent = std::exchange(it->second, {});
  spare_address_node_ = by_address_.extract(it);
  spare_size_node_ = by_size_.extract({extent.size, extent.address});
  bytes_ -= extent.size;
  return extent;
}

size_t NextSlabSize(size_t request, size_t reserved, size_t room) {
  constexpr size_t kPage = 4 * kKiB;
  // Small pools double, so that they too consist of few slabs.
  const size_t wanted =
      std::max(std::clamp(reserved, 2 * kMiB, 16 * kMiB), reserved / 32);
  const size_t requests = std::max<size_t>(wanted / request, 1);
  return std::min(RoundUp(requests * request, kPage), room);
}

size_t NextSlabSizeForPieces(size_t request, size_t free, size_t reserved,
                             size_t room) {
  assert(free < request);
  if (request < 32 * kMiB) return NextSlabSize(request - free, reserved, room);
  return std::min(RoundUp(request - free, 2 * kMiB), room);
}

}  // namespace ferry::internal
