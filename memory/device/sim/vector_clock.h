#ifndef FERRY_MEMORY_DEVICE_SIM_VECTOR_CLOCK_H_
#define FERRY_MEMORY_DEVICE_SIM_VECTOR_CLOCK_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace ferry::internal::sim {

// One operation. A lane is the queue behind a stream; positions start at 1.
struct Epoch {
  size_t lane = 0;
  uint64_t position = 0;
};

// For each lane, the last operation that is known to have happened.
class VectorClock {
 public:
  uint64_t at(size_t lane) const {
    return lane < positions_.size() ? positions_[lane] : 0;
  }

  bool Covers(const Epoch& epoch) const {
    return at(epoch.lane) >= epoch.position;
  }

  void Join(const Epoch& epoch) {
    if (epoch.lane >= positions_.size()) positions_.resize(epoch.lane + 1);
    positions_[epoch.lane] = std::max(positions_[epoch.lane], epoch.position);
  }

  void Join(const VectorClock& other) {
    for (size_t lane = other.positions_.size(); lane-- > 0;) {
      Join(Epoch{.lane = lane, .position = other.positions_[lane]});
    }
  }

 private:
  std::vector<uint64_t> positions_;
};

}  // namespace ferry::internal::sim

#endif  // FERRY_MEMORY_DEVICE_SIM_VECTOR_CLOCK_H_
