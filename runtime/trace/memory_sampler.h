#ifndef FERRY_RUNTIME_TRACE_MEMORY_SAMPLER_H_
#define FERRY_RUNTIME_TRACE_MEMORY_SAMPLER_H_

#include <array>
#include <cstdint>
#include <memory>

#include "absl/strings/string_view.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/process.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/memory/residency/residency.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// Passes all events on to another sink, and adds the levels of the places that
// do not trace themselves: the device allocator, the weight slots and the
// pinned pool. It reads them as each host range ends. Thread-safe.
//
// Unlike other sinks it calls back into Ferry. That is safe because the only
// lock that it takes there is the pool's, under which no range ends.
class MemorySampler final : public TraceSink {
 public:
  explicit MemorySampler(std::shared_ptr<TraceSink> next);

  // Both must live until Stop, after which events are only passed on.
  void Start(const TransferEngine& engine, const Residency& residency);
  void Stop();

  // Reports the levels that have changed since it last did.
  void Sample();

  void AddSpan(const Span& span) override;
  void SetLevel(absl::string_view name, uint64_t value) override;
  void BeginRange(const char* name) override;
  void EndRange() override;

 private:
  const std::shared_ptr<TraceSink> next_;
  ForkDetector fork_;

  absl::Mutex mutex_;
  // Both are null before Start and after Stop.
  const TransferEngine* engine_ ABSL_GUARDED_BY(mutex_) = nullptr;
  const Residency* residency_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::array<uint64_t, 4> reported_ ABSL_GUARDED_BY(mutex_) = {};
};

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_TRACE_MEMORY_SAMPLER_H_
