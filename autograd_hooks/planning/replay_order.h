#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_REPLAY_ORDER_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_REPLAY_ORDER_H_

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"

namespace ferry::internal {

// The recipes that have to run so that `last` can, and `last` itself, in the
// order of their first runs. Each runs once, and no more of their results are
// alive at a time than were in forward.
//
// `missing(recipe, add)` calls `add` with the maker of each input of `recipe`
// that is not at hand. `serial(recipe)` rises with the time of its first run.
template <typename Recipe, typename Missing, typename Serial>
std::vector<Recipe> ReplayOrder(Recipe last, Missing missing, Serial serial) {
  std::vector<Recipe> order = {std::move(last)};
  absl::flat_hash_set<Recipe> listed;
  for (size_t i = 0; i < order.size(); ++i) {
    const Recipe reader = order[i];
    missing(reader, [&](const Recipe& maker) {
      if (listed.insert(maker).second) order.push_back(maker);
    });
  }
  std::ranges::sort(order, {}, serial);
  return order;
}

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_REPLAY_ORDER_H_
