#ifndef FERRY_AUTOGRAD_HOOKS_ARENA_ACTIVATION_ARENA_H_
#define FERRY_AUTOGRAD_HOOKS_ARENA_ACTIVATION_ARENA_H_

#include <cstddef>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/options.h"  // IWYU pragma: export
#include "ferry/memory/device/device.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

// Activation offloading for a trainer that has its own block of activations at
// fixed offsets. The trainer keeps room for a few layers, its slots, and puts
// layer i in slot i % slots. The arena copies a layer's ranges to pinned memory
// before its slot is used again, and back to the same addresses ahead of
// backward. Thread-compatible.
//
// Every call is ordered on the arena's stream, and blocks only to pin memory.
// Calls can be captured in CUDA graphs, which have to be launched on that
// stream and not after the arena has been destroyed. The trainer's block must
// stay allocated until then too.
class ActivationArena {
 public:
  struct Options {
    int layers = 0;
    // With three, one layer is computed while the one before it is still read
    // and the one before that is copied.
    int slots = 3;
    // Each slot then needs about 0.7 times its size again from the engine's
    // allocator. A graph compresses only what an earlier step has.
    Compression compression = Compression::kOff;
  };

  static absl::StatusOr<std::unique_ptr<ActivationArena>> Create(
      TransferEngine& engine, Stream& stream, const Options& options);
  ~ActivationArena();

  // Forward is about to write to `layer`'s slot. What an earlier forward pass
  // left of this layer and of all later ones is forgotten.
  absl::Status BeginLayer(int layer);

  // The work queued so far has written a range of `layer`'s slot that backward
  // needs. It may still be read, but not changed before Need.
  absl::Status Written(int layer, void* data, size_t size, DType dtype);

  // Work queued from now on finds `layer`'s ranges as they were written, and
  // may overwrite them. It may be called again until Done.
  absl::Status Need(int layer);

  // Backward has queued its last use of `layer`. The layer that was in its slot
  // before starts to come back.
  absl::Status Done(int layer);

  // Forgets all layers. Work queued from now on may use the slots in any way.
  // Only a pass that stops early needs this, as above frozen layers: it leaves
  // copies under way.
  absl::Status EndStep();

 private:
  struct State;

  explicit ActivationArena(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace ferry

#endif  // FERRY_AUTOGRAD_HOOKS_ARENA_ACTIVATION_ARENA_H_
