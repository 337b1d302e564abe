#include "ferry/runtime/trace/memory_sampler.h"

#include <cstdint>
#include <memory>
#include <utility>

#include "absl/strings/string_view.h"

namespace ferry::internal {

MemorySampler::MemorySampler(std::shared_ptr<TraceSink> next)
    : next_(std::move(next)) {}

void MemorySampler::Start(const TransferEngine& engine,
                          const Residency& residency) {
  {
    const MutexLock lock(&mutex_);
    engine_ = &engine;
    residency_ = &residency;
  }
  Sample();
}

void MemorySampler::Stop() {
  if (fork_.InChild()) return;
  const MutexLock lock(&mutex_);
  engine_ = nullptr;
  residency_ = nullptr;
}

void MemorySampler::Sample() {
  if (fork_.InChild()) return;
  const MutexLock lock(&mutex_);
  if (engine_ == nullptr) return;
  const auto report = [&](const char* name, uint64_t now, uint64_t& last) {
    if (std::exchange(last, now) != now) next_->SetLevel(name, now);
  };
  const PinnedPool::Stats pool = engine_->pinned_pool().stats();
  report("device: allocated", engine_->allocator().stats().live_bytes,
         reported_[0]);
  report("device: weight slots", residency_->stats().device_bytes,
         reported_[1]);
  report("pinned: in use", pool.live_bytes, reported_[2]);
  report("pinned: reserved", pool.reserved_bytes, reported_[3]);
}

void MemorySampler::AddSpan(const Span& span) { next_->AddSpan(span); }

void MemorySampler::SetLevel(absl::string_view name, uint64_t value) {
  next_->SetLevel(name, value);
}

void MemorySampler::BeginRange(const char* name) { next_->BeginRange(name); }

void MemorySampler::EndRange() {
  next_->EndRange();
  Sample();
}

}  // namespace ferry::internal
