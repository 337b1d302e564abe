#ifndef FERRY_AUTOGRAD_HOOKS_LINEAGE_H_
#define FERRY_AUTOGRAD_HOOKS_LINEAGE_H_

#include <cstdint>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/profiling/operation_graph.h"
#include "ferry/autograd_hooks/profiling/sites.h"
#include "ferry/autograd_hooks/profiling/step_tracker.h"
#include "ferry/autograd_hooks/saved_view.h"

namespace ferry::internal {

// Where each storage of the forward pass in progress came from, as far as
// recorded operations tell.
struct Lineage {
  struct Value {
    // Null unless its operation may be replayed. Dropping one releases saves,
    // so that must not happen under the store's lock.
    std::shared_ptr<StoredRecipe> maker;
    uint64_t block = 0;
    uint32_t node = kNoIndex;  // In the graph being recorded.
    uint32_t item = kNoIndex;  // In the plan.
  };

  // The operation that can make `value` again for a reader in the present
  // block, or null. A block's weights may be absent while another's backward
  // runs, and its input is what gradient checkpointing would keep. So a value
  // that is needed beyond its block is never recomputed.
  std::shared_ptr<StoredRecipe> MakerFor(const Value& value,
                                         OperationGraph* recording) const {
    if (value.block == block) return value.maker;
    if (recording != nullptr && value.node != kNoIndex) {
      recording->values[value.node].leaves_block = true;
    }
    return nullptr;
  }

  absl::flat_hash_map<Identity, Value> values;
  uint64_t step = 0;
  uint64_t block = 0;
  bool has_recipes = false;
};

// From the best to the worst.
enum class Verdict : uint8_t {
  kProven,
  kProvenSoFar,  // The trainer still holds an input, and could write to it.
  kPending,      // The device has yet to reach a comparison.
  kUnproven,
};

// Whether every operation has been proven that would have to run to make the
// results of `recipe` again.
Verdict JudgeReplay(const StoredRecipe& recipe, const Sites& sites);

// Follows a result of `recipe` to its new identity.
void RenameOutput(StoredRecipe& recipe, const Identity& from,
                  const Identity& to);

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_LINEAGE_H_
