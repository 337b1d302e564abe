#ifndef FERRY_AUTOGRAD_HOOKS_STORE_H_
#define FERRY_AUTOGRAD_HOOKS_STORE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/lineage.h"
#include "ferry/autograd_hooks/offload/device_mover.h"
#include "ferry/autograd_hooks/planning/pinning.h"
#include "ferry/autograd_hooks/planning/scheduler.h"
#include "ferry/autograd_hooks/profiling/learner.h"
#include "ferry/autograd_hooks/profiling/observer.h"
#include "ferry/autograd_hooks/raw_saves.h"
#include "ferry/autograd_hooks/recompute/recomputer.h"
#include "ferry/autograd_hooks/recycler.h"
#include "ferry/autograd_hooks/reporter.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/autograd_hooks/saved_view.h"
#include "ferry/autograd_hooks/scopes.h"
#include "ferry/autograd_hooks/tape.h"
#include "ferry/memory/base/mutex.h"

namespace ferry::internal {

// Holds the saved storages. It turns the trainer's tensors into entries for the
// scheduler, which decides what moves and has the mover do it. Thread-safe. It
// keeps itself alive for as long as it has a SavedView.
//
// Dropping a storage or running a recompute function may run the trainer's
// code, so neither is done under the lock.
class Store : public std::enable_shared_from_this<Store> {
 public:
  Store(TransferEngine& engine, SavedTensorOptions options);

  absl::StatusOr<SavedTensor> Pack(Source source, Stream& stream);
  absl::StatusOr<Tensor> Unpack(const SavedView& view, Stream& stream,
                                const UnpackRequest& request);
  void Release(SavedView& view);
  absl::Status Settle(Stream& stream);
  absl::Status Poll(Stream& stream);  // See Tape::Poll.

  // Saves the inputs of `recipe`, if the plan uses it.
  absl::Status Declare(StoredRecipe& recipe, absl::Span<const Savable> inputs);
  absl::Status Produces(const std::shared_ptr<StoredRecipe>& recipe,
                        size_t index, Savable output);
  void Forget(const StoredRecipe& recipe);
  absl::Status CheckRecomputed();

  uint64_t OpenScope(absl::string_view tag, Placement placement);
  void CloseScope(uint64_t id);
  void SetResident(const Storage& storage, bool resident);

  void SetGauge(MemoryGauge gauge);
  // The budget, or Learner::Room if that is less.
  absl::StatusOr<size_t> Room();
  void EndBackward();
  Tape::Interests interests() const { return interests_.load(); }

  absl::StatusOr<StepProfile> Profile();
  SavedTensors::Stats stats();
  void ResetPeaks();
  std::string TakeWarning();

  TransferEngine& engine() const { return *engine_; }
  Device& device() const { return device_; }
  const SavedTensorOptions& options() const { return options_; }
  SaveCounts& counts() { return counts_; }

 private:
  friend class Recorder;

  // One call of the trainer's. In a step that is being timed, two events
  // bracket it, and the time between such brackets is the trainer's own.
  struct Call : Caller {
    using Caller::Caller;

    Observer::Interval timed;
    uint64_t timed_step = 0;
    bool metered = false;  // Its own allocations are to be left out.
    // Like `discarded`, these are dropped when no lock is held.
    std::vector<std::shared_ptr<StoredRecipe>> recipes;
  };

  // The CUDA graph capture that the latest call was in. See Note [A frozen
  // plan].
  struct Capture {
    uint64_t id = 0;
    // Where the graph's moves go. Null if it may have none.
    const Stream* stream = nullptr;
    uint64_t offloads_before = 0;
  };

