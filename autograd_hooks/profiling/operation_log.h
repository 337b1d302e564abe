#ifndef FERRY_AUTOGRAD_HOOKS_PROFILING_OPERATION_LOG_H_
#define FERRY_AUTOGRAD_HOOKS_PROFILING_OPERATION_LOG_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/profiling/known_step.h"
#include "ferry/autograd_hooks/profiling/operation_graph.h"
#include "ferry/autograd_hooks/profiling/sites.h"
#include "ferry/autograd_hooks/profiling/step_tracker.h"
#include "ferry/memory/pinned_pool.h"

namespace ferry::internal {

// Says what to do about each operation of a step, and records their graph for
// the kinds of step that lack one. Thread-compatible.
//
// Note [Operations with no plan]
// An operation that no plan knows stands by: what autograd saves of its results
// keeps its bytes, and is dropped only if it has to leave and the replay has
// been proven. A first step therefore checkpoints its oldest blocks, as many as
// it must.
//
// Note [Variations of a step]
// Steps that save the same tensors may still run slightly different operations.
// Attention pads its mask for some lengths, for example. The first step of such
// a variation leaves the plan and proves all that it runs. Later ones follow
// the plan: each operation takes the role of its like between the same two
// saves, and stands by if it has none. That may offload more than the plan
// does, so they leave it once pinned memory becomes scarce.
class OperationLog {
 public:
  enum class Role : uint8_t { kUnused, kPlanned, kStandby };

  struct Advice {
    Role role = Role::kUnused;
    bool prove = false;
    bool departs = false;  // The step leaves its plan here.
    // Code may be running that earlier operations were not proven with.
    bool unforeseen = false;
    // The plan has no room for its inputs, so it must keep none by itself.
    bool is_extra = false;
    // Where the plan's graph has it, or null.
    const OperationGraph::Operation* planned = nullptr;
  };

  // In a step that is `captured` nothing runs, so nothing can be proven.
  void BeginStep(const StepTracker& tracker, bool captured);

  // `kind` is null for a step that nothing is to be learned from. `graph` is
  // what TakeGraph gave.
  std::optional<OperationGraph> TakeGraph(const StepProfile& seen);
  void EndStep(KnownStep* kind, std::optional<OperationGraph> graph);

  // Follows `plan`, which is `kind`'s or null.
  void Follow(const KnownStep* kind, std::shared_ptr<const Plan> plan);

  // Whether any operation from now on could matter.
  bool wants_operations() const {
    return recording_.has_value() || plan_ == nullptr || plan_replays_;
  }

  // How many blocks with this hash the step has begun before.
  uint32_t CountBlock(uint64_t hash) { return blocks_[hash]++; }

  // `call` is the number of the step's calls so far.
  Advice Advise(uint64_t site, uint64_t signature, uint32_t call,
                const PinnedPool& pool);

  // Whether the step has left its plan's operations, and so the plan.
  bool departed() const { return departed_; }

  // The graph that the plan was made from.
  const std::shared_ptr<const OperationGraph>& graph() const { return graph_; }

  // The step's own graph, or null if it is not being recorded.
  OperationGraph* recording() { return recording_ ? &*recording_ : nullptr; }

  Sites& sites() { return sites_; }
  const Sites& sites() const { return sites_; }

 private:
  // `known` is null for a site that has never been proven.
  Advice FindRole(const Sites::Site* known, uint64_t site, uint64_t signature,
                  uint32_t call, const PinnedPool& pool);
  void ProveAgainIfDue();
  // These give an index into the plan's graph, or kNoIndex.
  uint32_t FindSite(uint64_t site) const;
  uint32_t FindLike(uint64_t signature, uint32_t call) const;

  Sites sites_;
  uint64_t step_ = 0;
  int rounds_of_proofs_ = 0;

  std::optional<OperationGraph> recording_;
  absl::flat_hash_map<uint64_t, uint32_t> blocks_;
  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<const OperationGraph> graph_;
  bool plan_replays_ = false;
  bool roomy_ = false;
  uint32_t next_ = 0;  // The operation of `graph_` after the last that ran.

  // Of the step in progress.
  bool captured_ = false;
  bool departed_ = false;
  bool varied_ = false;
  bool met_stale_ = false;
  uint32_t unmatched_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_OPERATION_LOG_H_
