// Parts that every back end needs.

#ifndef FERRY_MEMORY_DEVICE_BACKEND_H_
#define FERRY_MEMORY_DEVICE_BACKEND_H_

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "ferry/memory/device/device.h"

namespace ferry::internal {

// Gives one Stream for each handle, for as long as it is held. Thread-safe.
class StreamRegistry {
 public:
  // The stream that `handle` names, or else the result of `make`.
  std::shared_ptr<Stream> FindOrAdd(
      void* handle, absl::FunctionRef<std::shared_ptr<Stream>()> make);

  std::vector<std::shared_ptr<Stream>> LiveStreams();

 private:
  std::mutex mutex_;
  std::map<void*, std::weak_ptr<Stream>> streams_;
  size_t sweep_at_ = 0;
};

// The checks of Device::Allocate and Device::Free on their arguments.
absl::Status CheckAllocation(const Device& device, size_t size,
                             const Stream& stream);

// What a refused allocation returns.
absl::Status OutOfDeviceMemory(const Device& device, size_t size,
                               size_t allocated_bytes, size_t free_bytes);

// What Event::NanosSince returns for the wrong fences.
absl::Status NotTimed();
absl::Status NotDoneYet();

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_DEVICE_BACKEND_H_
