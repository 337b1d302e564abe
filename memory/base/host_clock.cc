#include "ferry/memory/base/host_clock.h"

#include <array>
#include <atomic>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#include "ferry/memory/base/trace_sink.h"

namespace ferry::internal {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

// The scope that is being charged for this thread's time.
thread_local HostScope* innermost = nullptr;

bool IsOwnWork(HostWork work) { return work < HostWork::kRecompute; }
bool IsCounted(HostWork work) { return work < HostWork::kCallback; }

}  // namespace

void HostClock::SampleEvery(int64_t interval_ns,
                            std::function<void(int64_t)> sample) {
  interval_ns_ = interval_ns;
  sample_ = std::move(sample);
}

inline void HostClock::SampleIfDue(int64_t now_ns) {
  int64_t due_ns = next_sample_ns_.load(kRelaxed);
  if (now_ns >= due_ns && sample_ &&
      next_sample_ns_.compare_exchange_strong(due_ns, now_ns + interval_ns_)) {
    sample_(now_ns);
  }
}

void HostClock::Add(HostWork work, const Totals& more) {
  if (!IsCounted(work)) return;
  Account& account = accounts_[static_cast<size_t>(work)];
  if (more.calls != 0) account.calls.fetch_add(more.calls, kRelaxed);
  if (more.work_ns != 0) account.work_ns.fetch_add(more.work_ns, kRelaxed);
  if (more.device_wait_ns != 0) {
    account.device_wait_ns.fetch_add(more.device_wait_ns, kRelaxed);
  }
}

std::array<HostClock::Totals, HostClock::kCounted> HostClock::totals() const {
  std::array<Totals, kCounted> totals;
  for (size_t i = 0; i < kCounted; ++i) {
    totals[i] = {accounts_[i].calls.load(kRelaxed),
                 accounts_[i].work_ns.load(kRelaxed),
                 accounts_[i].device_wait_ns.load(kRelaxed)};
  }
  return totals;
}

int64_t HostClock::last_end_ns() const { return last_end_ns_.load(kRelaxed); }

HostScope::HostScope(HostClock& clock, HostWork work) : work_(work) {
  if (innermost != nullptr &&
      (innermost->work_ == HostWork::kBackground ||
       (IsOwnWork(innermost->work_) && IsOwnWork(work)))) {
    return;
  }
  clock_ = &clock;
  Open();
  if (!IsCounted(work)) return;
  clock.SampleIfDue(since_ns_);
  clock.accounts_[static_cast<size_t>(work)].calls.fetch_add(1, kRelaxed);
}

HostScope::HostScope(WaitingForDevice) : waiting_(true) {
  if (innermost == nullptr || !IsCounted(innermost->work_)) return;
  clock_ = innermost->clock_;
  work_ = innermost->work_;
  Open();
}

HostScope::~HostScope() {
  if (clock_ == nullptr) return;
  assert(innermost == this);
  const int64_t now_ns = MonotonicNanos();
  Charge(now_ns);
  if (IsCounted(work_)) clock_->last_end_ns_.store(now_ns, kRelaxed);
  innermost = outer_;
  if (outer_ != nullptr) outer_->since_ns_ = now_ns;
}

inline void HostScope::Open() {
  since_ns_ = MonotonicNanos();
  outer_ = std::exchange(innermost, this);
  if (outer_ != nullptr) outer_->Charge(since_ns_);
}

inline void HostScope::Charge(int64_t now_ns) {
  const int64_t nanos = now_ns - std::exchange(since_ns_, now_ns);
  if (!IsCounted(work_)) return;
  HostClock::Account& account = clock_->accounts_[static_cast<size_t>(work_)];
  (waiting_ ? account.device_wait_ns : account.work_ns)
      .fetch_add(nanos, kRelaxed);
}

}  // namespace ferry::internal
