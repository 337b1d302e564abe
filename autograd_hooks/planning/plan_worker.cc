#include "ferry/autograd_hooks/planning/plan_worker.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <tuple>
#include <utility>

namespace ferry::internal {
namespace {

// So many events take a millisecond or two to plan, if there is no graph.
constexpr size_t kShortStep = 1024;

}  // namespace

PlanWorker::PlanWorker(StepProfile profile, SavedTensorOptions options,
                       PlannerHints hints)
    : job_(new Job{std::move(profile), std::move(options), std::move(hints)}),
      process_(getpid()) {
  const bool is_short =
      job_->profile.events.size() <= kShortStep &&
      std::ranges::none_of(job_->profile.recipes,
                           &StepProfile::Recipe::is_operation);
  // std::thread would throw where the system has no more threads to give.
  pthread_t thread;
  if (!is_short && pthread_create(&thread, nullptr, Run, job_.get()) == 0) {
    thread_ = thread;
  } else {
    Run(job_.get());
  }
}

PlanWorker::~PlanWorker() {
  Wait();
  // In a forked child the job may be half done.
  if (getpid() != process_) std::ignore = job_.release();
}

void PlanWorker::Wait() {
  if (thread_ && getpid() == process_) pthread_join(*thread_, nullptr);
  thread_.reset();
}

void* PlanWorker::Run(void* job) {
  Job& self = *static_cast<Job*>(job);
  self.plan = MakePlan(self.profile, self.options, self.hints);
  self.done.store(true, std::memory_order_release);
  return nullptr;
}

}  // namespace ferry::internal
