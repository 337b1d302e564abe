#ifndef FERRY_AUTOGRAD_HOOKS_MEMORY_GAUGE_H_
#define FERRY_AUTOGRAD_HOOKS_MEMORY_GAUGE_H_

#include <cstddef>
#include <cstdint>
#include <functional>

namespace ferry {

// The state of the allocator from which a trainer gets its device memory.
struct MemoryReading {
  size_t in_use = 0;
  size_t peak_in_use = 0;
  // The sum of all allocations ever, which bounds the peak between readings.
  uint64_t allocated_total = 0;
  size_t reserved = 0;  // What it holds of the card, in use or not.
  // The part of that which is free, but in blocks that it cannot give back.
  size_t fragmented = 0;
  double usable_share = 1;  // The most of the card that it may take.
  // False if `in_use` leaves out the saved tensors.
  bool includes_saved = true;
  // Rises after allocations that later steps will not repeat, such as those of
  // a compiler's benchmarks. No step is refused or counted because of them,
  // and a step after a rise is not expected to need what the last one did.
  uint64_t disturbances = 0;
  // How often it has had to empty its cache to find room.
  uint64_t retries = 0;
};

// Called on any thread, for every save and use, under the policy's lock. It
// must be quick, and must not call Ferry.
using MemoryGauge = std::function<MemoryReading()>;

}  // namespace ferry

#endif  // FERRY_AUTOGRAD_HOOKS_MEMORY_GAUGE_H_
