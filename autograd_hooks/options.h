#ifndef FERRY_AUTOGRAD_HOOKS_OPTIONS_H_
#define FERRY_AUTOGRAD_HOOKS_OPTIONS_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "ferry/memory/base/byte_size.h"

namespace ferry {

enum class Compression : uint8_t { kOff = 0, kLossless = 1 };

// What a trainer may say about a saved tensor. The numbers are part of the C
// ABI.
enum class Placement : uint8_t {
  kAuto = 0,     // The policy decides.
  kKeep = 1,     // Stays on the device as it is, and counts against the budget.
  kOffload = 2,  // Goes to the host whatever the budget.
  kExclude = 3,  // Stays on the device, and does not count.
};

// What the policy may compute again instead of keeping.
enum class RecomputeMode : uint8_t {
  kDeclared = 0,  // The results of declared recompute functions.
  // Also those of the operations that a framework reports, and of long chains
  // of recompute functions.
  kAuto = 1,
};

// A cap on all device memory in use: the least of `bytes`, `share` of the card,
// and what the process can get of the card.
struct MemoryLimit {
  // Whatever the process can get.
  static constexpr MemoryLimit Auto() { return {.share = 1}; }

  bool is_set() const { return bytes != kUnlimited || share > 0; }

  size_t bytes = kUnlimited;
  double share = 0;  // Up to 1; 0 for none.
};

struct SavedTensorOptions {
  struct Rule {
    // A shell-style pattern, such as "attention" or "layer[0-3]". It is matched
    // against the path of tags ("layer2/attention") and each tag in it.
    std::string tag;
    Placement placement = Placement::kAuto;
  };

  // The most device memory that the policy holds: storages kept, being copied
  // out, and fetched ahead.
  size_t device_budget = kUnlimited;

  // Storages below this size are treated as kKeep. Whatever it is, those below
  // 1 MiB are the last to move.
  size_t min_size = 0;

  // Whether the policy may compress storages, to keep them on the device or to
  // offload them.
  Compression compression = Compression::kOff;

  // The first rule that matches a tensor's tags applies.
  std::vector<Rule> rules;

  // For debugging: checks every recomputed storage against a copy of the
  // original. It blocks the host twice for each one.
  bool verify_recompute = false;

  RecomputeMode recompute = RecomputeMode::kDeclared;

  // The policy holds only what this leaves beside the trainer's own memory. See
  // SavedTensors::SetGauge.
  MemoryLimit memory_limit;
};

}  // namespace ferry

#endif  // FERRY_AUTOGRAD_HOOKS_OPTIONS_H_
