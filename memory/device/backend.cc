#include "ferry/memory/device/backend.h"

#include <cstddef>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/device/device.h"

namespace ferry::internal {

std::shared_ptr<Stream> StreamRegistry::FindOrAdd(
    void* handle, absl::FunctionRef<std::shared_ptr<Stream>()> make) {
  const MutexLock lock(&mutex_);
  std::weak_ptr<Stream>& entry = streams_[handle];
  std::shared_ptr<Stream> stream = entry.lock();
  if (stream != nullptr) return stream;
  stream = make();
  entry = stream;
  if (streams_.size() > sweep_at_) {
    std::erase_if(streams_, [](const auto& e) { return e.second.expired(); });
    sweep_at_ = 2 * streams_.size();
  }
  return stream;
}

std::vector<std::shared_ptr<Stream>> StreamRegistry::LiveStreams() {
  std::vector<std::shared_ptr<Stream>> live;
  const MutexLock lock(&mutex_);
  for (const auto& [handle, entry] : streams_) {
    if (auto stream = entry.lock()) live.push_back(std::move(stream));
  }
  return live;
}

void EventPool::Return(const Device& device, std::unique_ptr<Event> event) {
  if (device.InForkedChild()) return;
  const MutexLock lock(&mutex_);
  idle_.push_back(std::move(event));
}

absl::Status CheckAllocation(const Device& device, size_t size,
                             const Stream& stream) {
  if (&stream.device() != &device) {
    return absl::InvalidArgumentError(
        absl::StrCat("the stream belongs to another Device (",
                     stream.device().name(), ") than the memory (",
                     device.name(), "); create or borrow it from this one"));
  }
  if (size == 0) {
    return absl::InvalidArgumentError("a device allocation cannot be empty");
  }
  if (size > kMaxBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", size,
                                                     " bytes; the most is ",
                                                     FormatBytes(kMaxBytes)));
  }
  return absl::OkStatus();
}

absl::Status OutOfDeviceMemory(const Device& device, size_t size,
                               size_t allocated_bytes, size_t free_bytes) {
  return absl::ResourceExhaustedError(absl::StrCat(
      device.name(), " is out of memory: ", FormatBytes(size), " wanted, ",
      FormatBytes(free_bytes), " free, ", FormatBytes(allocated_bytes),
      " allocated through Ferry; lower a device budget or the batch size"));
}

absl::Status NotTimed() {
  return absl::InvalidArgumentError(
      "only fences from Stream::RecordTimed can be timed");
}

absl::Status NotDoneYet() {
  return absl::FailedPreconditionError(
      "two fences can be timed only once both are done");
}

}  // namespace ferry::internal
