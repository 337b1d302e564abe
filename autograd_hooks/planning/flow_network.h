#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_FLOW_NETWORK_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_FLOW_NETWORK_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ferry::internal {

// Finds a minimum cut, by Dinic's algorithm. Thread-compatible.
class FlowNetwork {
 public:
  static constexpr uint32_t kSource = 0;
  static constexpr uint32_t kSink = 1;
  // No cut crosses an edge of this capacity, if another cut exists.
  static constexpr int64_t kInfinite = int64_t{1} << 61;

  // `nodes` includes the source and the sink.
  explicit FlowNetwork(size_t nodes) : first_(nodes, kEnd) {}

  void AddEdge(uint32_t from, uint32_t to, int64_t capacity);

  // For each node, whether it is on the source's side of the minimum cut that
  // has the fewest nodes there.
  std::vector<bool> SourceSide() &&;

 private:
  static constexpr uint32_t kEnd = ~uint32_t{0};

  // Edge i ^ 1 is the reverse of edge i.
  struct Edge {
    uint32_t to;
    uint32_t next;
    int64_t left;
  };

  bool FindLevels();
  void Saturate();

  std::vector<uint32_t> first_;
  std::vector<Edge> edges_;
  std::vector<uint32_t> levels_;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_FLOW_NETWORK_H_
