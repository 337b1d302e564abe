#ifndef FERRY_AUTOGRAD_HOOKS_PROFILING_MEMORY_METER_H_
#define FERRY_AUTOGRAD_HOOKS_PROFILING_MEMORY_METER_H_

#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/memory_gauge.h"
#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/scheduler.h"
#include "ferry/autograd_hooks/profiling/memory_model.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// Turns the memory limit into the scheduler's ceiling, and measures what the
// trainer takes between calls. Without a limit, only enabled() may be called.
// Thread-compatible.
//
// Note [Keeping to the limit]
// Ferry can free memory only when it is called. So each call reads what is in
// use, and leaves room for what the trainer will allocate before the next one.
// That is known from an earlier step of the kind. Until then, half of the free
// memory is left, or several of the largest tensors so far if that is more.
class MemoryMeter {
 public:
  MemoryMeter(TransferEngine& engine, MemoryLimit limit, Scheduler& scheduler);

  bool enabled() const { return given_.is_set(); }
  bool measuring() const { return measuring_; }
  void swap_gauge(MemoryGauge& gauge) { gauge_.swap(gauge); }

  // In bytes, as of the latest step: the limit, and what plans may count on.
  size_t limit() const { return limit_; }
  size_t target() const { return target_; }
  MemoryModel::Level level() const;

  // Steps in which the allocator's peak was seen to pass the limit.
  uint64_t steps_over() const { return steps_over_; }

  // What the target leaves for saved tensors beside all else that is in use.
  absl::StatusOr<size_t> Room();

  // Fails, once, if the last step has shown that no plan can keep to the limit.
  absl::Status BeginStep(bool measure);

  // Returns the step's trace if it was measured.
  std::optional<MemoryTrace> EndStep(size_t saved_bytes);

  // A step ends with its last save, but backward may go on allocating, as for
  // an embedding's gradient. This adds that to a step that has just ended.
  void EndBackward();

  // Sets the ceiling for one of the step's calls. `growth` is null if no
  // earlier step foretells it. `room` is MemoryModel's, and `saved_bytes` is
  // what the step has saved so far.
  void BeginCall(bool is_use, std::optional<size_t> growth, size_t room,
                 size_t saved_bytes);

  // Sets it again between calls, if it rests on a guess.
  void Update();

  // The call hands a storage that is in use over to the scheduler.
  void Adopt(size_t size);

  // A tensor of this size exists.
  void NoteSize(size_t size);

  // The trainer's next allocations follow a replay, so their room is free in
  // it.
  void SetReplaying(bool replaying);

  // Whether the limit has room for an allocation now.
  bool Fits(size_t size) const;

  // These matter only while measuring. Sample counts what has happened since
  // the last reading as the trainer's, and Resume as Ferry's.
  void Sample();
  void Resume();
  void NoteHeld(uint32_t item);
  void NoteRelease(size_t size) { released_ += static_cast<int64_t>(size); }

 private:
  MemoryReading Read() const;
  absl::Status Resolve(const MemoryReading& reading);
  void SetTarget();
  void NoteBase();
  absl::Status CheckLastStep(const MemoryReading& reading);
  void Account(const MemoryReading& reading);
  void Rebase(const MemoryReading& reading);
  int64_t Guess() const;
  void SetCeiling();

  Device& device_;
  const MemoryLimit given_;
  Scheduler& scheduler_;
  MemoryGauge gauge_;

  size_t limit_ = kUnlimited;
  size_t target_ = kUnlimited;
  size_t usable_ = kUnlimited;
  size_t gaps_ = 0;       // The most that fragmentation has taken at a peak.
  uint64_t retries_ = 0;  // When the step began.
  size_t steps_with_retries_ = 0;
  size_t card_target_ = kUnlimited;  // The target under the highest limit.
  int64_t top_ = 0;
  int64_t highest_base_ = 0;
  uint64_t highest_base_step_ = 0;
  uint64_t steps_ = 0;
  uint64_t steps_over_ = 0;
  uint64_t disturbances_ = 0;
  bool includes_saved_ = true;
  bool measure_next_ = false;
  size_t peak_at_begin_ = 0;
  size_t peak_at_end_ = 0;
  MemoryTrace last_;  // The latest measured step.
  int64_t last_growth_ = 0;
  bool last_is_checked_ = true;
  bool awaits_backward_ = false;  // An undisturbed step has just ended.
  bool last_was_over_ = false;

  bool measuring_ = false;
  MemoryTrace trace_;
  size_t saved_bytes_ = 0;
  int64_t other_ = 0;
  std::optional<size_t> growth_;
  size_t room_ = kUnlimited;
  bool replaying_ = false;

  // At the last reading.
  MemoryReading before_;
  int64_t counted_before_ = 0;
  int64_t managed_before_ = 0;
  int64_t released_ = 0;  // Since the last call.
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_MEMORY_METER_H_
