#include "ferry/autograd_hooks/planning/recompute_graph.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/planning/flow_network.h"
#include "ferry/autograd_hooks/planning/sizing.h"

namespace ferry::internal {
namespace {

using Kind = StepProfile::EventKind;

// Cutting a chain with fewer saved results than this would keep most of them.
constexpr size_t kMinSavesToSplit = 8;

// Capacities are whole numbers, so that rounding cannot blur a cut.
int64_t Capacity(double nanos) {
  return std::llround(std::clamp(nanos, 0.0, 1e11));
}

}  // namespace

RecomputeGraph::RecomputeGraph(const StepProfile& profile,
                               const SavedTensorOptions& options,
                               size_t segment_bytes)
    : profile_(profile),
      order_(profile.RecipesInOrder()),
      ranks_(order_.size()),
      makers_(profile.items.size(), kNoIndex),
      readers_(profile.items.size()),
      saved_(profile.items.size()),
      item_positions_(profile.items.size(), kNoIndex) {
  for (const StepProfile::Item& item : profile.items) {
    movable_.push_back(!item.held &&
                       PlacementForSize(item.placement, item.size,
                                        options.min_size) != Placement::kKeep);
  }
  for (const StepProfile::Recipe& recipe : profile.recipes) {
    recipe_positions_.push_back(recipe.position);
  }
  for (uint32_t i = 0; i < profile.events.size(); ++i) {
    const StepProfile::Event& event = profile.events[i];
    if (event.kind == Kind::kDeclare) recipe_positions_[event.index] = i;
    if (event.kind != Kind::kSave || saved_[event.index]) continue;
    saved_[event.index] = true;
    item_positions_[event.index] = i;
  }
  for (uint32_t rank = 0; rank < order_.size(); ++rank) {
    const uint32_t index = order_[rank];
    const StepProfile::Recipe& recipe = profile.recipes[index];
    ranks_[index] = rank;
    if (recipe.outputs.empty()) continue;
    for (const uint32_t input : recipe.inputs) {
      readers_[input].push_back(index);
      item_positions_[input] =
          std::min(item_positions_[input], recipe_positions_[index]);
    }
    for (const uint32_t output : recipe.outputs) {
      if (movable_[output]) makers_[output] = index;
    }
  }
  if (options.recompute == RecomputeMode::kAuto) {
    Split(0, order_.size(), segment_bytes);
  }
}

size_t RecomputeGraph::SavedBytes(uint32_t recipe) const {
  size_t bytes = 0;
  for (const uint32_t output : profile_.recipes[recipe].outputs) {
    if (saved_[output]) bytes += profile_.items[output].size;
  }
  return bytes;
}

// Element i is the size of the items that recipes from `begin` on make before
// the one at `begin` + i, and that it or a later one reads.
std::vector<int64_t> RecomputeGraph::Crossing(size_t begin, size_t end) const {
  std::vector<int64_t> crossing(end - begin + 1);
  for (size_t rank = begin; rank < end; ++rank) {
    for (const uint32_t item : profile_.recipes[order_[rank]].outputs) {
      if (makers_[item] == kNoIndex || readers_[item].empty()) continue;
      const size_t last = ranks_[readers_[item].back()];
      const auto size = static_cast<int64_t>(profile_.items[item].size);
      crossing[rank + 1 - begin] += size;
      crossing[std::min(last + 1, end) - begin] -= size;
    }
  }
  std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());
  return crossing;
}

void RecomputeGraph::Split(size_t begin, size_t end, size_t segment_bytes) {
  std::vector<size_t> before = {0};  // The saved bytes before each recipe.
  size_t largest = 0;
  size_t saves = 0;
  for (size_t rank = begin; rank < end; ++rank) {
    const size_t bytes = SavedBytes(order_[rank]);
    before.push_back(before.back() + bytes);
    largest = std::max(largest, bytes);
    saves += bytes > 0 ? 1 : 0;
  }
  const size_t total = before.back();
  const size_t count = end - begin;
  const bool heavy =
      total - largest > segment_bytes && saves >= kMinSavesToSplit;
  const bool deep =
      std::cmp_greater(count, MaxRecipeDepth(RecomputeMode::kAuto));
  if (!heavy && !deep) return;

  const std::vector<int64_t> crossing = Crossing(begin, end);
  if (std::find(&crossing[1], &crossing[count], 0) != &crossing[count]) {
    // It consists of separate chains.
    for (size_t from = 0, i = 1; i <= count; ++i) {
      if (i < count && crossing[i] != 0) continue;
      Split(begin + std::exchange(from, i), begin + i, segment_bytes);
    }
    return;
  }
  // Among the middle half, the narrowest place that is nearest to the middle.
  const auto badness = [&](size_t i) {
    const double share = heavy ? static_cast<double>(before[i]) / total
                               : static_cast<double>(i) / count;
    const double distance = std::abs(share - 0.5);
    return std::pair(distance > 0.3 ? FlowNetwork::kInfinite : crossing[i],
                     distance);
  };
  size_t best = count / 2;
  for (size_t i = 1; i < count; ++i) {
    if (badness(i) < badness(best)) best = i;
  }
  const size_t cut = begin + best;
  for (size_t rank = begin; rank < cut; ++rank) {
    for (const uint32_t item : profile_.recipes[order_[rank]].outputs) {
      if (!readers_[item].empty() && ranks_[readers_[item].back()] >= cut) {
        makers_[item] = kNoIndex;
      }
    }
  }
  is_cut_ = true;
  Split(begin, cut, segment_bytes);
  Split(cut, end, segment_bytes);
}

