#ifndef FERRY_AUTOGRAD_HOOKS_POLICY_H_
#define FERRY_AUTOGRAD_HOOKS_POLICY_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/offload/device_mover.h"
#include "ferry/autograd_hooks/planning/scheduler.h"
#include "ferry/autograd_hooks/profiling/learner.h"
#include "ferry/autograd_hooks/profiling/observer.h"
#include "ferry/autograd_hooks/recompute/recipe_checks.h"
#include "ferry/autograd_hooks/recompute/recipe_state.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/autograd_hooks/scopes.h"
#include "ferry/memory/base/counters.h"

namespace ferry::internal {

// One saved storage, shared by every saved view of it.
struct Stored : Payload {
  Identity identity;
  size_t handles = 0;
  std::shared_ptr<RecipeState> recipe;  // If it is recomputable.
};

// One save: what a SavedTensor holds.
struct SavedView {
  ~SavedView();

  std::shared_ptr<Policy> policy;
  // Null for a tensor that the policy does not manage, which is then `direct`.
  Stored* stored = nullptr;
  Storage direct;
  std::shared_ptr<Stream> direct_writer;
  Layout layout;
  size_t offset = 0;
  std::shared_ptr<const std::atomic<uint64_t>> version;
  uint64_t saved_version = 0;
  // Its place in the record. A recipe's inputs have none.
  uint64_t step = 0;
  uint32_t item = kNoIndex;
};

// What a Recipe holds.
struct RecipeHandle {
  ~RecipeHandle();

  std::shared_ptr<Policy> policy;
  std::shared_ptr<RecipeState> state;
};

// The workings of SavedTensors, which its handles keep alive. It turns the
// trainer's tensors into entries for the scheduler, under one lock.
class Policy : public std::enable_shared_from_this<Policy> {
 public:
  Policy(TransferEngine& engine, SavedTensorOptions options);

  absl::StatusOr<std::shared_ptr<SavedView>> Pack(Savable savable,
                                                  Stream& stream);
  absl::StatusOr<Tensor> Unpack(const SavedView& view, Stream& stream,
                                bool writable);
  void Release(const SavedView& view);
  absl::Status Settle(Stream& stream);

  absl::StatusOr<std::shared_ptr<RecipeHandle>> Declare(
      absl::Span<const Savable> inputs, RecomputeFunction function,
      Stream& stream);
  absl::Status Produces(const std::shared_ptr<RecipeState>& recipe,
                        size_t index, Savable output);
  void Forget(const RecipeState& recipe);
  absl::Status CheckRecomputed();

  uint64_t OpenScope(absl::string_view tag, Placement placement);
  void CloseScope(uint64_t id);
  void SetResident(const Storage& storage, bool resident);
  void CountUnmanaged(bool resident);

  absl::StatusOr<StepProfile> Profile();
  SavedTensors::Stats stats();
  void ResetPeaks();
  std::string TakeWarning();
  const SavedTensorOptions& options() const { return options_; }

 private:
  class Call;

  static Identity IdentityOf(Savable tensor);
  static StepProfile::Item ItemOf(const Tensor& tensor, Placement placement);
  absl::Status CheckStream(const Stream& stream) const;
  bool IsResident(const Tensor& tensor) const;
  bool IsManaged(const Tensor& tensor, Placement placement) const;
  std::shared_ptr<SavedView> NewView(const Tensor& tensor);

  // Points `view` at the entry for `tensor`, or at the tensor itself.
  static void HoldDirectly(SavedView& view, const Tensor& tensor,
                           Stream& stream);
  absl::Status Store(Call& call, SavedView& view, Savable savable,
                     uint32_t item);
  absl::Status StoreNew(Call& call, Stored& stored, Savable savable);
  absl::Status StoreAgain(Call& call, Stored& stored, Savable savable);

  // See Note [Checking recipes].
  absl::Status NoteRecomputable(Stored& stored, const Tensor& view,
                                Stream& stream);

  // The step's item for a storage. A new one is listed among its recipe's
  // outputs, if it has one.
  uint32_t FindItem(const Identity& identity, const StepProfile::Item& item);
  std::shared_ptr<RecipeState> ActiveMaker(const Identity& identity) const;

  absl::StatusOr<Tensor> Restore(Call& call, const SavedView& view);
  absl::Status Reopen(Stored& stored, Stream& stream);
  absl::Status Recompute(Call& call, Stored& stored);
  void TraceLevels();

  const std::shared_ptr<TransferEngine> engine_;
  const SavedTensorOptions options_;
  Counter saves_;
  Counter resident_hits_;
  Counter passed_through_;

  std::mutex mutex_;
  Scopes scopes_;
  Observer observer_;
  DeviceMover mover_;
  Scheduler scheduler_;
  Learner learner_;
  absl::flat_hash_map<Identity, std::unique_ptr<Stored>> stored_;
  // The recipe that makes each storage, while its handle lives.
  absl::flat_hash_map<Identity, std::shared_ptr<RecipeState>> makers_;
  absl::flat_hash_set<uint64_t> resident_;
  PendingChecks checks_;
  uint64_t recomputed_bytes_ = 0;
  bool warned_ = false;
  Scheduler::Ledger traced_;
};

// One call of the trainer's: holds the policy's lock, and drops what the call
// has evicted whenever it lets go of it.
class Policy::Call {
 public:
  Call(Policy& policy, Stream& stream) : policy_(policy), stream_(stream) {
    Lock();
  }
  ~Call() { Unlock(); }

  void Lock();
  void Unlock();

  // Frees what has been evicted, so that the next allocation can reuse it.
  void FreeEvicted();

  // Whether device times are wanted for work on `size` bytes, and can be had.
  bool ShouldTime(size_t size) const;

  // Brackets the call, where the step is being timed. The time between such
  // brackets is the trainer's own.
  absl::Status BeginTiming(size_t size);
  absl::Status EndTiming();

  Stream& stream() const { return stream_; }
  void Discard(Storage storage) { discarded_.push_back(std::move(storage)); }

 private:
  Policy& policy_;
  Stream& stream_;
  Discarded discarded_;
  Observer::Interval timed_;
  uint64_t timed_step_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_POLICY_H_
