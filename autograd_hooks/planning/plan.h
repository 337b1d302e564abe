#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_PLAN_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_PLAN_H_

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "ferry/autograd_hooks/options.h"

namespace ferry::internal {

// Stands for no item and for no recompute function.
inline constexpr uint32_t kNoIndex = std::numeric_limits<uint32_t>::max();

// Recompute functions whose inputs are recomputed are followed this deep.
inline constexpr int MaxRecipeDepth(RecomputeMode mode) {
  return mode == RecomputeMode::kAuto ? 256 : 8;
}

// Smaller storages free too little to be worth a move, while there are others.
inline constexpr size_t kSmallSize = size_t{1} << 20;

// Advice for a step that goes as a profiled one did. The scheduler is right and
// within its budget whatever a plan says; a good plan only makes it fast.
//
// Time is counted in uses: use u is the step's u-th call of Unpack.
struct Plan {
  struct Item {
    // When the item is needed, by backward or for recompute. Ascending.
    absl::InlinedVector<uint32_t, 2> uses;
    // For each of those, the use from which it may be fetched. Where this is
    // missing or kNoIndex, it is fetched once there is room.
    absl::InlinedVector<uint32_t, 2> fetch_from;
    // The budget will force it out, so its copy should start at once.
    bool offload = false;
    // The trainer will hold it anyway.
    bool held = false;
    // The share of its size that compression should leave; 0 not to compress.
    double coded_fraction = 0;
  };

  // The next run of saves after some use, which fetches must leave room for.
  struct ComingSaves {
    uint32_t before_use = kNoIndex;
    size_t growth = 0;
  };

  std::vector<Item> items;
  std::vector<bool> active_recipes;
  std::vector<ComingSaves> coming_saves;  // One for each use.
  // Room that fetches leave for decompression, recompute and the allocator.
  size_t headroom = 0;
  // Items below this size are the last to be offloaded.
  size_t small_size = kSmallSize;
  // The share of the possible savings from compression and recompute taken.
  double effort = 0;
  // The time for which compute is expected to wait for copies.
  double stall_nanos = 0;
  bool exceeds_pinned_limit = false;
  // False to fetch only on demand, which shows what room fetches could use.
  bool prefetches = true;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_PLAN_H_
