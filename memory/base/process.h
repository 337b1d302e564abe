#ifndef FERRY_MEMORY_BASE_PROCESS_H_
#define FERRY_MEMORY_BASE_PROCESS_H_

#include <atomic>
#include <cstdint>

namespace ferry {

// A number above zero that no other call in this process returns. Thread-safe.
uint64_t NextUniqueId();

// Tells an object that it has been copied into a forked child, where its
// threads are gone, its locks may be held for good and CUDA must not be called.
class ForkDetector {
 public:
  ForkDetector();

  // Whether this process is a fork of the one that made the detector. Makes no
  // system call.
  bool InChild() const {
    return generation_ != forks_.load(std::memory_order_relaxed);
  }

 private:
  // How many forks lie between the first detector's process and this one.
  static std::atomic<uint64_t> forks_;

  uint64_t generation_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_BASE_PROCESS_H_
