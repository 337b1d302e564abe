#ifndef FERRY_MEMORY_BASE_COUNTERS_H_
#define FERRY_MEMORY_BASE_COUNTERS_H_

#include <atomic>
#include <cassert>
#include <cstdint>

namespace ferry {

// A total that only grows. Thread-safe.
class Counter {
 public:
  void Add(uint64_t n = 1) { value_.fetch_add(n, std::memory_order_relaxed); }
  uint64_t value() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<uint64_t> value_{0};
};

// A level that rises and falls, with its high-water mark. Thread-safe.
class Gauge {
 public:
  void Add(uint64_t n) {
    const uint64_t now = value_.fetch_add(n, std::memory_order_relaxed) + n;
    uint64_t seen = peak();
    while (seen < now && !peak_.compare_exchange_weak(seen, now)) {
    }
  }
  void Subtract(uint64_t n) {
    [[maybe_unused]] const uint64_t before =
        value_.fetch_sub(n, std::memory_order_relaxed);
    assert(before >= n);
  }
  void ResetPeak() { peak_.store(value(), std::memory_order_relaxed); }

  uint64_t value() const { return value_.load(std::memory_order_relaxed); }
  uint64_t peak() const { return peak_.load(std::memory_order_relaxed); }

 private:
  std::atomic<uint64_t> value_{0};
  std::atomic<uint64_t> peak_{0};
};

}  // namespace ferry

#endif  // FERRY_MEMORY_BASE_COUNTERS_H_
