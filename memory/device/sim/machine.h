#ifndef FERRY_MEMORY_DEVICE_SIM_MACHINE_H_
#define FERRY_MEMORY_DEVICE_SIM_MACHINE_H_

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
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
  std::vector<std::shared_ptr<Region>> freed_during_capture;
};

// All the state of a SimDevice, shared by its streams and events. Every method
// needs a Machine::Lock.
class Machine {
 public:
  class Lock {
   public:
    explicit Lock(Machine& machine);
    ~Lock();
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;

   private:
    friend class Machine;
    Machine& machine_;
    std::unique_lock<std::mutex> lock_;
  };

  Machine(Device& device, const SimOptions& options);

  // Starts a call that would reach a driver: gives the sticky error or an
  // injected one. Takes the lock by itself.
  absl::Status BeginCall(absl::string_view what);
  absl::Status BeginAllocation(absl::string_view what);

  Lane& AddLane(std::string name);

  // Makes `lane` as good as new, if the host knows that its work is done.
  bool Recycle(Lane& lane, std::string name);

  // Fails for memory that is pageable, freed or too short.
  absl::StatusOr<Work> Prepare(Work::Kind kind, absl::string_view name,
                               absl::Span<const Access> accesses);

  // Checks the work for races and queues it, or adds it to the lane's capture.
  // It leaves `work` alone if it fails.
  absl::Status Submit(Lane& lane, Work&& work);

  absl::Status CheckHostAccess(const Work& work);

  Mark Record(Lane& lane);
  void Wait(Lane& lane, const Mark& mark);
  bool Poll(Mark& mark);
  absl::Status Await(const Mark& mark, Lock& lock);

  // A mark after the work of every lane.
  Mark Everything() const;

  void Resume(const Lane& lane);

  // Keeps `finding` in races, and returns it as an error.
  absl::Status Report(std::string finding);

  const SimOptions options;
  std::deque<Lane> lanes;
  AddressSpace memory;
  Scheduler scheduler;
  SimCounters counters;
  std::vector<std::string> races;
  std::map<std::string, int64_t, std::less<>> kernel_times;
  int64_t host_time = 0;
  // The values of `counters` at which a fault is due.
  uint64_t failing_allocation = 0;
  uint64_t failing_call = 0;
  bool failing_call_is_sticky = false;

 private:
  // `lane` is null for the host.
  absl::Status CheckRaces(const Work& work, const Lane* lane);
  void AdvanceTime(Lane& lane, const Work& work);
  Epoch Push(Lane& lane, Scheduler::Body body, Epoch after = {});

  Device& device_;
  std::mutex mutex_;
  std::condition_variable resumed_;
  std::set<std::string, std::less<>> names_;
  Backlog backlog_{races};
  VectorClock host_clock_;
  LinkSchedule upload_link_;
  LinkSchedule download_link_;
  uint64_t idle_polls_ = 0;  // Since work was last queued.
};

}  // namespace ferry::internal::sim

#endif  // FERRY_MEMORY_DEVICE_SIM_MACHINE_H_
