#ifndef FERRY_AUTOGRAD_HOOKS_OFFLOAD_DEVICE_MOVER_H_
#define FERRY_AUTOGRAD_HOOKS_OFFLOAD_DEVICE_MOVER_H_

#include <cstddef>
#include <memory>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/offload/host_copy.h"
#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/entry.h"
#include "ferry/autograd_hooks/profiling/observer.h"
#include "ferry/autograd_hooks/recompute/recipe_checks.h"
#include "ferry/memory/codec/codec.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// Tracks of the engine's timeline.
inline constexpr const char* kEncodeTrack = "encode";
inline constexpr const char* kDecodeTrack = "decode";
inline constexpr const char* kRecomputeTrack = "recompute";
inline constexpr const char* kOffloadWaitTrack = "wait: offload";
inline constexpr const char* kRestoreWaitTrack = "wait: restore";

// An entry with its bytes.
struct Payload : Entry {
  // Makes `storage`, ready in `stream`'s order, the whole plain form.
  void Hold(Storage storage, Stream& stream);

  // Makes the bytes on the device its only form.
  void ForgetCopies();

  // Note [Reusing a saved buffer]
  // A trainer that keeps its buffers overwrites each one once it has used or
  // released the save, and never frees it. A copy to the host may still be
  // reading the buffer then, so the use waits for that copy, and so does the
  // stream that wrote the buffer when this payload is destroyed.
  void GuardReuse();

  bool Covers(size_t offset, size_t length) const {
    return offset >= span_offset && offset + length <= span_offset + span_size;
  }

  // Widens the span to take in a range, before anything has been copied. A span
  // of half the storage or more becomes the whole: other views tend to follow.
  void Cover(size_t offset, size_t length);

  size_t span_offset = 0;  // In the original storage.
  CheckedViews views;      // If it is recomputable.
  std::string name;        // Only while tracing.

  // The device form, plain or coded. For the plain one, `span_at` is where in
  // it the span starts.
  Storage bytes;
  size_t span_at = 0;
  // It can be read after `fetched`, or if that is empty in `writer`'s order.
  Fence fetched;
  std::shared_ptr<Stream> writer;
  FenceSet other_writes;  // From saves on other streams.

  HostCopy host_copy;
  Fence offloaded;  // Empty if the copy was in `writer`'s order.
  Storage spill;    // See Note [Primary and spill].

  // The stream that may overwrite what `offloaded` reads, and an empty storage
  // of it whose release waits. See Note [Reusing a saved buffer].
  std::shared_ptr<Stream> reuser;
  Storage reuse_guard;
};

// Storages that the trainer has seen. Dropping one may run the trainer's code,
// so that is left until no lock is held.
using Discarded = absl::InlinedVector<Storage, 4>;

// Moves the bytes of Payloads. It decides nothing. Thread-compatible.
//
// Note [A settled pool]
// With compression, plans follow the data and the clock for as long as a run
// lasts. Yet a coded storage and its spill together have the plain size, so
// whichever are coded, a step pins its live bytes less what the device holds:
// the same to within one storage. So while a kind of step is new, one storage's
// worth of the pool is kept free. Once it has settled, its recipes are fixed,
// and that slack absorbs every later plan.
class DeviceMover final : public Mover {
 public:
  DeviceMover(TransferEngine& engine, Observer& observer,
              Compression compression)
      : engine_(engine),
        observer_(observer),
        compression_(compression),
        host_copies_(engine.pinned_pool()) {}

  // Sets the trainer's stream, and the place for what is discarded, for the
  // moves that follow.
  void Bind(Stream& stream, Discarded& discarded) {
    stream_ = &stream;
    discarded_ = &discarded;
  }

  // Whether the codec's kernels are timed even without a trace.
  void set_timing(bool timing) { timing_ = timing; }

  // See Note [A settled pool].
  void set_settled(bool settled) { settled_ = settled; }

  absl::Status Encode(Entry& entry, size_t capacity) override;
  absl::Status Decode(Entry& entry) override;
  absl::Status Offload(Entry& entry) override;
  absl::Status Drop(Entry& entry) override;
  absl::Status Fetch(Entry& entry, bool urgent) override;
  absl::Status Acquire(Entry& entry) override;
  bool HeldElsewhere(const Entry& entry) const override;

 private:
  absl::StatusOr<PinnedPool::Scattered> AllocateSpill(size_t size);
  absl::Status KeepPinnedSlack(const Entry& entry);

  // Runs one of the codec's kernels, and returns a fence after it.
  absl::StatusOr<Fence> RunCodec(const char* track, const Payload& payload,
                                 absl::FunctionRef<absl::Status()> launch);

  TransferEngine& engine_;
  Observer& observer_;
  const Compression compression_;
  HostCopyAllocator host_copies_;
  Codec codec_;
  Stream* stream_ = nullptr;
  Discarded* discarded_ = nullptr;
  bool timing_ = false;
  bool settled_ = false;
  size_t pinned_slack_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_OFFLOAD_DEVICE_MOVER_H_
