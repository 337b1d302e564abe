#ifndef FERRY_MEMORY_DEVICE_SIM_SCHEDULER_H_
#define FERRY_MEMORY_DEVICE_SIM_SCHEDULER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <set>
#include <vector>

#include "ferry/memory/device/sim/vector_clock.h"

namespace ferry::internal::sim {

// Holds each lane's queued operations, and runs them in an order that is legal
// and otherwise drawn from a seed. Thread-compatible.
class Scheduler {
 public:
  using Body = std::function<void()>;

  explicit Scheduler(uint64_t seed);

  size_t AddLane();

  // Queues `body`, which may be empty, to run once `after` has. May run work.
  Epoch Push(size_t lane, Body body, Epoch after = {});

  // Holds back what is pushed from now on. EndDelays lifts a `delay`, as does
  // running past it.
  void Hold(size_t lane, bool delay);
  void Release(size_t lane);
  void EndDelays(const VectorClock& needed);

  // Whether any operation in `needed` is held back, by anything or by a stall.
  bool IsHeld(const VectorClock& needed) const;
  bool IsStalled(const VectorClock& needed) const;

  // Runs every operation in `needed`, whether held back or not.
  void Run(const VectorClock& needed);

  // Runs up to `count` operations that are free to run.
  void RunSome(size_t count);

  // Drops all queued work unrun.
  void Abandon();

  bool HasRun(const Epoch& epoch) const {
    return epoch.position == 0 || lanes_[epoch.lane].run >= epoch.position;
  }

  // Bodies that are done with. Their captures may call the device when they are
  // destroyed, so the caller does that outside its lock.
  std::vector<Body> TakeSpent();

  // A number below `bound`, from the seed.
  uint64_t Draw(uint64_t bound);

 private:
  static constexpr uint64_t kNever = std::numeric_limits<uint64_t>::max();

  struct Operation {
    Body body;
    Epoch after;
  };
  struct Queue {
    std::deque<Operation> pending;
    uint64_t run = 0;
    // The last position that may run.
    uint64_t stalled_after = kNever;
    std::deque<uint64_t> delayed_after;
  };

  // The last position of a lane that nothing holds back.
  uint64_t Limit(size_t index) const;

  // Runs one operation of a random lane, among those in `needed` or, if that is
  // null, those not held back. False if there is none.
  bool Step(const VectorClock* needed);

  std::deque<Queue> lanes_;
  std::set<size_t> busy_;
  std::vector<Body> spent_;
  size_t pending_ = 0;
  uint64_t random_;
  uint64_t eagerness_;  // Of 16 pushes, how many let work run.
};

}  // namespace ferry::internal::sim

#endif  // FERRY_MEMORY_DEVICE_SIM_SCHEDULER_H_
