#ifndef FERRY_AUTOGRAD_HOOKS_SAVED_TENSORS_H_
#define FERRY_AUTOGRAD_HOOKS_SAVED_TENSORS_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/memory_gauge.h"  // IWYU pragma: export
#include "ferry/autograd_hooks/options.h"       // IWYU pragma: export
#include "ferry/autograd_hooks/step_profile.h"  // IWYU pragma: export
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

namespace internal {
class Store;
struct RawSaves;
struct SavedView;
struct RecipeHandle;
}  // namespace internal

// What Pack gives for a tensor. Drop it as soon as backward has used it: that
// is what frees the bytes. Copies share one save. It may be dropped on any
// thread, and may outlive its SavedTensors.
class SavedTensor {
 public:
  SavedTensor() = default;
  SavedTensor(const SavedTensor& other);
  SavedTensor(SavedTensor&& other) noexcept
      : view_(std::exchange(other.view_, nullptr)) {}
  SavedTensor& operator=(SavedTensor other) noexcept {
    std::swap(view_, other.view_);
    return *this;
  }
  ~SavedTensor() {
    if (view_ != nullptr) Reset();
  }

  explicit operator bool() const { return view_ != nullptr; }
  void Reset();

 private:
  friend class SavedTensors;
  friend class internal::Store;
  friend struct internal::RawSaves;
  internal::SavedView* view_ = nullptr;  // It counts its own references.
};

// A tensor as the policy identifies it.
struct Savable {
  Savable(const Tensor& tensor, uint64_t identity = 0)  // NOLINT(*-explicit-*)
      : tensor(&tensor), identity(identity) {}

  const Tensor* tensor;
  // For a framework that wraps its memory anew at each save: a number that is
  // the same exactly when the storage and its contents are, and is never
  // reused. Zero means the Storage's own id and version.
  uint64_t identity;
  // For a framework in which whoever holds a tensor may write to it unseen. The
  // storage is then copied, compressed or dropped for recompute only while
  // nothing else holds it, so every use sees every earlier write, and
  // `identity` need not change with the contents. In a CUDA graph that has no
  // plan it is held as it is. All saves of a storage agree on this.
  bool may_change = false;
};

// Computes a Recipe's outputs again from its inputs, by queuing work on
// `stream`. Output i must have the bytes, and lie in a storage of the size and
// at the offset, of the tensor given to Recipe::Produces(i). Outputs that were
// not named may be empty. It runs inside Unpack with no lock held.
using RecomputeFunction = std::function<absl::StatusOr<std::vector<Tensor>>(
    absl::Span<const Tensor> inputs, Stream& stream)>;

// Says that some tensors are a cheap, deterministic function of others. While
// this handle lives, saving one of them keeps the function and its inputs, not
// the bytes. Drop it once no output can be saved any more.
class Recipe {
 public:
  Recipe() = default;

  // Names output `index`, before it is saved. Does not block.
  absl::Status Produces(size_t index, Savable output) const;

 private:
  friend class SavedTensors;
  std::shared_ptr<internal::RecipeHandle> handle_;
};

// Holds the tensors that forward saves for backward, within a budget of device
// memory, and gives them back bit for bit. It learns from earlier steps what to
// move and when. Thread-safe. Storages are dropped with no lock held.
//
// Unless it says so, a call blocks only while memory is being pinned.
// A graph capture that begins between two steps gets a plan of its own, whose
// moves become nodes of the graph (docs/cuda_graphs.md). In any other capture,
// a call that would have to move a tensor fails and leaves the capture intact.
class SavedTensors {
 public:
  using Options = SavedTensorOptions;

  struct Stats {
    // Calls of Pack: all, those for resident storages, and those for tensors
    // that are empty, not on the device, or excluded.
    uint64_t saves = 0;
    uint64_t resident_hits = 0;
    uint64_t passed_through = 0;

    // Now. `live_bytes` is the uncompressed size of all that is saved, wherever
    // it is; the others are what it takes in each place.
    uint64_t live_bytes = 0;
    uint64_t retained_bytes = 0;  // On the device, as it is.
    uint64_t device_coded_bytes = 0;
    uint64_t host_bytes = 0;
    uint64_t host_coded_bytes = 0;

    // High-water marks. `peak_device_bytes` is what the budget caps; it exceeds
    // the budget only if what must be kept does. `peak_excess_bytes` is the
    // most held beyond the budget for the trainer's sake: the storage being
    // saved, and storages that the trainer held too. `peak_held_bytes` is the
    // latter alone: what the budget asked for and the allocator did not get.
    uint64_t peak_live_bytes = 0;
    uint64_t peak_device_bytes = 0;
    uint64_t peak_excess_bytes = 0;
    uint64_t peak_held_bytes = 0;
    uint64_t peak_host_bytes = 0;