  // Keeps `capture_` up to date. It asks CUDA if `call` may be capturing.
  absl::Status FollowCapture(Call& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!call.may_be_capturing && capture_.id == 0) return absl::OkStatus();
    return CheckCapture(call);
  }
  absl::Status CheckCapture(Call& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // The capture whose graph moves what `call` saves, or 0.
  uint64_t GraphOf(const Call& call) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return &call.stream == capture_.stream ? capture_.id : 0;
  }
  void AfterCapturedSave(Stored& stored) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status BeforeCapturedUse(Call& call, const SavedView& view)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status DropStaleResults() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Status EnterStep(Call& call, const StepProfile::Item* next)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Status BeginTiming(Call& call, size_t size)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // For work that is not one of the step's calls.
  absl::Status BeginAside(Call& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status EndCall(Call& call) ABSL_LOCKS_EXCLUDED(mutex_);
  void UpdateInterests() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Tells the meter which saved storages the trainer holds at this call.
  void NoteHolds(const Identity& saved) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Fits(size_t size) ABSL_LOCKS_EXCLUDED(mutex_);

  bool IsManaged(const Source& source, Placement placement) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // `owner` has to outlive the lock, because dropping it calls Release.
  SavedView& NewView(const Source& source, SavedView::For purpose,
                     SavedTensor& owner) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // The step's item for a storage, which is added if it is new.
  uint32_t FindItem(const Identity& identity, const StepProfile::Item& item)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Points `view` at the entry for `source`.
  absl::Status Save(Call& call, SavedView& view, const Source& source,
                    uint32_t item, const Scopes::Scope& scope)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status SaveNew(Call& call, const SavedView& view, const Source& source,
                       const Scopes::Scope& scope)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status SaveAgain(Call& call, const SavedView& view,
                         const Source& source, Placement placement)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Remove(Stored& stored) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // The operation that can make a storage again for backward, or null.
  std::shared_ptr<StoredRecipe> MakerOf(const Identity& identity)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Makes `maker` the entry's recipe, if it may have one. AllowRecompute also
  // tells the scheduler.
  bool TakeMaker(Stored& stored,
                 const std::shared_ptr<StoredRecipe>& maker) const;
  void AllowRecompute(Stored& stored,
                      const std::shared_ptr<StoredRecipe>& maker)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // With `wait`, it blocks for a proof that the device has yet to reach.
  bool MayRecompute(const Stored& stored, bool wait)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckProofs(Call& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // A storage may change from now on. Its present value becomes known as `old`
  // to the operations that have read or made it.
  absl::Status Retire(Call& call, const Identity& identity, const Identity& old)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status DetachReaders(Call& call, Stored& stored, const Identity& old,
                             uint32_t item)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // From now on writes go unreported, so it retires what the trainer holds.
  absl::Status EndLineage(Call& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::StatusOr<Storage> Duplicate(Call& call, const Storage& storage) const;

  absl::StatusOr<Tensor> Restore(Call& call, const SavedView& view,
                                 const UnpackRequest& request)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status RecordUse(Call& call, const SavedView& view)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Tensor> HandBack(Call& call, const SavedView& view,
                                  const UnpackRequest& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Recompute(Call& call, const Stored& stored)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Runs one recipe whose inputs are at hand, and lets go of those.
  absl::Status RunRecipe(Call& call, const StoredRecipe& recipe,
                         std::vector<Stored*>& held)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // The entry for `output`, if only a run of `recipe` can bring it back.
  Stored* Missing(const StoredRecipe& recipe, const RecipeOutput& output) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<TransferEngine> engine_;
  Device& device_;
  const SavedTensorOptions options_;
  // A restored storage keeps its address modulo this power of two.
  const size_t alignment_;
  SaveCounts counts_;
  std::atomic<Tape::Interests> interests_;

  absl::Mutex mutex_;
  Scopes scopes_ ABSL_GUARDED_BY(mutex_);
  Observer observer_ ABSL_GUARDED_BY(mutex_);
  PinningPolicy pinning_ ABSL_GUARDED_BY(mutex_);
  DeviceMover mover_ ABSL_GUARDED_BY(mutex_);
  Scheduler scheduler_ ABSL_GUARDED_BY(mutex_);
  Learner learner_ ABSL_GUARDED_BY(mutex_);
  Recomputer recomputer_ ABSL_GUARDED_BY(mutex_);
  Reporter reporter_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<Identity, Stored*> stored_ ABSL_GUARDED_BY(mutex_);
  std::vector<Identity> maybe_held_ ABSL_GUARDED_BY(mutex_);
  Capture capture_ ABSL_GUARDED_BY(mutex_);
  Lineage lineage_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<uint64_t> resident_ ABSL_GUARDED_BY(mutex_);
  Recycler<Stored> entries_ ABSL_GUARDED_BY(mutex_);
  Recycler<SavedView> views_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Store> self_ ABSL_GUARDED_BY(mutex_);  // While it has views.
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_STORE_H_
