#ifndef FERRY_MEMORY_DEVICE_SIM_LINK_SCHEDULE_H_
#define FERRY_MEMORY_DEVICE_SIM_LINK_SCHEDULE_H_

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>

namespace ferry::internal::sim {

// When one direction of the host-device link is busy, in virtual time.
class LinkSchedule {
 public:
  // Takes the first gap of `nanos` at or after `ready`, and returns its end.
  // Nothing will be ready before `now` any more.
  int64_t Reserve(int64_t now, int64_t ready, int64_t nanos) {
    if (nanos == 0) return ready;
    busy_.erase(busy_.begin(), busy_.upper_bound(now));
    auto next = busy_.upper_bound(ready);
    for (; next != busy_.end() && next->second < ready + nanos; ++next) {
      ready = std::max(ready, next->first);
    }
    int64_t begin = ready;
    if (next != busy_.begin() && std::prev(next)->first == ready) {
      begin = std::prev(next)->second;
      busy_.erase(std::prev(next));
    }
    busy_.emplace(ready + nanos, begin);
    return ready + nanos;
  }

 private:
  std::map<int64_t, int64_t> busy_;  // From each interval's end to its start.
};

}  // namespace ferry::internal::sim

#endif  // FERRY_MEMORY_DEVICE_SIM_LINK_SCHEDULE_H_
