#include "ferry/autograd_hooks/lineage.h"

#include <algorithm>
#include <vector>

#include "ferry/autograd_hooks/planning/replay_order.h"
#include "ferry/autograd_hooks/raw_saves.h"

namespace ferry::internal {

Verdict JudgeReplay(const StoredRecipe& recipe, const Sites& sites) {
  // An input with a fallback has its bytes, and is judged when it has to leave.
  const auto makers = [](const StoredRecipe* reader, auto add) {
    for (const SavedTensor& input : reader->inputs) {
      const Stored* stored = RawSaves::ViewOf(input).stored;
      if (stored != nullptr && stored->recomputable) add(stored->recipe.get());
    }
  };
  Verdict verdict = Verdict::kProven;
  for (const StoredRecipe* needed :
       ReplayOrder(&recipe, makers, &StoredRecipe::serial)) {
    if (!needed->is_operation()) continue;
    const Sites::Site* site = sites.Find(needed->site);
    if (site == nullptr || site->refuted) return Verdict::kUnproven;
    if (site->queued > 0) {
      verdict = Verdict::kPending;
    } else if (site->passes == 0 && (site->pending == 0 || !site->matched)) {
      return Verdict::kUnproven;
    } else if (site->pending > 0) {
      verdict = std::max(verdict, Verdict::kProvenSoFar);
    }
  }
  return verdict;
}

void RenameOutput(StoredRecipe& recipe, const Identity& from,
                  const Identity& to) {
  for (RecipeOutput& output : recipe.outputs) {
    if (output.identity == from) output.identity = to;
  }
}

}  // namespace ferry::internal
