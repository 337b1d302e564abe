#ifndef FERRY_AUTOGRAD_HOOKS_PROFILING_OPERATION_GRAPH_H_
#define FERRY_AUTOGRAD_HOOKS_PROFILING_OPERATION_GRAPH_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/profiling/sites.h"
#include "ferry/autograd_hooks/step_profile.h"
#include "ferry/memory/dtype.h"

namespace ferry::internal {

// Whether an event is one of the trainer's calls. The others come from
// destructors, whose order says nothing about which kind of step this is.
inline bool IsCall(StepProfile::EventKind kind) {
  return kind != StepProfile::EventKind::kRelease &&
         kind != StepProfile::EventKind::kForget;
}

// The operations of one step that might be replayed, and the storages that they
// read and wrote.
struct OperationGraph {
  struct Value {
    size_t size = 0;
    DType dtype = DType::kBytes;
    uint32_t item = kNoIndex;  // Until Seal, only if autograd saved it.
    // It is needed beyond the block that made it, and so is never recomputed.
    bool leaves_block = false;
  };

  struct Operation {
    uint64_t site = 0;
    uint64_t signature = 0;
    uint32_t call = 0;  // The number of the step's calls before it.
    bool in_place = false;
    std::vector<uint32_t> inputs = {};  // Indices of values.
    std::vector<uint32_t> outputs = {};
  };

  // Ends recording. Values that the step did not save become further items.
  void Seal(const StepProfile& outline);

  // Adds those items, and the operations as recipes, to a profile of the same
  // kind of step at any size.
  void AddTo(StepProfile& profile, const Sites& sites) const;

  std::vector<Value> values;
  std::vector<Operation> operations;

  // Set by Seal.
  absl::flat_hash_map<uint64_t, uint32_t> by_site;
  size_t item_count = 0;
  size_t saved_bytes = 0;
  size_t first_recipe = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_OPERATION_GRAPH_H_
