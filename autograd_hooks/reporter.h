#ifndef FERRY_AUTOGRAD_HOOKS_REPORTER_H_
#define FERRY_AUTOGRAD_HOOKS_REPORTER_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "ferry/autograd_hooks/planning/scheduler.h"
#include "ferry/autograd_hooks/profiling/learner.h"
#include "ferry/autograd_hooks/profiling/observer.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/memory/base/counters.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// The saves that are held as they are. Front ends count them without a lock.
struct SaveCounts {
  Counter resident;
  Counter passed_through;
};

// Turns the scheduler's ledger into statistics, a warning and the levels of a
// trace. Thread-compatible.
class Reporter {
 public:
  Reporter(TransferEngine& engine, const Scheduler& scheduler)
      : engine_(engine), trace_(engine.trace()), ledger_(scheduler.ledger()) {}

  bool tracing() const { return trace_ != nullptr; }

  // Counts a save that the scheduler manages.
  void CountSave() { ++managed_saves_; }

  // Sends the levels that have changed to the trace, if there is one.
  void TraceLevels() {
    if (tracing()) SendLevels();
  }

  SavedTensors::Stats Stats(const SaveCounts& counts, Observer& observer,
                            const Learner& learner) const;

  // Describes `worst` if it is the first to be worth a warning.
  std::string Warning(const Scheduler::Shortfall& worst, size_t budget);

  // Says so, once, if a step has gone over the memory limit.
  std::string Warning(const MemoryMeter& meter);

  // Says so, once, if a CUDA graph has been captured with no plan.
  enum class Capture : uint8_t { kFine, kUnmanaged, kUnplanned };
  void NoteCapture(Capture capture) { capture_ = capture; }
  std::string CaptureWarning();

 private:
  void SendLevels();

  TransferEngine& engine_;
  TraceSink* const trace_;
  const Scheduler::Ledger& ledger_;
  Scheduler::Ledger traced_;
  uint64_t managed_saves_ = 0;
  bool warned_ = false;
  Capture capture_ = Capture::kFine;
  bool warned_of_capture_ = false;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_REPORTER_H_
