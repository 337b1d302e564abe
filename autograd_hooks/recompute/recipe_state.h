#ifndef FERRY_AUTOGRAD_HOOKS_RECOMPUTE_RECIPE_STATE_H_
#define FERRY_AUTOGRAD_HOOKS_RECOMPUTE_RECIPE_STATE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/profiling/step_tracker.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// What a recompute function must give back for one output.
struct RecipeOutput {
  // With `verify`, blocks to keep a copy of the tensor's bytes.
  static absl::StatusOr<RecipeOutput> Describe(size_t index, Identity identity,
                                               const Tensor& tensor,
                                               bool verify,
                                               TransferEngine& engine,
                                               Stream& stream);

  // Checks this output among a run's `results`.
  absl::Status Check(absl::Span<const Tensor> results, TransferEngine& engine,
                     Stream& stream) const;

  size_t index = 0;
  Identity identity;
  size_t storage_size = 0;
  size_t offset = 0;
  Layout layout;
  std::shared_ptr<const std::string> original;  // Only when verifying.
  bool whole = false;  // Only the storage counts, and not the view of it.
};

// A declared recompute function or a recorded operation. Each entry that it
// makes holds it, and so does its Recipe or the Lineage.
struct RecipeState {
  bool is_operation() const { return site != 0; }

  uint64_t serial = 0;  // Rises with the time of its first run.
  uint64_t step = 0;
  uint32_t index = 0;  // In that step.
  // An inactive one holds no inputs, and its outputs are saved as any other.
  bool active = false;
  int depth = 1;
  std::shared_ptr<Stream> stream;
  std::function<absl::StatusOr<std::vector<Tensor>>(absl::Span<const Tensor>,
                                                    Stream&)>
      function;
  std::vector<RecipeOutput> outputs;  // Guarded by the store's lock.

  // For an operation. See Note [Sites] and Note [Operations with no plan].
  uint64_t site = 0;
  bool stands_by = false;
  bool in_place = false;  // It overwrites its first input.
  bool checked = false;   // See Note [Checking recomputed tensors].
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_RECOMPUTE_RECIPE_STATE_H_
