#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_RECOMPUTE_GRAPH_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_RECOMPUTE_GRAPH_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::internal {

// Which items of a valid profile can be computed from which. A choice of
// recipes is a flag for each, which says that it is active. An item is then
// kept if backward or an active recipe reads it and no active recipe makes it.
// Immutable; it refers to the profile.
//
// Note [Segments]
// Replaying a chain brings back all of its saved results at once. So a chain
// that saves too much is cut where the fewest bytes cross, and those are never
// recomputed. In a transformer that finds the residual stream.
class RecomputeGraph {
 public:
  // See Note [Segments] for `segment_bytes`.
  RecomputeGraph(const StepProfile& profile, const SavedTensorOptions& options,
                 size_t segment_bytes);

  // The choice with the least sum of its recipes' `run_nanos` and its kept
  // items' `keep_nanos`. That is a minimum cut.
  std::vector<bool> Cheapest(absl::Span<const double> run_nanos,
                             absl::Span<const double> keep_nanos) const;

  // Turns off the recipes that cannot run, and those that nothing needs.
  void Prune(std::vector<bool>& active) const;

  // Splits `recipes` into groups that share no item whose fate they decide.
  std::vector<std::vector<uint32_t>> Groups(
      absl::Span<const uint32_t> recipes) const;

  bool IsKept(uint32_t item, const std::vector<bool>& active) const;
  bool IsMovable(uint32_t item) const { return movable_[item]; }

  // The event at which an item is first saved or read, or a recipe first runs.
  uint32_t ItemPosition(uint32_t item) const { return item_positions_[item]; }
  uint32_t RecipePosition(uint32_t recipe) const {
    return recipe_positions_[recipe];
  }

  // Whether Note [Segments] has made any cut.
  bool is_cut() const { return is_cut_; }

 private:
  void Split(size_t begin, size_t end, size_t segment_bytes);
  std::vector<int64_t> Crossing(size_t begin, size_t end) const;
  size_t SavedBytes(uint32_t recipe) const;

  const StepProfile& profile_;
  const std::vector<uint32_t> order_;
  std::vector<uint32_t> ranks_;  // Each recipe's place in `order_`.
  std::vector<uint32_t> makers_;
  std::vector<std::vector<uint32_t>> readers_;  // In order.
  std::vector<bool> saved_;
  std::vector<bool> movable_;
  std::vector<uint32_t> item_positions_;
  std::vector<uint32_t> recipe_positions_;
  bool is_cut_ = false;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_RECOMPUTE_GRAPH_H_
