#ifndef FERRY_AUTOGRAD_HOOKS_RECOMPUTE_PROVER_H_
#define FERRY_AUTOGRAD_HOOKS_RECOMPUTE_PROVER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/autograd_hooks/profiling/sites.h"
#include "ferry/autograd_hooks/profiling/step_tracker.h"
#include "ferry/autograd_hooks/recompute/checksum.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// Finds out which recorded operations give the same bytes when they are
// replayed, and tells Sites. Only Await blocks. Thread-compatible.
//
// Note [Proving a replay]
// A kernel can write to a tensor without the framework's knowledge. So before
// an operation is relied on, it is replayed at once and its results are
// compared with the originals. Its inputs and results are also compared with
// themselves whenever another operation reads them, and when the trainer lets
// go of them. The device takes the checksums, and the host compares them as
// they arrive.
class Prover {
 public:
  struct Proof {
    uint64_t site = 0;
    int open = 1;  // Comparisons and storages that it still waits for.
    bool complete = true;
  };
  using ProofPtr = std::shared_ptr<Proof>;

  // Dropping a storage may run the trainer's code, so the caller does it.
  using Dropped = absl::InlinedVector<Storage, 4>;

  Prover(TransferEngine& engine, Sites& sites)
      : engine_(engine), sites_(sites) {}

  bool is_watching() const { return !watched_.empty(); }

  ProofPtr Begin(uint64_t site, absl::string_view name);

  // Makes `proof` depend on a storage's staying as it is now, until Close.
  absl::Status Watch(const ProofPtr& proof, const Identity& identity,
                     absl::FunctionRef<Storage()> storage, Stream& stream);

  // Makes it depend on `replayed` being equal to a storage that is watched.
  absl::Status Compare(const ProofPtr& proof, const Identity& identity,
                       const Storage& replayed, Stream& stream);

  // Nothing more will be added. An incomplete proof shows nothing either way.
  void End(const ProofPtr& proof, bool complete);

  // A replay that made `bytes` ran between these timed fences.
  void AddRun(uint64_t site, size_t bytes, Fence begin, Fence end);

  // Takes the last look at a storage, at all that the trainer has let go of, or
  // at all.
  absl::Status Close(const Identity& identity, Stream& stream,
                     Dropped& dropped);
  absl::Status CloseReleased(Dropped& dropped);
  absl::Status CloseAll(Dropped& dropped);

  // Reads whatever has arrived.
  absl::Status Collect();

  // Blocks for the oldest comparison, and collects. False if there was none.
  absl::StatusOr<bool> Await();

 private:
  using Proofs = absl::InlinedVector<ProofPtr, 2>;

  struct Watched {
    Identity identity;
    Storage storage;
    Checksum first;
    Proofs proofs;
  };

  struct Comparison {
    Checksum first;
    Checksum second;
    Proofs proofs;
    bool of_replay = false;
  };

  struct Run {
    uint64_t site;
    size_t bytes;
    Fence begin;
    Fence end;
  };

  // Empty if there is no pinned memory for it.
  absl::StatusOr<std::optional<Checksum>> Take(const Storage& storage,
                                               Stream& stream);
  absl::Status Queue(const Checksum& first, const Storage& storage,
                     Stream& stream, const Proofs& proofs, bool of_replay);
  absl::Status CloseIf(absl::FunctionRef<bool(const Watched&)> condition,
                       Stream* stream, Dropped& dropped);
  void Release(Proof& proof);

  TransferEngine& engine_;
  Sites& sites_;
  std::vector<Watched> watched_;
  std::deque<Comparison> comparisons_;
  std::deque<Run> runs_;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_RECOMPUTE_PROVER_H_
