#ifndef FERRY_AUTOGRAD_HOOKS_RECOMPUTE_RECOMPUTER_H_
#define FERRY_AUTOGRAD_HOOKS_RECOMPUTE_RECOMPUTER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "ferry/autograd_hooks/profiling/learner.h"
#include "ferry/autograd_hooks/profiling/observer.h"
#include "ferry/autograd_hooks/recompute/prover.h"
#include "ferry/autograd_hooks/recompute/recipe_checks.h"
#include "ferry/autograd_hooks/recompute/recipe_state.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// One run of a recompute function in backward. It shares no mutable state, so
// it runs with no lock held, between Recomputer::Prepare and Finish.
class Replay {
 public:
  struct Wanted {
    RecipeOutput output;
    CheckedViews views;
  };

  Replay(const RecipeState& recipe, TransferEngine& engine, Stream& stream)
      : recipe_(recipe), engine_(engine), stream_(stream) {}

  // Computes `results` from `inputs`, and queues the checks of `wanted`.
  absl::Status Run();

  std::vector<Tensor> inputs;
  std::vector<Wanted> wanted;
  std::vector<Tensor> results;

 private:
  friend class Recomputer;

  const RecipeState& recipe_;
  TransferEngine& engine_;
  Stream& stream_;
  size_t size_ = 0;  // Of the wanted storages.
  bool timed_ = false;
  Observer::Interval interval_;
  std::vector<RecipeCheck> checks_;
};

// Knows which recompute function makes which storage, records the functions in
// the step's profile, and checks their results. It holds no saved tensor.
// Thread-compatible.
class Recomputer {
 public:
  Recomputer(TransferEngine& engine, Observer& observer, Learner& learner,
             RecomputeMode mode)
      : engine_(engine),
        observer_(observer),
        learner_(learner),
        max_depth_(MaxRecipeDepth(mode)),
        prover_(engine, learner.operations().sites()) {}

  uint64_t NextSerial() { return ++serial_; }

  // Adds a function of the items `inputs` to the step in progress. Returns
  // whether the plan is to use it.
  bool Declare(RecipeState& recipe, const std::vector<uint32_t>& inputs);

  // Until Forget, `recipe` is the maker of `output`.
  void AddOutput(const std::shared_ptr<RecipeState>& recipe,
                 RecipeOutput output);
  void Forget(const RecipeState& recipe);

  // Lists a new item of the step among its maker's outputs, if it has a maker.
  void NoteItem(const Identity& identity, uint32_t item);

  // The function that is to recompute a storage, or null.
  std::shared_ptr<RecipeState> ActiveMaker(const Identity& identity) const;

  // Fails if an earlier run has turned out to be wrong.
  absl::Status Prepare(Replay& replay);
  // `name` labels the run in a trace.
  void Finish(Replay& replay, absl::string_view name);

  absl::Status CollectChecks() {
    return checks_.Collect(&learner_.operations().sites());
  }
  PendingChecks& checks() { return checks_; }
  Prover& prover() { return prover_; }

 private:
  TransferEngine& engine_;
  Observer& observer_;
  Learner& learner_;
  const int max_depth_;
  Prover prover_;
  uint64_t serial_ = 0;
  absl::flat_hash_map<Identity, std::shared_ptr<RecipeState>> makers_;
  PendingChecks checks_;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_RECOMPUTE_RECOMPUTER_H_
