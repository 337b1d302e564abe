#ifndef FERRY_MEMORY_DEVICE_SIM_MACHINE_H_
#define FERRY_MEMORY_DEVICE_SIM_MACHINE_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/sim/address_space.h"
#include "ferry/memory/device/sim/backlog.h"
#include "ferry/memory/device/sim/link_schedule.h"
#include "ferry/memory/device/sim/scheduler.h"
#include "ferry/memory/device/sim/sim_options.h"
#include "ferry/memory/device/sim/vector_clock.h"

namespace ferry::internal::sim {

// One thing that a stream does.
struct Work {
  enum class Kind : uint8_t { kBookkeeping, kEngineCopy, kKernel };

  Kind kind = Kind::kBookkeeping;
  const std::string* name = nullptr;
  std::vector<Touch> touches;
  std::optional<int64_t> nanos;  // Unset: it follows from the bytes.
  std::function<void()> body;
  bool run_by_caller = false;  // See SimStream::BeginKernel.
  // In a graph: its branch, of which 0 is the stream's own, and the position of
  // one more piece of work that it follows.
  size_t branch = 0;
  std::optional<size_t> after;
};

// A moment in a lane, with all that must have happened by then.
struct Mark {
  Epoch epoch;
  VectorClock clock;
  int64_t time = 0;
  uint64_t polls_left = 0;
};

struct Lane {
  size_t index = 0;
  std::string name;
  VectorClock clock;
  int64_t time = 0;
  uint64_t capture = 0;  // Above zero while capturing.
  std::vector<Work> captured;
  std::vector<size_t> branch_ends;  // In `captured`, from branch 1 on.
  std::vector<std::shared_ptr<const void>> kept_for_graph;
  std::vector<Lane*> branches;  // Where replays on this lane run theirs.
  std::vector<std::shared_ptr<Region>> freed_during_capture;
};

// All the state of a SimDevice, shared by its streams and events. Hold `mutex`
// through a Machine::Lock.
class Machine {
 public:
  class Lock;

  Machine(Device& device, const SimOptions& options);

  // Starts a call that would reach a driver: gives the sticky error or an
  // injected one.
  absl::Status BeginCall(absl::string_view what) ABSL_LOCKS_EXCLUDED(mutex);
  absl::Status BeginAllocation(absl::string_view what)
      ABSL_LOCKS_EXCLUDED(mutex);

  Lane& AddLane(std::string name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // Makes `lane` as good as new, if the host knows that its work is done.
  bool Recycle(Lane& lane, std::string name)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // Fails for memory that is pageable, freed or too short.
  absl::StatusOr<Work> Prepare(Work::Kind kind, absl::string_view name,
                               absl::Span<const Access> accesses)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // Checks the work for races and queues it, or adds it to the lane's capture.
  // It leaves `work` alone if it fails.
  absl::Status Submit(Lane& lane, Work&& work)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // Submits the work of a graph, with each branch on a lane of its own.
  absl::Status Replay(Lane& lane, std::vector<Work>& graph)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  absl::Status CheckHostAccess(const Work& work)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  Mark Record(Lane& lane) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void Wait(Lane& lane, const Mark& mark) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  bool Poll(Mark& mark) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  absl::Status Await(const Mark& mark) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // A mark after the work of every lane.
  Mark Everything() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  void Resume(const Lane& lane) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // Keeps `finding` in races, and returns it as an error.
  absl::Status Report(std::string finding) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  const SimOptions options;
  absl::Mutex mutex;
  std::deque<Lane> lanes ABSL_GUARDED_BY(mutex);
  AddressSpace memory ABSL_GUARDED_BY(mutex);
  Scheduler scheduler ABSL_GUARDED_BY(mutex);
  SimCounters counters ABSL_GUARDED_BY(mutex);
  std::vector<std::string> races ABSL_GUARDED_BY(mutex);
  std::map<std::string, int64_t, std::less<>> kernel_times
      ABSL_GUARDED_BY(mutex);
  int64_t host_time ABSL_GUARDED_BY(mutex) = 0;
  // The values of `counters` at which a fault is due.
  uint64_t failing_allocation ABSL_GUARDED_BY(mutex) = 0;
  uint64_t failing_call ABSL_GUARDED_BY(mutex) = 0;
  bool failing_call_is_sticky ABSL_GUARDED_BY(mutex) = false;

 private:
  // `lane` is null for the host.
  absl::Status CheckRaces(const Work& work, const Lane* lane)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void AdvanceTime(Lane& lane, const Work& work)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  Epoch Push(Lane& lane, Scheduler::Body body, Epoch after = {})
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  Device& device_;
  absl::CondVar resumed_;
  std::set<std::string, std::less<>> names_ ABSL_GUARDED_BY(mutex);
  Backlog backlog_ ABSL_GUARDED_BY(mutex){races};
  VectorClock host_clock_ ABSL_GUARDED_BY(mutex);
  LinkSchedule upload_link_ ABSL_GUARDED_BY(mutex);
  LinkSchedule download_link_ ABSL_GUARDED_BY(mutex);
  // Polls since work was last queued.
  uint64_t idle_polls_ ABSL_GUARDED_BY(mutex) = 0;
};

class ABSL_SCOPED_LOCKABLE Machine::Lock {
 public:
  explicit Lock(Machine& machine) ABSL_EXCLUSIVE_LOCK_FUNCTION(machine.mutex);
  ~Lock() ABSL_UNLOCK_FUNCTION();

 private:
  Machine& machine_;
  // The destructors of finished kernels may call the device, so this is
  // declared before `lock_` and destroyed after it.
  std::vector<Scheduler::Body> spent_;
  MutexLock lock_;
};

}  // namespace ferry::internal::sim

#endif  // FERRY_MEMORY_DEVICE_SIM_MACHINE_H_
