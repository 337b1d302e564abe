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
};

}  // namespace ferry

#endif  // FERRY_AUTOGRAD_HOOKS_OPTIONS_H_