// On the source's side are the items that are needed and the recipes that are
// active. The edges that the cut crosses are then exactly the costs.
std::vector<bool> RecomputeGraph::Cheapest(
    absl::Span<const double> run_nanos,
    absl::Span<const double> keep_nanos) const {
  constexpr int64_t kInfinite = FlowNetwork::kInfinite;
  const auto recipe_node = [](uint32_t recipe) { return 2 + recipe; };
  const auto maker_node = [&](uint32_t item) {
    return makers_[item] == kNoIndex ? FlowNetwork::kSink
                                     : recipe_node(makers_[item]);
  };
  FlowNetwork network(2 + order_.size() + makers_.size());
  for (uint32_t i = 0; i < order_.size(); ++i) {
    const StepProfile::Recipe& recipe = profile_.recipes[i];
    if (recipe.outputs.empty()) continue;
    network.AddEdge(recipe_node(i), FlowNetwork::kSink, Capacity(run_nanos[i]));
    if (recipe.in_place) {
      network.AddEdge(recipe_node(i), maker_node(recipe.inputs[0]), kInfinite);
    }
  }
  for (uint32_t item = 0; item < makers_.size(); ++item) {
    if (!movable_[item] && saved_[item]) continue;
    const int64_t cost = Capacity(keep_nanos[item]);
    if (saved_[item]) {
      if (makers_[item] == kNoIndex) continue;
      network.AddEdge(FlowNetwork::kSource, maker_node(item), cost);
    } else if (!readers_[item].empty()) {
      const uint32_t node = recipe_node(order_.size() + item);
      network.AddEdge(node, maker_node(item), cost);
      for (const uint32_t reader : readers_[item]) {
        network.AddEdge(recipe_node(reader), node, kInfinite);
      }
    }
  }
  const std::vector<bool> side = std::move(network).SourceSide();
  std::vector<bool> active(order_.size());
  for (uint32_t i = 0; i < order_.size(); ++i) active[i] = side[recipe_node(i)];
  return active;
}

void RecomputeGraph::Prune(std::vector<bool>& active) const {
  for (const uint32_t index : order_) {
    const StepProfile::Recipe& recipe = profile_.recipes[index];
    if (!active[index] || !recipe.in_place) continue;
    const uint32_t maker = makers_[recipe.inputs[0]];
    active[index] = maker != kNoIndex && active[maker];
  }
  const auto is_active = [&](uint32_t recipe) -> bool {
    return active[recipe];
  };
  const auto is_needed = [&](uint32_t item) {
    return makers_[item] != kNoIndex &&
           (saved_[item] || std::ranges::any_of(readers_[item], is_active));
  };
  for (size_t rank = order_.size(); rank-- > 0;) {
    const uint32_t index = order_[rank];
    active[index] =
        active[index] &&
        std::ranges::any_of(profile_.recipes[index].outputs, is_needed);
  }
}

std::vector<std::vector<uint32_t>> RecomputeGraph::Groups(
    absl::Span<const uint32_t> recipes) const {
  std::vector<size_t> parents(recipes.size());
  std::iota(parents.begin(), parents.end(), 0);
  const auto root = [&](size_t i) {
    while (parents[i] != i) i = parents[i] = parents[parents[i]];
    return i;
  };
  absl::flat_hash_map<uint32_t, size_t> first_to_touch;
  for (size_t i = 0; i < recipes.size(); ++i) {
    const StepProfile::Recipe& recipe = profile_.recipes[recipes[i]];
    for (const auto* items : {&recipe.inputs, &recipe.outputs}) {
      for (const uint32_t item : *items) {
        if (makers_[item] == kNoIndex) continue;
        parents[root(i)] = root(first_to_touch.emplace(item, i).first->second);
      }
    }
  }
  std::vector<std::vector<uint32_t>> groups(recipes.size());
  for (size_t i = 0; i < recipes.size(); ++i) {
    groups[root(i)].push_back(recipes[i]);
  }
  std::erase_if(groups, [](const auto& group) { return group.empty(); });
  return groups;
}

bool RecomputeGraph::IsKept(uint32_t item,
                            const std::vector<bool>& active) const {
  if (makers_[item] != kNoIndex && active[makers_[item]]) return false;
  return saved_[item] ||
         std::ranges::any_of(readers_[item],
                             [&](uint32_t reader) { return active[reader]; });
}

}  // namespace ferry::internal
