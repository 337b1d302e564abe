#ifndef FERRY_MEMORY_RESIDENCY_WEIGHT_TABLE_H_
#define FERRY_MEMORY_RESIDENCY_WEIGHT_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/residency/residency_stats.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// Where the bytes of one storage are now. Entries point here and not at the
// storage, so that moving it moves all its views.
struct WeightHome {
  enum class State : uint8_t { kHeld, kFreed, kStreamed };

  State state = State::kHeld;
  Storage storage;
  Fence ready;  // The move that fills `storage`.
};

using WeightHomes = std::vector<std::shared_ptr<WeightHome>>;

struct WeightPart {
  // Whether the two are the same view of the same bytes.
  bool TiedTo(const WeightPart& other) const {
    return home == other.home && offset == other.offset &&
           layout == other.layout;
  }

  std::string name;  // Empty in a plain entry.
  std::shared_ptr<WeightHome> home;
  Layout layout;
  size_t offset = 0;
};

struct WeightEntry {
  bool is_buffer = false;
  std::vector<WeightPart> parts;  // Never empty.
};

// What a tree and its streamers share. `mutex` also guards the homes that the
// entries point to.
struct WeightTable {
  using Entries = std::map<std::string, WeightEntry, std::less<>>;
  using Selection = std::vector<Entries::value_type*>;

  // The entries under `path`, by name.
  absl::StatusOr<Selection> Select(absl::string_view path)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // The homes of `selection` that are not freed, and of every composite that
  // has a part in one of them. Fails if one is being streamed.
  absl::StatusOr<WeightHomes> HomesOf(const Selection& selection) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // The part that views `tensor`, in the home that its storage already has if
  // there is one.
  absl::StatusOr<WeightPart> MakePart(absl::string_view name,
                                      const Tensor& tensor)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // To be called after homes have changed their storage.
  void Reindex() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  std::shared_ptr<TransferEngine> engine;
  std::shared_ptr<ResidencyCounters> counters;
  absl::Mutex mutex;
  Entries entries ABSL_GUARDED_BY(mutex);
  std::map<uint64_t, std::weak_ptr<WeightHome>> home_of_storage
      ABSL_GUARDED_BY(mutex);
};

absl::Status NoSuchWeight(absl::string_view name);
absl::Status WeightIsStreamed(absl::string_view name);

// The position of `part` among the entry's parts.
absl::StatusOr<size_t> FindPart(absl::string_view name,
                                absl::Span<const WeightPart> parts,
                                absl::string_view part);

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_RESIDENCY_WEIGHT_TABLE_H_
