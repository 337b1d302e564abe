#ifndef FERRY_AUTOGRAD_HOOKS_TAPE_H_
#define FERRY_AUTOGRAD_HOOKS_TAPE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/offload/loan.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/dtype.h"

namespace ferry::internal {

class Recorder;

// A whole storage of a framework's, with the identity that its saves have.
struct Operand {
  uint64_t identity = 0;
  void* data = nullptr;
  size_t size = 0;
  DType dtype = DType::kBytes;
  void* context = nullptr;  // For Tape::Lender.
};

// A pure, deterministic operation that has just run.
struct Operation {
  absl::string_view name;
  // Distinct, and without weights, which `function` holds itself.
  absl::Span<const Operand> inputs;
  absl::Span<const Operand> outputs;
  // It has overwritten inputs[0], which is outputs[0] too. `function` may do
  // the same to what it is given.
  bool in_place = false;
  // Gets and gives whole storages.
  RecomputeFunction function;
};

// The front end for RecomputeMode::kAuto. A framework reports to it the
// operations of one thread's forward pass, and every write to their operands,
// until it calls SavedTensors::Settle.
// Overwrite, Refute, Sample and interests are thread-safe.
class Tape {
 public:
  using Lender = std::function<Loan(const Operand&)>;

  struct alignas(2) Interests {
    bool operations = false;  // If not, none need be reported for now.
    bool samples = false;     // Sample is wanted around every kernel.
  };

  Tape(SavedTensors& policy, Lender lender);
  ~Tape();
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  Interests interests() const;

  // Names the operations that follow. See Lineage::MakerFor about blocks.
  void SetName(absl::string_view name, bool starts_block);

  // No later operation is replayed together with an earlier one.
  void EndChains();

  // Call it before every operation that writes anything, with a number that
  // tells it from others. Returns its site if it is to be reported, or else 0.
  absl::StatusOr<uint64_t> Begin(uint64_t signature, bool replayable,
                                 Stream& stream);

  // Call it before anything writes to a storage that has been an operand.
  // `as_input` says that the operation just begun does, and reads it too.
  absl::Status Overwrite(const Operand& operand, bool as_input, Stream& stream);

  absl::Status Report(Operation operation, Stream& stream);

  // Call it in every step before a long run of kernels that saves nothing until
  // its end, such as a compiled graph. What the trainer has let go of since the
  // last save can then leave during those kernels.
  absl::Status Poll(Stream& stream);

  // What a site's function holds is about to change.
  void Refute(uint64_t site, absl::string_view reason);

  // Reads the memory in use. See Note [Keeping to the limit].
  void Sample();

 private:
  std::unique_ptr<Recorder> recorder_;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_TAPE_H_
