#ifndef FERRY_AUTOGRAD_HOOKS_OFFLOAD_DEVICE_MOVER_H_
#define FERRY_AUTOGRAD_HOOKS_OFFLOAD_DEVICE_MOVER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/offload/copy_batch.h"
#include "ferry/autograd_hooks/offload/graph_mover.h"
#include "ferry/autograd_hooks/offload/host_copy.h"
#include "ferry/autograd_hooks/offload/payload.h"
#include "ferry/autograd_hooks/planning/entry.h"
#include "ferry/autograd_hooks/planning/pinning.h"
#include "ferry/autograd_hooks/profiling/observer.h"
#include "ferry/memory/codec/codec.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// The call of the trainer's that moves are made for.
struct Caller {
  explicit Caller(Stream& stream) : stream(stream) {}

  Stream& stream;
  // False once CUDA has said that `stream` is not capturing a graph.
  bool may_be_capturing = true;
  // Evicted storages that the trainer has seen. Dropping one may run the
  // trainer's code, so the caller does that when it holds no lock.
  absl::InlinedVector<Storage, 4> discarded;
};

// Copies and compresses the bytes of Payloads as the scheduler says.
// Thread-compatible.
class DeviceMover final : public Mover {
 public:
  // What only the mover's owner knows.
  struct Questions {
    // Whether the memory limit has room for an allocation that could wait.
    std::function<bool(size_t size)> fits;
    std::function<bool(Entry&)> may_recompute;
  };

  DeviceMover(TransferEngine& engine, Observer& observer,
              PinningPolicy& pinning, Questions questions)
      : engine_(engine),
        questions_(std::move(questions)),
        observer_(observer),
        pinning_(pinning),
        host_copies_(engine.pinned_pool()),
        in_stream_(engine, CopyBatch::Route::kInStream),
        downloads_(engine, CopyBatch::Route::kDownload),
        uploads_(engine, CopyBatch::Route::kUpload) {}

  // Names the caller of the moves that follow.
  void Bind(Caller& caller) { caller_ = &caller; }

  absl::Status Encode(Entry& entry, size_t capacity) override;
  absl::Status Decode(Entry& entry) override;
  absl::Status Offload(Entry& entry) override;
  absl::Status Drop(Entry& entry) override;
  absl::Status Fetch(Entry& entry, bool urgent) override;
  absl::Status Acquire(Entry& entry) override;
  bool HasRoom(size_t size) const override { return questions_.fits(size); }
  bool MayRecompute(Entry& entry) override {
    return questions_.may_recompute(entry);
  }
  bool HeldElsewhere(const Entry& entry) const override;

  // Call it before a payload is destroyed or given other bytes. It needs no
  // caller. See Note [Reusing a saved buffer].
  static void Abandon(Payload& payload);

 private:
  absl::Status RefuseCapture(const Stream& stream);

  // Launches the payload's copy, if that is still waiting in a batch.
  absl::Status LaunchCopy(Payload& payload);

  absl::StatusOr<PinnedPool::Scattered> AllocateSpill(size_t size);
  absl::Status KeepPinnedSlack(const Entry& entry);

  // Runs one of the codec's kernels, and returns a fence after it.
  absl::StatusOr<Fence> RunCodec(const char* track, const Payload& payload,
                                 Stream& stream,
                                 absl::FunctionRef<absl::Status()> launch);

  absl::Status RefuseIfFull(size_t size) const;

  TransferEngine& engine_;
  const Questions questions_;
  Observer& observer_;
  PinningPolicy& pinning_;
  HostCopyAllocator host_copies_;
  CopyBatch in_stream_;
  CopyBatch downloads_;
  CopyBatch uploads_;
  Codec codec_;
  GraphMover in_graph_{engine_, codec_};
  Caller* caller_ = nullptr;
  // The last upload that compute waited for, and the id of that stream. The
  // other storages of its batch need no wait of their own.
  Fence awaited_;
  uint64_t awaited_by_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_OFFLOAD_DEVICE_MOVER_H_
