#ifndef FERRY_MEMORY_DEVICE_SIM_ADDRESS_SPACE_H_
#define FERRY_MEMORY_DEVICE_SIM_ADDRESS_SPACE_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "ferry/memory/device/device.h"
#include "ferry/memory/device/sim/access_history.h"

namespace ferry::internal::sim {

// One allocation or one pinned range. Queued work holds it, and so its bytes.
struct Region {
  std::byte* data = nullptr;
  size_t size = 0;
  MemorySpace space = MemorySpace::kDevice;
  std::shared_ptr<void> bytes;  // Null if pinned.
  size_t lane = 0;              // Where it was allocated, or else freed.
  uint64_t capture = 0;         // The capture that allocated it, if any.
  uint64_t freed_at = 0;        // Rises with each free; 0 while it is live.
  AccessHistory history;
};

// The simulated device's memory. As in a GPU's pool, a freed block is reused at
// once by the stream that freed it. Thread-compatible.
class AddressSpace {
 public:
  // The region around `data`, which may have been freed; or null.
  std::shared_ptr<Region> Find(const void* data) const;

  // Null if the system has no room.
  std::shared_ptr<Region> Allocate(size_t size, size_t lane, bool may_reuse);
  void Free(const std::shared_ptr<Region>& region, size_t lane);

  // Forgets a live region, which stays usable by the work that holds it.
  void Detach(const Region& region);

  // False if part of the range is taken.
  bool Pin(void* data, size_t size);

  void Trim();

  std::vector<std::shared_ptr<Region>> LiveRegions() const;
  DeviceStats& stats() { return stats_; }

 private:
  using FreeKey = std::tuple<size_t, size_t, uint64_t>;  // Lane, size, age.

  void Forget(std::shared_ptr<Region> freed);

  std::map<uintptr_t, std::shared_ptr<Region>> regions_;
  std::map<FreeKey, std::shared_ptr<Region>> reusable_;
  std::map<uint64_t, std::shared_ptr<Region>> freed_;  // Oldest first.
  size_t freed_bytes_ = 0;
  uint64_t frees_ = 0;
  DeviceStats stats_;
};

}  // namespace ferry::internal::sim

#endif  // FERRY_MEMORY_DEVICE_SIM_ADDRESS_SPACE_H_
