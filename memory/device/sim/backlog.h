#ifndef FERRY_MEMORY_DEVICE_SIM_BACKLOG_H_
#define FERRY_MEMORY_DEVICE_SIM_BACKLOG_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "ferry/memory/device/sim/address_space.h"

namespace ferry::internal::sim {

// An access, located in its region.
struct Touch {
  std::shared_ptr<Region> region;
  size_t begin = 0;
  size_t end = 0;
  bool write = false;
};

// The queued bodies, by the memory that they touch. A kernel that its caller
// runs at once needs some of them to run ahead of their turn. The scheduler is
// not told, so no fence is done any sooner. Thread-compatible.
class Backlog {
 public:
  // Findings are added to `races`.
  explicit Backlog(std::vector<std::string>& races) : races_(races) {}

  // Returns what the scheduler is to run in place of `body`. If it is dropped
  // unrun, CatchUp must not be called again.
  std::function<void()> Add(const std::string* name, std::vector<Touch> touches,
                            std::function<void()> body);

  // Runs the bodies that must precede `touches`, and no others.
  void CatchUp(const std::vector<Touch>& touches) { CatchUp(touches, next_); }

 private:
  struct Job {
    uint64_t number;
    const std::string* name;
    std::vector<Touch> touches;  // They keep the bytes allocated.
    std::function<void()> body;
    bool has_run = false;
    // Of the pinned memory that it read ahead of its turn. On a GPU it might
    // read that later, so the host must not change it in the meantime.
    std::optional<size_t> digest;
  };

  void CatchUp(const std::vector<Touch>& touches, uint64_t before);
  void RunAhead(Job& job);
  void Retire(Job& job);

  std::vector<std::string>& races_;
  // By the address of a block, which its later regions share.
  std::unordered_map<const void*, std::map<uint64_t, Job*>> jobs_;
  uint64_t next_ = 0;
};

}  // namespace ferry::internal::sim

#endif  // FERRY_MEMORY_DEVICE_SIM_BACKLOG_H_
