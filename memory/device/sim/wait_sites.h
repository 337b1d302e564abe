#ifndef FERRY_MEMORY_DEVICE_SIM_WAIT_SITES_H_
#define FERRY_MEMORY_DEVICE_SIM_WAIT_SITES_H_

#include <cstdint>
#include <set>
#include <string>
#include <utility>

#include "ferry/memory/base/mutex.h"
#include "ferry/memory/device/device.h"

namespace ferry::internal::sim {

// Leaves out the wait that FERRY_SIM_OMIT_WAIT names as "file:line", and
// appends each site reached to the file FERRY_SIM_WAIT_LOG. Thread-safe.
class WaitSites {
 public:
  WaitSites();

  bool Omits(const CallSite& site);

 private:
  std::string omitted_;
  std::string log_path_;
  absl::Mutex mutex_;
  std::set<std::pair<const char*, uint32_t>> logged_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::internal::sim

#endif  // FERRY_MEMORY_DEVICE_SIM_WAIT_SITES_H_
