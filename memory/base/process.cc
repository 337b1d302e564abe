#include "ferry/memory/base/process.h"

#include <pthread.h>

#include <atomic>
#include <cstdint>

namespace ferry {
namespace {

// How many forks lie between the first detector's process and this one.
std::atomic<uint64_t>& ForkGeneration() {
  static constinit std::atomic<uint64_t> generation{0};
  return generation;
}

}  // namespace

uint64_t NextUniqueId() {
  static constinit std::atomic<uint64_t> next{1};
  return next.fetch_add(1, std::memory_order_relaxed);
}

ForkDetector::ForkDetector() : generation_(ForkGeneration().load()) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++ForkGeneration(); });
}

bool ForkDetector::InChild() const {
  return generation_ != ForkGeneration().load(std::memory_order_relaxed);
}

}  // namespace ferry