    // Totals.
    uint64_t cpu_copies = 0;  // Storages sent to the host.
    uint64_t offloaded_bytes = 0;
    uint64_t restored_bytes = 0;
    uint64_t prefetches = 0;
    uint64_t demand_fetches = 0;
    // Early copies and compressions that were put off for want of memory.
    uint64_t postponed_moves = 0;
    uint64_t codec_input_bytes = 0;
    uint64_t codec_output_bytes = 0;  // As reserved for those inputs.
    uint64_t spilled_bytes = 0;       // Compressed bytes beyond that room.
    uint64_t recomputed_bytes = 0;
    uint64_t steps = 0;
    uint64_t planned_steps = 0;  // Those that went as an earlier one had.

    // Device time that compute stood still, for storages of 1 MiB or more.
    int64_t offload_wait_ns = 0;
    int64_t restore_wait_ns = 0;

    // Under RecomputeMode::kAuto: the recorded operations that backward has run
    // again, and the first ones found unfit for that, each with the reason.
    std::vector<Recomputed> recomputed = {};
    std::vector<std::string> not_recomputed = {};

    // The memory limit in bytes, or 0 before the first step, and the steps in
    // which the allocator's peak was seen to pass it.
    uint64_t memory_limit_bytes = 0;
    uint64_t steps_over_limit = 0;
    // Under a limit, the most that a measured step could add to the memory in
    // use if every saved tensor stayed.
    uint64_t step_need_bytes = 0;

    // The trainer's own device time in the last timed step, from its first save
    // to its first use, and to its last.
    int64_t forward_ns = 0;
    int64_t step_ns = 0;
  };

  // Tags, and optionally places, all that its thread saves during its life.
  // Scopes nest. A placement overrides the rules and any outer scope's. It may
  // be destroyed on another thread.
  class Scope {
   public:
    Scope(SavedTensors& policy, absl::string_view tag,
          Placement placement = Placement::kAuto);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    std::shared_ptr<internal::Store> store_;
    uint64_t id_;
  };

  static absl::StatusOr<std::unique_ptr<SavedTensors>> Create(
      TransferEngine& engine, const Options& options);

  // Saves a tensor whose bytes are ready in `stream`'s order, and which nobody
  // changes until it has been used or released. After that the trainer may
  // overwrite it on the stream of that use, or on `stream`. The rest of its
  // storage may be written at any time. At the pinned limit it fails with
  // kResourceExhausted.
  absl::StatusOr<SavedTensor> Pack(Savable tensor, Stream& stream);

  // The saved tensor, with the same values, strides and alignment, for work
  // queued on `stream` from now on. Read-only. May be called any number of
  // times. Fails if the storage was marked modified after it was saved.
  static absl::StatusOr<Tensor> Unpack(const SavedTensor& saved,
                                       Stream& stream);

  // The same, for a trainer that may write to the result of a save made with
  // Savable::may_change. Further uses of the storage see the writes, at the
  // price of another copy if it has to leave the device in between.
  static absl::StatusOr<Tensor> UnpackForWriting(const SavedTensor& saved,
                                                 Stream& stream);

  // Ends a forward pass: the storage saved last, which may have stayed beyond
  // the budget while it was copied out, leaves too. Optional.
  absl::Status Settle(Stream& stream);

  // Declares a recompute function whose inputs are ready in `stream`'s order.
  // With a finite budget the policy uses only the functions that save time;
  // with none, all of them.
  absl::StatusOr<Recipe> Declare(absl::Span<const Savable> inputs,
                                 RecomputeFunction function, Stream& stream);

  // Each recomputed tensor is compared with the saved one, by a checksum. A
  // difference is a kDataLoss from the first Settle or recomputation after the
  // device has found it. This call blocks until all so far are compared, so
  // that a trainer can know before its optimizer runs.
  absl::Status CheckRecomputed();

  // A resident storage, such as a weight, is never moved or counted.
  // Registering does not keep it alive.
  void RegisterResident(const Storage& storage);
  void UnregisterResident(const Storage& storage);

  // Says how to read the memory that Options::memory_limit caps. By default
  // that is what the engine's allocator has handed out, so a trainer that
  // allocates in other ways sets a gauge. If no plan can keep to the limit, the
  // first call of the next step fails with kResourceExhausted, and names the
  // least limit.
  void SetGauge(MemoryGauge gauge);

  // Count, in stats(), a save that a framework dealt with by itself.
  void CountResidentHit();
  void CountPassedThrough();

  // The last complete step. Blocks until the device has run it and its plan is
  // made, and measures PCIe bandwidth if nothing has been copied yet. Fails if
  // there is no step.
  absl::StatusOr<StepProfile> Profile();

  const Options& options() const;
  Stats stats() const;
  void ResetPeaks();

  // Call it after Settle. If the trainer's own holds kept much of this forward
  // pass from leaving the device, it says so, once. Otherwise it is empty.
  std::string TakeWarning();

 private:
  friend struct internal::RawSaves;

  explicit SavedTensors(std::shared_ptr<internal::Store> store);

  std::shared_ptr<internal::Store> store_;
};

}  // namespace ferry

#endif  // FERRY_AUTOGRAD_HOOKS_SAVED_TENSORS_H_
