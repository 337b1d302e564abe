#ifndef FERRY_MEMORY_RESIDENCY_WEIGHT_MOVER_H_
#define FERRY_MEMORY_RESIDENCY_WEIGHT_MOVER_H_

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/progress.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/residency/weight_table.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// What must be done before the bytes of `home` are read or written elsewhere.
absl::StatusOr<FenceSet> UsesOf(const WeightHome& home);

// Moves storages in two steps, so that a move happens wholly or not at all:
// Prepare makes the copies, and Commit, which cannot fail, switches to them.
class PreparedMove {
 public:
  // Copies those of `homes` that are not in `space`. `stream` may be null if
  // they go from pageable to pinned memory.
  static absl::StatusOr<PreparedMove> Prepare(TransferEngine& engine,
                                              const WeightHomes& homes,
                                              MemorySpace space, Stream* stream,
                                              bool blocking);

  void Commit(WeightTable& table) && ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);

 private:
  struct Item {
    std::shared_ptr<WeightHome> home;
    Storage target;
  };

  PreparedMove(TransferEngine& engine, MemorySpace space)
      : engine_(&engine), space_(space) {}

  absl::StatusOr<Storage> AllocateFor(const Storage& source, Stream* stream);
  absl::Status CopyOverLink(Stream& stream);
  absl::Status CopyOnHost(Progress& progress) const;

  TransferEngine* engine_;
  MemorySpace space_;
  std::vector<Item> items_;
  FenceSet after_;  // Earlier uses of the sources and the targets.
  Fence done_;
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_RESIDENCY_WEIGHT_MOVER_H_
