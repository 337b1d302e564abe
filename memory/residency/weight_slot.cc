#include "ferry/memory/residency/weight_slot.h"

#include <cassert>
#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

absl::Status WeightSlot::Fetch(size_t group, absl::Span<const Piece> pieces,
                               bool urgent) {
  assert(!held());
  std::vector<CopyRegion> regions;
  size_t bytes = 0;
  for (const Piece& piece : pieces) {
    bytes += piece.size;
    if (coded_->Has(piece)) continue;
    regions.push_back({.dst = &storage_,
                       .dst_offset = piece.device_offset,
                       .src = piece.host,
                       .src_offset = piece.host_offset,
                       .size = piece.size});
  }
  const std::string name = absl::StrCat("weights ", group);
  FERRY_RETURN_IF_ERROR(CollectHomeUses());
  content_.reset();  // A transfer that fails may have written some of it.
  // A group always returns to the same slot, so `last_` also covers the
  // write-back that these bytes may be waiting for.
  const BulkOptions options = {.urgent = urgent, .name = name};
  if (!regions.empty()) {
    FERRY_ASSIGN_OR_RETURN(const Fence fetched,
                           engine_->Bulk(regions, last_, options));
    last_ = fetched;
  }
  for (const Piece& piece : pieces) {
    if (!coded_->Has(piece)) continue;
    FERRY_RETURN_IF_ERROR(coded_->Fetch(piece, storage_, last_, options));
  }
  content_ = group;
  counters_->fetched_bytes.Add(bytes);
  return absl::OkStatus();
}

absl::Status WeightSlot::Await(Stream& stream) {
  FERRY_RETURN_IF_ERROR(last_.DropDone().status());
  for (const Fence& fence : last_) {
    if (fence.event()->stream_id() == stream.id()) continue;
    FERRY_RETURN_IF_ERROR(
        engine_->TimedWaitFor(stream, fence, "wait: weights"));
  }
  return absl::OkStatus();
}

absl::Status WeightSlot::WriteBack(const Fence& fence) {
  assert(held());
  last_.Add(fence);
  if (holds_ > 1 || changed_.empty()) return absl::OkStatus();
  std::vector<CopyRegion> regions;
  size_t bytes = 0;
  for (const Piece* piece : changed_) {
    regions.push_back({.dst = piece->host,
                       .dst_offset = piece->host_offset,
                       .src = &storage_,
                       .src_offset = piece->device_offset,
                       .size = piece->size});
    bytes += piece->size;
  }
  FERRY_RETURN_IF_ERROR(CollectHomeUses());
  FERRY_ASSIGN_OR_RETURN(
      const Fence done,
      engine_->Bulk(regions, last_, {.name = "changed weights"}));
  last_ = written_ = done;
  counters_->written_back_bytes.Add(bytes);
  return absl::OkStatus();
}

absl::Status WeightSlot::UseHomes(Stream& stream, bool write) {
  FenceSet& conflicts = write ? last_ : written_;
  FERRY_RETURN_IF_ERROR(conflicts.DropDone().status());
  FERRY_RETURN_IF_ERROR(stream.WaitFor(conflicts));
  home_users_[stream.shared_from_this()] |= write;
  return absl::OkStatus();
}

absl::Status WeightSlot::CollectHomeUses() {
  for (const auto& [stream, writes] : home_users_) {
    FERRY_ASSIGN_OR_RETURN(const Fence fence, stream->Record());
    last_.Add(fence);
    if (writes) written_.Add(fence);
  }
  home_users_.clear();
  return absl::OkStatus();
}

void WeightSlot::Unhold() {
  assert(held());
  if (--holds_ == 0) changed_.clear();
}

}  // namespace ferry::internal
