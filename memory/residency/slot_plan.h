#ifndef FERRY_MEMORY_RESIDENCY_SLOT_PLAN_H_
#define FERRY_MEMORY_RESIDENCY_SLOT_PLAN_H_

#include <cstddef>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace ferry::internal {

// Decides where streamed bytes lie on the device. It knows no device.
struct SlotPlan {
  // A weight keeps its offset modulo this, so that kernels that choose their
  // code by alignment choose as they would without streaming.
  static constexpr size_t kAlignment = 256;

  // Bytes of one storage that one group uses. Storages and groups are numbered.
  struct Range {
    size_t storage = 0;
    size_t begin = 0;
    size_t end = 0;
    size_t group = 0;
  };

  // Ranges that overlap, merged: the unit that is fetched and written back.
  struct Extent {
    size_t storage = 0;
    size_t begin = 0;
    size_t size = 0;
    size_t group = 0;
    bool shared = false;       // By several groups.
    size_t device_offset = 0;  // In the group's slot, or in the shared block.
  };

  // Fails if `budget` does not hold one slot and the shared block.
  static absl::StatusOr<SlotPlan> Make(absl::Span<const Range> ranges,
                                       size_t groups, size_t budget);

  size_t device_bytes() const { return slots * slot_bytes + shared_bytes; }

  std::vector<Extent> extents;
  std::vector<size_t> extent_of_range;
  size_t slots = 0;
  size_t slot_bytes = 0;
  size_t shared_bytes = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_RESIDENCY_SLOT_PLAN_H_
