// Note [Checking recomputed tensors]
// Nothing shows beforehand whether a function is deterministic, or whether its
// state or its result is changed unseen. So every saved view that is dropped
// for recompute leaves a checksum, and so does each recomputation of it. The
// device takes both, and the host compares them once they have arrived.
//
// Recorded operations have been proven beforehand, so they are checked in this
// way only in steps that are new or timed.

#ifndef FERRY_AUTOGRAD_HOOKS_RECOMPUTE_RECIPE_CHECKS_H_
#define FERRY_AUTOGRAD_HOOKS_RECOMPUTE_RECIPE_CHECKS_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "ferry/autograd_hooks/profiling/sites.h"
#include "ferry/autograd_hooks/recompute/checksum.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

struct RecipeCheck {
  Layout layout;
  Checksum original;
  Checksum recomputed;
  uint64_t site = 0;  // If a recorded operation made it.
};

// The saved views of one storage that is recomputed. Thread-compatible.
class CheckedViews {
 public:
  void Add(const Layout& layout, size_t offset);

  bool is_sealed() const {
    return views_.empty() || views_.back().original.has_value();
  }

  // Takes the checksums that are missing, from the original `storage`.
  absl::Status Seal(const Storage& storage, TransferEngine& engine,
                    Stream& stream);

  // Adds a check for each sealed view of a recomputed `storage`.
  absl::Status Check(const Storage& storage, TransferEngine& engine,
                     Stream& stream, std::vector<RecipeCheck>& checks) const;

 private:
  struct View {
    Layout layout;
    size_t offset = 0;
    std::optional<Checksum> original;
  };

  std::vector<View> views_;
};

// The checks whose checksums the host has yet to compare. Thread-compatible.
class PendingChecks {
 public:
  void Add(RecipeCheck check);

  // Compares those that have arrived, and never blocks. A difference is
  // reported once, and ends the later checks, which belong to a spoilt step.
  // The operations that differed are refuted in `sites`.
  absl::Status Collect(Sites* sites = nullptr);

  // Once these are done, Collect leaves none.
  FenceSet Outstanding() const;

 private:
  std::deque<RecipeCheck> checks_;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_RECOMPUTE_RECIPE_CHECKS_H_
