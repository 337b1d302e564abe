#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_PLAN_WORKER_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_PLAN_WORKER_H_

#include <pthread.h>

#include <atomic>
#include <memory>
#include <optional>

#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/planning/planner.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::internal {

// One call of MakePlan, on a thread of its own unless the step is so short that
// starting one would gain nothing. Destroying it waits for the call.
// Thread-compatible.
class PlanWorker {
 public:
  PlanWorker(StepProfile profile, SavedTensorOptions options,
             PlannerHints hints);
  ~PlanWorker();
  PlanWorker(const PlanWorker&) = delete;
  PlanWorker& operator=(const PlanWorker&) = delete;

  // Null until it is made. Does not block.
  std::shared_ptr<const Plan> plan() const {
    return job_->done.load(std::memory_order_acquire) ? job_->plan : nullptr;
  }

  void Wait();

 private:
  struct Job {
    StepProfile profile;
    SavedTensorOptions options;
    PlannerHints hints;
    std::shared_ptr<const Plan> plan = nullptr;
    std::atomic<bool> done = false;
  };

  static void* Run(void* job);

  std::unique_ptr<Job> job_;
  std::optional<pthread_t> thread_;
  pid_t process_;  // A forked child does not have the thread.
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_PLAN_WORKER_H_
