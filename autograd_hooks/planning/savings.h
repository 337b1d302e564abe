#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_SAVINGS_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_SAVINGS_H_

#include <cstdint>
#include <vector>

#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/planning/recompute_graph.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::internal {

// The host's time to compress or offload a storage and restore it, and to
// record and replay an operation. It is hidden only if the device is the
// bottleneck, so few large moves beat many small ones.
struct HostNanos {
  double per_coding = 30'000;
  double per_offload = 60'000;
  double per_operation = 8'000;
};

// In a CUDA graph, only the gaps between nodes are left.
inline constexpr HostNanos kGraphNanos = {3000, 10'000, 1500};

// One way to save bytes with no copy: compressing an item, or changing which
// recipes are active.
struct Saving {
  std::vector<uint32_t> toggled = {};  // Recipes.
  uint32_t item = kNoIndex;
  double fraction = 0;  // What compression leaves of the item.
  // The time for each byte, in steps of a fifth.
  int price = 0;
  uint32_t position = 0;
  // What it saves together with all that come before it.
  double running_bytes = 0;
};

// All savings, the cheapest first. Within a price, earlier items come first:
// they are idle for longer. If `fixed` is not empty, it says which recipes are
// active, and only compression is listed.
//
// At any price for a byte, the best choice of recipes is a minimum cut. A
// saving is one connected part of the difference between the cuts at two
// neighbouring prices. The list therefore runs from keeping everything, through
// selective checkpointing, to keeping only the input of each segment.
std::vector<Saving> ListSavings(const StepProfile& profile,
                                const RecomputeGraph& graph, bool compress,
                                const std::vector<bool>& fixed,
                                HostNanos host = {});

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_SAVINGS_H_
