#include "ferry/memory/base/process.h"

#include <pthread.h>

#include <atomic>
#include <cstdint>

namespace ferry {

uint64_t NextUniqueId() {
  static constinit std::atomic<uint64_t> next{1};
  return next.fetch_add(1, std::memory_order_relaxed);
}

constinit std::atomic<uint64_t> ForkDetector::forks_{0};

ForkDetector::ForkDetector() : generation_(forks_.load()) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++forks_; });
}

}  // namespace ferry
