// Parts that every back end needs.

#ifndef FERRY_MEMORY_DEVICE_BACKEND_H_
#define FERRY_MEMORY_DEVICE_BACKEND_H_

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "ferry/memory/base/mutex.h"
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
  absl::Mutex mutex_;
  std::map<void*, std::weak_ptr<Stream>> streams_ ABSL_GUARDED_BY(mutex_);
  size_t sweep_at_ ABSL_GUARDED_BY(mutex_) = 0;
};

// The events of one device that no fence refers to. Thread-safe.
class EventPool {
 public:
  // Null if the pool is empty. `T` is the type of every event in the pool.
  template <typename T>
  std::unique_ptr<T> Take() {
    const MutexLock lock(&mutex_);
    if (idle_.empty()) return nullptr;
    std::unique_ptr<T> event(static_cast<T*>(idle_.back().release()));
    idle_.pop_back();
    return event;
  }

  // What Event::Recycle calls. In a forked child it deletes the event instead.
  void Return(const Device& device, std::unique_ptr<Event> event);

 private:
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<Event>> idle_ ABSL_GUARDED_BY(mutex_);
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
