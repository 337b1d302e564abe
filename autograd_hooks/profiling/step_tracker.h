#ifndef FERRY_AUTOGRAD_HOOKS_PROFILING_STEP_TRACKER_H_
#define FERRY_AUTOGRAD_HOOKS_PROFILING_STEP_TRACKER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ferry/autograd_hooks/profiling/known_step.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::internal {

// Names a storage with certain contents.
using Identity = std::pair<uint64_t, uint64_t>;

// Records the step in progress, and recognises it as one of the last few kinds.
// Each call takes O(1), but for End. It knows no device. Thread-compatible.
//
// Note [Where a step ends]
// Trainers do not say. A step ends when all that it saved has been released.
// But a trainer may hold part of an old graph, or all of it, until it has built
// the next. So a step also ends when something like its first save follows a
// use, and little of what it holds has yet to be used. A pipeline that is never
// flushed always holds much, and is cut after a fixed number of micro-batches.
class StepTracker {
 public:
  bool in_step() const { return in_step_; }

  // Rises with every step. An item or a recompute function belongs to one.
  uint64_t step() const { return step_; }

  // Whether saving `item` now would be the start of another step. Null stands
  // for an operation of a forward pass.
  bool WouldStartStep(const StepProfile::Item* item) const;

  // Whether the step in progress has released everything, or grown too long.
  bool IsOver() const;

  // Whether a forward pass has saved something, and nothing was used since.
  bool is_saving() const {
    return handles_ > 0 && !last_call_was_use_ && !IsOver();
  }

  void Begin();

  // Returns the kind that the step was of, or null if it used nothing.
  std::shared_ptr<KnownStep> End(bool timed);

  // The item for `identity`, which is added to the step if it is new.
  struct Found {
    uint32_t item;
    bool is_new;
  };
  Found FindOrAdd(const Identity& identity, const StepProfile::Item& item);
  bool Knows(const Identity& identity) const {
    return items_.contains(identity);
  }
  uint32_t Find(const Identity& identity) const {
    const auto found = items_.find(identity);
    return found == items_.end() ? kNoIndex : found->second;
  }
  const StepProfile& seen() const { return seen_; }
  size_t seen_bytes() const { return seen_bytes_; }
  StepProfile::Item& item(uint32_t index) { return seen_.items[index]; }

  void Save(uint32_t item);
  void Use(uint32_t item);
  void Release(uint32_t item);
  uint32_t Declare(std::vector<uint32_t> inputs);
  void AddOutput(uint32_t recipe, uint32_t item);
  void Forget(uint32_t recipe);

  // The number of calls so far in this step; see IsCall.
  uint32_t calls() const { return calls_; }

  // The likeliest kind of step that fits the calls so far; null if none does.
  KnownStep* expected() const {
    return candidates_.empty() ? nullptr : candidates_.front().kind.get();
  }

  // This step's sizes over those of expected(). It changes only a few times a
  // step, as the evidence doubles.
  double scale() const { return scale_; }

  // The same for its largest item so far, which tells more about its working
  // tensors if some items, such as copies of weights, have a fixed size.
  double steepest_scale() const;

  // The latest first.
  const std::vector<std::shared_ptr<KnownStep>>& kinds() const {
    return known_;
  }

  // The kind of the last step that used anything.
  KnownStep* last() const { return known_.empty() ? nullptr : known_[0].get(); }

  uint64_t steps_ended() const { return steps_ended_; }
  uint64_t steps_recognised() const { return steps_recognised_; }

 private:
  static constexpr size_t kMaxKinds = 16;
  static constexpr uint32_t kMaxMicroBatches = 32;

  struct Candidate {
    std::shared_ptr<KnownStep> kind;
    size_t cursor = 0;          // The next of its events to compare.
    size_t expected_bytes = 0;  // Its sizes of the items seen so far.
    size_t expected_largest = 0;
  };
  struct ItemState {
    uint32_t handles = 0;
    bool used = false;
  };

  void AddCall(StepProfile::EventKind kind, uint32_t index);
  bool Fits(const KnownStep& kind, size_t cursor) const;
  void UpdateScale();
  void NoteUsed(uint32_t item);

  std::vector<std::shared_ptr<KnownStep>> known_;  // The latest first.
  uint64_t step_ = 0;
  uint64_t steps_ended_ = 0;
  uint64_t steps_recognised_ = 0;

  bool in_step_ = false;
  StepProfile seen_;
  absl::flat_hash_map<Identity, uint32_t> items_;
  std::vector<ItemState> states_;
  std::vector<Candidate> candidates_;
  uint32_t calls_ = 0;
  size_t handles_ = 0;
  bool used_any_ = false;
  bool last_call_was_use_ = false;
  size_t seen_bytes_ = 0;
  size_t unused_bytes_ = 0;
  size_t peak_unused_bytes_ = 0;
  size_t largest_ = 0;
  // Runs of saves after the first, the items of that one, and how many of those
  // have yet to be used.
  uint32_t later_passes_ = 0;
  uint32_t first_pass_items_ = 0;
  uint32_t first_pass_unused_ = 0;
  double scale_ = 1;
  size_t bytes_at_rescale_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_STEP_TRACKER_H_
