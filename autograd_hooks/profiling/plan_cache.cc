#include "ferry/autograd_hooks/profiling/plan_cache.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <memory>
#include <utility>

namespace ferry::internal {
namespace {

constexpr size_t kMaxPlans = 64;

// A new plan replaces the outdated ones within this share of its pressure.
constexpr double kReplaced = 0.05;

}  // namespace

void PlanCache::Clear() {
  entries_.clear();
  cleared_at_ = ++version_;
}

bool PlanCache::Has(double least, double most) {
  Collect();
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return entry.version == version_ && entry.pressure >= least &&
           entry.pressure <= most;
  });
}

void PlanCache::Start(double pressure, StepProfile profile,
                      const SavedTensorOptions& options, PlannerHints hints) {
  if (is_busy()) return;
  started_ = {nullptr, pressure, hints, version_};
  worker_ = std::make_unique<PlanWorker>(std::move(profile), options,
                                         std::move(hints));
  Collect();
}

void PlanCache::Wait() {
  if (is_busy()) worker_->Wait();
  Collect();
}

void PlanCache::Collect() {
  if (!is_busy()) return;
  started_.plan = worker_->plan();
  if (started_.plan == nullptr) return;
  worker_.reset();
  if (started_.version < cleared_at_) return;
  std::erase_if(entries_, [&](const Entry& entry) {
    return entry.version < started_.version &&
           std::abs(entry.pressure / started_.pressure - 1) <= kReplaced;
  });
  if (entries_.size() == kMaxPlans) entries_.erase(entries_.begin());
  entries_.push_back(std::move(started_));
}

const PlanCache::Entry* PlanCache::AtLeast(double least) const {
  const Entry* best = nullptr;
  for (const Entry& entry : entries_) {
    if (entry.pressure < least) continue;
    if (best == nullptr || entry.pressure <= best->pressure) best = &entry;
  }
  return best;
}

const PlanCache::Entry* PlanCache::Highest() const {
  if (entries_.empty()) return nullptr;
  return &*std::ranges::max_element(entries_, {}, &Entry::pressure);
}

bool PlanCache::IsCurrent(const Plan& plan) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return entry.plan.get() == &plan && entry.version == version_;
  });
}

const PlanCache::Entry* PlanCache::Searched() const {
  for (size_t i = entries_.size(); i-- > 0;) {
    const Entry& entry = entries_[i];
    if (entry.version == version_ && !entry.hints.effort) return &entry;
  }
  return nullptr;
}

}  // namespace ferry::internal
