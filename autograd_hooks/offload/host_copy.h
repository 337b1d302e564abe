#ifndef FERRY_AUTOGRAD_HOOKS_OFFLOAD_HOST_COPY_H_
#define FERRY_AUTOGRAD_HOOKS_OFFLOAD_HOST_COPY_H_

#include <cstddef>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/pinned_pool.h"
#include "ferry/memory/storage.h"

namespace ferry::internal {

// A pinned block that is filled from its start with small host copies.
struct SharedBlock {
  Storage storage;
  FenceSet after;  // Its earlier users.
  size_t used = 0;
};

// Where an offloaded storage's bytes lie in pinned memory.
struct HostCopy {
  struct Piece {
    Storage storage;
    size_t offset = 0;
    size_t size = 0;
  };

  absl::InlinedVector<Piece, 1> pieces;
  std::shared_ptr<SharedBlock> block;  // Null if the pieces are its own.
};

// Finds room for host copies. Thread-compatible.
//
// Giving a block back to the pool records a fence, which costs the host a good
// part of what a small copy does. So small copies share blocks, and a block
// goes back with the last of them.
class HostCopyAllocator {
 public:
  static constexpr size_t kMaxSharingSize = 16 * kKiB;
  static constexpr size_t kSharedBlockSize = 64 * kKiB;

  explicit HostCopyAllocator(PinnedPool& pool) : pool_(pool) {}

  // Adds to `after` what the first write must follow. Never waits for the
  // device, and fails as PinnedPool::AllocateScattered does.
  absl::StatusOr<HostCopy> Allocate(size_t size, FenceSet& after);

 private:
  // Null if the pool cannot spare one.
  absl::StatusOr<std::shared_ptr<SharedBlock>> BlockWithRoom(size_t size);

  PinnedPool& pool_;
  std::weak_ptr<SharedBlock> open_;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_OFFLOAD_HOST_COPY_H_
