#ifndef FERRY_MEMORY_RESIDENCY_WEIGHT_TREE_H_
#define FERRY_MEMORY_RESIDENCY_WEIGHT_TREE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/residency/residency_stats.h"  // IWYU pragma: export
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

namespace internal {
struct WeightTable;
}  // namespace internal

enum class WeightKind : uint8_t { kParameter, kBuffer };

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

struct MoveOptions {
  // False: return once the copies are queued. Work queued on the stream
  // afterwards sees the weights, and the host does after Synchronize. Copies
  // from or to pageable memory always block.
  bool blocking = true;
};

// A model's parameters and buffers under dotted names ("layers.0.mlp.weight"),
// over Ferry's storage or the trainer's. Thread-safe: calls take turns.
//
// A `path` names one entry or a subtree: "layers.1" covers "layers.1.bias" and
// not "layers.10.bias", and "" covers everything. A path that covers nothing is
// kNotFound. Every call happens wholly or not at all.
//
// Calls work by storage. Entries that view one Storage stay views of one, even
// if some lie outside `path`; entries that are the same view of it are tied.
// Wrap each foreign allocation in one Storage, so that the tree can tell.
//
// The tree drops storage in stream order, so kernels that are queued on the
// owning stream, or on one given to RecordStream, still see the old bytes.
class WeightTree {
 public:
  using Stats = ResidencyStats;

  struct Info {
    std::string name;
    WeightKind kind = WeightKind::kParameter;
    uint64_t bytes = 0;  // Of all its parts.
    // Where its first part is. Unset if it is freed or being streamed.
    std::optional<MemorySpace> space;
  };

  static absl::StatusOr<std::unique_ptr<WeightTree>> Create(
      TransferEngine& engine);
  ~WeightTree();

  // kAlreadyExists if the name is taken.
  absl::Status Add(absl::string_view name, Tensor tensor,
                   WeightKind kind = WeightKind::kParameter);

  // An entry of several tensors, such as fp8 data and its scales, which no call
  // ever separates.
  absl::Status AddComposite(absl::string_view name,
                            absl::Span<const NamedTensor> parts,
                            WeightKind kind = WeightKind::kParameter);

  // The entry, or a composite's part, as it is now; ask again after a change.
  // Fails if it is freed or being streamed.
  absl::StatusOr<Tensor> Get(absl::string_view name,
                             absl::string_view part = {}) const;

  // The same, but fails unless it is in device memory.
  absl::StatusOr<Tensor> GetResident(absl::string_view name,
                                     absl::string_view part = {}) const;

  // By name.
  absl::StatusOr<std::vector<Info>> List(absl::string_view path = {}) const;

  // Gives an entry, and those tied to it, a new value of any shape.
  absl::Status Replace(absl::string_view name, Tensor tensor);
  absl::Status ReplaceComposite(absl::string_view name,
                                absl::Span<const NamedTensor> parts);

  // Replaces the plain entries that `values` name, relative to `path`.
  absl::Status ReplaceAll(absl::string_view path,
                          absl::Span<const NamedTensor> values);

  // Replaces entries, and those tied to them, by tensors of zero elements and
  // the same dtype. Storage that is left with no view goes back to its pool.
  absl::Status Zero(absl::string_view path);

  // Drops the entries' storages, and so frees every entry that views one. Get
  // fails for them until they are replaced. Then calls ReturnUnusedMemory; if
  // that fails they are freed all the same. Memory of which the caller still
  // holds a Tensor returns to its pool when that is dropped.
  absl::Status Free(absl::string_view path);

  // Copies the entries' storages to `space`, after the work queued on `stream`,
  // and drops the old ones. New device storage belongs to `stream`. Needs room
  // for all of them at once. Refused under graph capture.
  absl::Status Move(absl::string_view path, MemorySpace space, Stream& stream,
                    const MoveOptions& options = {});

  // Moves the storages that are in pageable memory to pinned memory. Blocks.
  absl::Status Pin(absl::string_view path);

  // Declares that `reader` uses the entries, and makes it wait for the moves
  // that bring them. Their memory is then not reused under it.
  absl::Status RecordStream(absl::string_view path, Stream& reader,
                            CallSite site = CallSite::current());

  // Blocks until every move has finished.
  absl::Status Synchronize(CallSite site = CallSite::current());

  // Its streamers' figures too. Trees from one Residency report together.
  Stats stats() const;

 private:
  friend class Residency;
  friend class WeightStreamer;

  WeightTree(TransferEngine& engine,
             std::shared_ptr<internal::ResidencyCounters> counters);

  std::shared_ptr<internal::WeightTable> table_;
};

// Blocks until the device is idle, and hands the system what the pinned pool,
// the device's pool and malloc hold unused.
absl::Status ReturnUnusedMemory(TransferEngine& engine);

}  // namespace ferry

#endif  // FERRY_MEMORY_RESIDENCY_WEIGHT_TREE_H_
