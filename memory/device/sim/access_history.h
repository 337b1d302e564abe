#ifndef FERRY_MEMORY_DEVICE_SIM_ACCESS_HISTORY_H_
#define FERRY_MEMORY_DEVICE_SIM_ACCESS_HISTORY_H_

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "ferry/memory/device/sim/vector_clock.h"

namespace ferry::internal::sim {

// For each byte of a region, its last write and each lane's last read since.
class AccessHistory {
 public:
  struct Use {
    Epoch epoch;
    const std::string* name = nullptr;
    bool write = false;
  };

  // An earlier use that an access to [begin, end), made with the knowledge of
  // `clock`, would race with; or null.
  const Use* FindConflict(size_t begin, size_t end, bool write,
                          const VectorClock& clock) const;

  void Add(size_t begin, size_t end, const Use& use);

 private:
  void SplitAt(size_t offset);

  // An entry describes the bytes from its key up to the next one.
  std::map<size_t, std::vector<Use>> segments_ = {{0, {}}};
};

}  // namespace ferry::internal::sim

#endif  // FERRY_MEMORY_DEVICE_SIM_ACCESS_HISTORY_H_
