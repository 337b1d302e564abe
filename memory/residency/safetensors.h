#ifndef FERRY_MEMORY_RESIDENCY_SAFETENSORS_H_
#define FERRY_MEMORY_RESIDENCY_SAFETENSORS_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ferry/memory/pinned_pool.h"
#include "ferry/memory/residency/weight_tree.h"

namespace ferry {

struct Checkpoint {
  // Each in an aligned pinned storage of its own, in the files' order.
  std::vector<NamedTensor> tensors;
  // Each tensor's dtype as its file spells it: "BF16". F8_E8M0 and the FNUZ
  // types come as opaque bytes of the same shape. The packed F4 and F6 types
  // come as bytes with a shorter last dimension, as in PyTorch, or as one row
  // if theirs do not end on a byte.
  std::vector<std::string> dtypes;
  std::map<std::string, std::string> metadata;
};

// Reads a checkpoint straight into pinned memory, on several threads. `path` is
// a safetensors file, the index of a sharded checkpoint, or a folder. From a
// folder it takes what transformers does, or else the only index or file. All
// headers are checked before any memory is taken. Blocks.
absl::StatusOr<Checkpoint> LoadSafetensors(PinnedPool& pool,
                                           const std::string& path);

}  // namespace ferry

#endif  // FERRY_MEMORY_RESIDENCY_SAFETENSORS_H_
