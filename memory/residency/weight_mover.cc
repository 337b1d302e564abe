#include "ferry/memory/residency/weight_mover.h"

#include <cassert>
#include <cstddef>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/progress.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/residency/parallel_pieces.h"
#include "ferry/memory/residency/weight_table.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

absl::StatusOr<FenceSet> UsesOf(const WeightHome& home) {
  FERRY_ASSIGN_OR_RETURN(FenceSet uses, home.storage.RecordedUses());
  uses.Add(home.ready);
  if (Stream* owner = home.storage.stream()) {
    FERRY_ASSIGN_OR_RETURN(const Fence fence, owner->Record());
    uses.Add(fence);
  }
  return uses;
}

absl::StatusOr<PreparedMove> PreparedMove::Prepare(TransferEngine& engine,
                                                   const WeightHomes& homes,
                                                   MemorySpace space,
                                                   Stream* stream,
                                                   bool blocking) {
  const HostScope scope(engine.host_clock(), HostWork::kWeights);
  assert(stream != nullptr || space == MemorySpace::kPinned);
  // Only pinning is start-up work. Other moves may be part of every step.
  const auto bytes_to_pin = [&](const Storage& source) {
    return space == MemorySpace::kPinned &&
                   source.space() == MemorySpace::kPageable
               ? source.size()
               : 0;
  };
  size_t bytes = 0;
  for (const auto& home : homes) bytes += bytes_to_pin(home->storage);
  Progress progress("pinning weights", bytes, /*passes=*/2);
  PreparedMove move(engine, space);
  for (const auto& home : homes) {
    if (home->storage.space() == MemorySpace::kDevice) {
      FERRY_RETURN_IF_ERROR(
          engine.device().CheckSameGpu(*home->storage.device(), "a weight"));
    }
    if (home->storage.space() == space) {
      // It may still be on its way there.
      move.after_.Add(home->ready);
      continue;
    }
    FERRY_ASSIGN_OR_RETURN(Storage target,
                           move.AllocateFor(home->storage, stream));
    progress.Advance(bytes_to_pin(home->storage));
    move.items_.push_back({home, std::move(target)});
    FERRY_ASSIGN_OR_RETURN(const FenceSet uses, UsesOf(*home));
    move.after_.Merge(uses);
  }
  if (stream != nullptr) {
    FERRY_RETURN_IF_ERROR(move.CopyOverLink(*stream));
    // The host is about to read pinned memory, or to report it filled.
    if (blocking || space == MemorySpace::kPageable) {
      FERRY_RETURN_IF_ERROR(move.done_.Synchronize());
    }
  }
  FERRY_RETURN_IF_ERROR(move.CopyOnHost(progress));
  return move;
}

absl::StatusOr<Storage> PreparedMove::AllocateFor(const Storage& source,
                                                  Stream* stream) {
  if (space_ == MemorySpace::kDevice) {
    return engine_->allocator().Allocate(source.size(), *stream);
  }
  if (space_ == MemorySpace::kPageable) {
    return Storage::AllocatePageable(source.size());
  }
  PinnedPool& pool = engine_->pinned_pool();
  if (source.space() == MemorySpace::kPageable) {
    return pool.Allocate(source.size());
  }
  // Taking over blocks that are still in flight keeps the pool from growing
  // when the host queues round trips faster than PCIe completes them.
  FERRY_ASSIGN_OR_RETURN(PinnedPool::Scattered block,
                         pool.AllocateForDownload(source.size()));
  after_.Merge(block.after);
  return std::move(block.pieces.front());
}

absl::Status PreparedMove::CopyOverLink(Stream& stream) {
  FERRY_RETURN_IF_ERROR(stream.WaitFor(after_));
  std::vector<CopyRegion> regions;
  for (const Item& item : items_) {
    const Storage& source = item.home->storage;
    const size_t size = source.size();
    if (size == 0 || (space_ != MemorySpace::kDevice &&
                      source.space() != MemorySpace::kDevice)) {
      continue;
    }
    if (source.space() == MemorySpace::kPageable) {
      FERRY_RETURN_IF_ERROR(engine_->CopyFromHost(Tensor::Bytes(item.target),
                                                  source.data(), size, stream));
    } else if (space_ == MemorySpace::kPageable) {
      FERRY_RETURN_IF_ERROR(engine_->CopyToHost(item.target.data(), size,
                                                Tensor::Bytes(source), stream));
    } else {
      regions.push_back({.dst = &item.target, .src = &source, .size = size});
    }
  }
  FERRY_ASSIGN_OR_RETURN(done_, stream.Record());
  if (regions.empty()) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(done_,
                         engine_->Bulk(regions, done_, {.name = "weights"}));
  return engine_->TimedWaitFor(stream, done_, "wait: weights");
}

absl::Status PreparedMove::CopyOnHost(Progress& progress) const {
  if (space_ == MemorySpace::kDevice) return absl::OkStatus();
  std::vector<size_t> sizes;
  for (const Item& item : items_) {
    const Storage& source = item.home->storage;
    sizes.push_back(source.space() == MemorySpace::kDevice ? 0 : source.size());
    if (source.space() == MemorySpace::kPinned && source.size() > 0) {
      FERRY_RETURN_IF_ERROR(engine_->device().NoteHostAccess(
          "unpinning a weight", Access::Read(source.data(), source.size())));
    }
  }
  return ForEachPiece(sizes, [&](size_t i, size_t offset, size_t size) {
    std::memcpy(items_[i].target.data() + offset,
                items_[i].home->storage.data() + offset, size);
    progress.Advance(size);
    return absl::OkStatus();
  });
}

void PreparedMove::Commit(WeightTable& table) && {
  for (Item& item : items_) {
    if (space_ == MemorySpace::kDevice) {
      table.counters->moved_to_device_bytes.Add(item.target.size());
    } else if (item.home->storage.space() == MemorySpace::kDevice) {
      table.counters->moved_to_host_bytes.Add(item.target.size());
    }
    item.home->storage = std::move(item.target);
    item.home->ready = done_;
  }
  table.Reindex();
}

}  // namespace ferry::internal
