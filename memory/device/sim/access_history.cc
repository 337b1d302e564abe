#include "ferry/memory/device/sim/access_history.h"

#include <cstddef>
#include <iterator>
#include <vector>

#include "ferry/memory/device/sim/vector_clock.h"

namespace ferry::internal::sim {

const AccessHistory::Use* AccessHistory::FindConflict(
    size_t begin, size_t end, bool write, const VectorClock& clock) const {
  for (auto it = std::prev(segments_.upper_bound(begin));
       it != segments_.end() && it->first < end; ++it) {
    for (const Use& use : it->second) {
      if ((write || use.write) && !clock.Covers(use.epoch)) return &use;
    }
  }
  return nullptr;
}

void AccessHistory::Add(size_t begin, size_t end, const Use& use) {
  SplitAt(begin);
  SplitAt(end);
  const auto first = segments_.find(begin);
  const auto last = segments_.find(end);
  if (use.write) {
    first->second.assign(1, use);
    segments_.erase(std::next(first), last);
    return;
  }
  for (auto it = first; it != last; ++it) {
    std::erase_if(it->second, [&](const Use& old) {
      return !old.write && old.epoch.lane == use.epoch.lane;
    });
    it->second.push_back(use);
  }
}

void AccessHistory::SplitAt(size_t offset) {
  const auto next = segments_.upper_bound(offset);
  segments_.try_emplace(next, offset, std::prev(next)->second);
}

}  // namespace ferry::internal::sim
