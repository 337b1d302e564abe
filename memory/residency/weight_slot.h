#ifndef FERRY_MEMORY_RESIDENCY_WEIGHT_SLOT_H_
#define FERRY_MEMORY_RESIDENCY_WEIGHT_SLOT_H_

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/residency/coded_weights.h"
#include "ferry/memory/residency/residency_stats.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// A block of device memory that streamed weights pass through. It queues and
// orders the copies; the streamer decides which to make. Thread-compatible.
class WeightSlot {
 public:
  using Piece = WeightPiece;

  // `allocated` follows the allocation of `storage` in its stream.
  WeightSlot(TransferEngine& engine, ResidencyCounters& counters,
             CodedWeights& coded, Storage storage, const Fence& allocated)
      : engine_(&engine),
        counters_(&counters),
        coded_(&coded),
        storage_(std::move(storage)),
        last_(allocated) {}

  const Storage& storage() const { return storage_; }
  bool held() const { return holds_ > 0; }

  // The group that is here or on its way.
  std::optional<size_t> content() const { return content_; }

  // Replaces the content of a slot that is not held.
  absl::Status Fetch(size_t group, absl::Span<const Piece> pieces, bool urgent);

  // Makes `stream` wait until the content may be used.
  absl::Status Await(Stream& stream);

  void Hold() { ++holds_; }

  // `piece` must outlive the hold.
  void MarkChanged(const Piece& piece) {
    changed_.insert(&piece);
    coded_->Drop(piece);
  }

  // The two steps of ending a hold whose work ends at `fence`. If this is the
  // last hold, the first copies the changed pieces back to the host. It may be
  // repeated.
  absl::Status WriteBack(const Fence& fence);
  void Unhold();

  bool IsChanged(const Piece& piece) const { return changed_.contains(&piece); }

  // Orders what `stream` is given next after the transfers that conflict with
  // it, and later transfers after that, for work on the pinned bytes of any
  // group of this slot.
  absl::Status UseHomes(Stream& stream, bool write);

  // Adds the work of the streams that have used the pinned bytes to the sets
  // below.
  absl::Status CollectHomeUses();

  // The work that writes the pinned bytes, and all work that touches them or
  // the slot.
  const FenceSet& written() const { return written_; }
  const FenceSet& last() const { return last_; }

  void Forget() { content_.reset(); }

 private:
  TransferEngine* engine_;
  ResidencyCounters* counters_;
  CodedWeights* coded_;
  Storage storage_;
  FenceSet last_;
  FenceSet written_;
  std::map<std::shared_ptr<Stream>, bool> home_users_;  // Whether each writes.
  std::optional<size_t> content_;
  size_t holds_ = 0;
  std::set<const Piece*> changed_;
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_RESIDENCY_WEIGHT_SLOT_H_
