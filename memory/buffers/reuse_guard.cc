#include "ferry/memory/buffers/reuse_guard.h"

#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/storage.h"

namespace ferry::internal {

ReuseGuard::ReuseGuard(Storage storage) : storage_(std::move(storage)) {
  // Fresh device memory may still be in use by its stream's earlier work.
  if (Stream* owner = storage_.stream()) {
    earlier_streams_.push_back(owner->shared_from_this());
  }
}

ReuseGuard::~ReuseGuard() {
  for (const Streams* streams : {&users_, &earlier_streams_}) {
    for (const auto& stream : *streams) storage_.RecordStream(*stream);
  }
  for (const Fence& fence : earlier_) storage_.RecordFence(fence);
}

absl::Status ReuseGuard::Join(Stream& stream) {
  for (const auto& user : users_) {
    if (user.get() == &stream) return absl::OkStatus();
  }
  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream.IsCapturing());
  if (capturing) return absl::OkStatus();
  if (recorded_uses_are_due_) {
    FERRY_ASSIGN_OR_RETURN(const FenceSet uses, storage_.RecordedUses());
    earlier_.Merge(uses);
    recorded_uses_are_due_ = false;
  }
  FERRY_RETURN_IF_ERROR(stream.WaitFor(earlier_));
  for (const auto& earlier : earlier_streams_) {
    FERRY_RETURN_IF_ERROR(stream.WaitFor(*earlier));
  }
  users_.push_back(stream.shared_from_this());
  return absl::OkStatus();
}

absl::StatusOr<FenceSet> ReuseGuard::RecordedUsesUnlessCaptured() {
  absl::StatusOr<FenceSet> uses = storage_.RecordedUses();
  // The host, which may write pinned memory at once, cannot wait later.
  if (!absl::IsFailedPrecondition(uses.status()) ||
      storage_.space() != MemorySpace::kDevice) {
    return uses;
  }
  FERRY_RETURN_IF_ERROR(storage_.device()->health());
  recorded_uses_are_due_ = true;
  return FenceSet();
}

absl::Status ReuseGuard::NextRound() {
  FERRY_ASSIGN_OR_RETURN(FenceSet fences, RecordedUsesUnlessCaptured());
  if (users_.empty()) {
    earlier_.Merge(fences);
    return absl::OkStatus();
  }
  // A lone user is most likely the next user too, and then needs no fence.
  const bool lone =
      users_.size() == 1 && storage_.space() == MemorySpace::kDevice;
  Streams unfenced;
  for (const auto& user : users_) {
    FERRY_ASSIGN_OR_RETURN(const bool skip, lone ? true : user->IsCapturing());
    if (skip) {
      unfenced.push_back(user);
    } else {
      FERRY_ASSIGN_OR_RETURN(const Fence fence, user->Record());
      fences.Add(fence);
    }
  }
  // Every user has waited for the rounds before this one.
  earlier_ = std::move(fences);
  earlier_streams_ = std::move(unfenced);
  users_.clear();
  return absl::OkStatus();
}

}  // namespace ferry::internal
