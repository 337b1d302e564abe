#include "ferry/autograd_hooks/offload/host_copy.h"

#include <cstddef>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {

absl::StatusOr<HostCopy> HostCopyAllocator::Allocate(size_t size,
                                                     FenceSet& after) {
  HostCopy copy;
  if (size <= kMaxSharingSize) {
    FERRY_ASSIGN_OR_RETURN(copy.block, BlockWithRoom(size));
  }
  if (SharedBlock* block = copy.block.get()) {
    copy.pieces.push_back({block->storage, block->used, size});
    block->used += RoundUp(size, PinnedPool::kAlignment);
    after.Merge(block->after);
    return copy;
  }
  FERRY_ASSIGN_OR_RETURN(PinnedPool::Scattered own,
                         pool_.AllocateScattered(size));
  for (Storage& piece : own.pieces) {
    const size_t piece_size = piece.size();
    copy.pieces.push_back({std::move(piece), 0, piece_size});
  }
  after.Merge(own.after);
  return copy;
}

absl::StatusOr<std::shared_ptr<SharedBlock>> HostCopyAllocator::BlockWithRoom(
    size_t size) {
  std::shared_ptr<SharedBlock> block = open_.lock();
  if (block != nullptr && block->used + size <= kSharedBlockSize) return block;

  // One long-lived copy keeps its whole block, so sharing stops well before the
  // limit.
  const PinnedPool::Stats stats = pool_.stats();
  if (stats.live_bytes + 4 * kSharedBlockSize > stats.limit_bytes / 8) {
    return nullptr;
  }
  absl::StatusOr<PinnedPool::Scattered> free =
      pool_.TryAllocateForStreams(kSharedBlockSize);
  if (absl::IsResourceExhausted(free.status())) return nullptr;
  FERRY_RETURN_IF_ERROR(free.status());
  block = std::make_shared<SharedBlock>(std::move(free->pieces.front()),
                                        std::move(free->after));
  open_ = block;
  return block;
}

}  // namespace ferry::internal
