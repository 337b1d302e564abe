#ifndef FERRY_MEMORY_BASE_HOST_CLOCK_H_
#define FERRY_MEMORY_BASE_HOST_CLOCK_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace ferry::internal {

// What one of the trainer's threads is doing inside Ferry. The numbers are part
// of the C ABI.
enum class HostWork : uint8_t {
  // Ferry's own work. Where these nest, the outermost gets the time.
  kBatches = 0,
  kReadback = 1,
  kPack = 2,
  kUnpack = 3,
  kWeights = 4,
  kCopies = 5,
  // What Ferry calls or waits for. These take their time from the scope around
  // them, and Ferry's work inside them counts as its own again.
  kRecompute = 6,
  kData = 7,      // Waiting for a batch to be read.
  kCallback = 8,  // The trainer's own code, which is not counted.
  // A helper thread, on which nothing is counted until the scope ends.
  kBackground = 9,
};

// Adds up the time that the trainer's threads spend inside Ferry. Thread-safe.
class HostClock {
 public:
  static constexpr size_t kCounted = static_cast<size_t>(HostWork::kCallback);

  struct Totals {
    uint64_t calls = 0;
    int64_t work_ns = 0;
    int64_t device_wait_ns = 0;  // Not part of `work_ns`.
  };

  // Has `sample` called with the time as a counted scope begins, at most once
  // in `interval_ns`. Call it before any scope is opened.
  void SampleEvery(int64_t interval_ns, std::function<void(int64_t)> sample);

  // For time that can only be told apart once it has passed.
  void Add(HostWork work, const Totals& more);

  // By HostWork. A scope that is still open may be missing.
  std::array<Totals, kCounted> totals() const;

  // When the last counted scope ended, as MonotonicNanos has it.
  int64_t last_end_ns() const;

 private:
  friend class HostScope;

  struct Account {
    std::atomic<uint64_t> calls{0};
    std::atomic<int64_t> work_ns{0};
    std::atomic<int64_t> device_wait_ns{0};
  };

  inline void SampleIfDue(int64_t now_ns);

  std::array<Account, kCounted> accounts_;
  std::atomic<int64_t> last_end_ns_{0};
  std::atomic<int64_t> next_sample_ns_{0};
  int64_t interval_ns_ = 0;
  std::function<void(int64_t)> sample_;
};

// Charges the calling thread's time to a clock, which must outlive the scope.
// No moment is counted twice. It reads the time twice, or not at all inside a
// scope that keeps the time. A thread ends its scopes in reverse order.
class HostScope {
 public:
  struct WaitingForDevice {};

  HostScope(HostClock& clock, HostWork work);
  // Sets the time apart from the work of the scope around it, if there is one.
  explicit HostScope(WaitingForDevice);
  ~HostScope();
  HostScope(const HostScope&) = delete;
  HostScope& operator=(const HostScope&) = delete;

  // False if a scope around it keeps the time.
  bool is_open() const { return clock_ != nullptr; }

 private:
  // Takes over the thread's time from the scope around it.
  inline void Open();
  // Charges the time up to `now_ns`.
  inline void Charge(int64_t now_ns);

  HostClock* clock_ = nullptr;  // Null unless it was opened.
  HostWork work_ = HostWork::kCallback;
  bool waiting_ = false;
  HostScope* outer_ = nullptr;
  int64_t since_ns_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_BASE_HOST_CLOCK_H_
