#ifndef FERRY_AUTOGRAD_HOOKS_STEP_PROFILE_H_
#define FERRY_AUTOGRAD_HOOKS_STEP_PROFILE_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "ferry/autograd_hooks/options.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/dtype.h"

namespace ferry {

// What one training step saved and used, and when, from its first save to its
// last use. It does not depend on the budget that the step ran under.
struct StepProfile {
  // The most events that a profile holds. A longer step is learned in parts.
  static constexpr size_t kMaxEvents = size_t{1} << 22;

  // One distinct storage.
  struct Item {
    size_t size = 0;
    // The range that the saved views cover: what has to move.
    size_t span_offset = 0;
    size_t span_size = 0;
    // The span's size when it was last compressed; 0 if it never was.
    size_t coded_size = 0;
    DType dtype = DType::kBytes;
    Placement placement = Placement::kAuto;
    // The trainer itself held the storage until it was used.
    bool held = false;
    // The first event by which the trainer had let go of it; 0 if not known.
    uint32_t let_go = 0;
  };

  // One way to compute some items again from others.
  struct Recipe {
    std::vector<uint32_t> inputs;
    std::vector<uint32_t> outputs;
    int64_t nanos = 0;  // Device time of one run; 0 if it never ran.
    // A recorded operation, which has no events of its own. It ran just before
    // event `position`. Operations come after the declared recipes, in order.
    bool is_operation = false;
    uint32_t position = 0;
    // It overwrote its first input, which therefore cannot be kept for it.
    bool in_place = false;
    std::string name = {};  // As in "layers.0.mlp: silu". May be empty.
  };

  enum class EventKind : uint8_t {
    kSave = 0,     // An item was packed.
    kUse = 1,      // An item was unpacked.
    kRelease = 2,  // One of an item's handles was dropped.
    kDeclare = 3,  // A Recipe was declared.
    kForget = 4,   // A Recipe's handle was dropped.
  };

  struct Event {
    EventKind kind = EventKind::kSave;
    uint32_t index = 0;  // Of an item, or of a Recipe.
    // The trainer's own device time since the event before.
    int64_t compute_nanos = 0;
  };

  // The device memory in use at a call besides the saved tensors, and the most
  // by which it rises before the next call.
  struct Memory {
    size_t other = 0;
    size_t growth = 0;
  };

  // In bytes a second; for the codec, of uncompressed bytes. Each holds a
  // figure typical of PCIe 5 and Hopper until it has been measured.
  struct Rates {
    double upload = 50e9;
    double download = 50e9;
    double encode = 1.8e12;
    double decode = 1.8e12;
  };

  // Checks a profile that came from a file: indices, sizes, times and rates.
  absl::Status Validate() const;

  // The indices of all recipes, in the order in which they first ran.
  std::vector<uint32_t> RecipesInOrder() const;

  std::vector<Item> items;
  std::vector<Recipe> recipes;
  std::vector<Event> events;
  Rates rates;
  // One for each event of a step under a memory limit; otherwise empty.
  std::vector<Memory> memory = {};
  // The pinned memory that saved tensors may take.
  size_t pinned_limit = kUnlimited;
  // What the memory limit came to, less the margin that plans leave.
  size_t memory_limit = kUnlimited;
};

// What the operations of one name recomputed. Numbers in the names of modules
// are replaced, so that a model's layers add up: "layers.*.mlp: silu".
struct Recomputed {
  static std::string Generalize(absl::string_view name);

  std::string name;
  uint64_t runs = 0;
  uint64_t bytes = 0;
  int64_t nanos = 0;  // From the time of each operation's fastest replay.
};

}  // namespace ferry

#endif  // FERRY_AUTOGRAD_HOOKS_STEP_PROFILE_H_
