#include "ferry/autograd_hooks/planning/flow_network.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace ferry::internal {

void FlowNetwork::AddEdge(uint32_t from, uint32_t to, int64_t capacity) {
  edges_.push_back({to, first_[from], capacity});
  first_[from] = edges_.size() - 1;
  edges_.push_back({from, first_[to], 0});
  first_[to] = edges_.size() - 1;
}

std::vector<bool> FlowNetwork::SourceSide() && {
  while (FindLevels()) Saturate();
  std::vector<bool> reached(first_.size());
  for (size_t i = 0; i < reached.size(); ++i) reached[i] = levels_[i] != kEnd;
  return reached;
}

// Numbers the nodes by their distance from the source, and says whether more
// can flow to the sink.
bool FlowNetwork::FindLevels() {
  levels_.assign(first_.size(), kEnd);
  levels_[kSource] = 0;
  std::vector<uint32_t> queue = {kSource};
  for (size_t i = 0; i < queue.size(); ++i) {
    for (uint32_t at = first_[queue[i]]; at != kEnd; at = edges_[at].next) {
      const Edge& edge = edges_[at];
      if (edge.left == 0 || levels_[edge.to] != kEnd) continue;
      levels_[edge.to] = levels_[queue[i]] + 1;
      queue.push_back(edge.to);
    }
  }
  return levels_[kSink] != kEnd;
}

// Fills every shortest path. Chains can be long, so it does not recurse.
void FlowNetwork::Saturate() {
  std::vector<uint32_t> untried = first_;
  std::vector<uint32_t> path;
  while (true) {
    const uint32_t node = path.empty() ? kSource : edges_[path.back()].to;
    if (node == kSink) {
      int64_t flow = kInfinite;
      for (const uint32_t at : path) flow = std::min(flow, edges_[at].left);
      for (const uint32_t at : path) {
        edges_[at].left -= flow;
        edges_[at ^ 1].left += flow;
      }
      path.clear();
      continue;
    }
    uint32_t& at = untried[node];
    while (at != kEnd && (edges_[at].left == 0 ||
                          levels_[edges_[at].to] != levels_[node] + 1)) {
      at = edges_[at].next;
    }
    if (at != kEnd) {
      path.push_back(at);
    } else if (path.empty()) {
      return;
    } else {
      levels_[node] = kEnd - 1;  // A dead end.
      path.pop_back();
    }
  }
}

}  // namespace ferry::internal
