#ifndef FERRY_MEMORY_DEVICE_STREAM_H_
#define FERRY_MEMORY_DEVICE_STREAM_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/device/fence.h"
#include "ferry/memory/device/operations.h"

namespace ferry {

class Device;

// An ordered queue of device work. Thread-safe, and always owned by a
// shared_ptr; it keeps its device alive. Only Synchronize blocks.
//
// Memory passed to a stream is device or pinned memory, and the caller keeps it
// valid until the work has run. Under graph capture, copies, fills and kernels
// are captured. Recording and waiting fail with kFailedPrecondition and leave
// the capture intact.
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  virtual ~Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  Device& device() const { return *device_; }

  // Unique in the process, and never reused.
  uint64_t id() const { return id_; }

  // What Device::BorrowStream takes: the cudaStream_t on the `cuda` back end.
  virtual void* native_handle() const = 0;

  // A fence after all the work queued so far.
  virtual absl::StatusOr<Fence> Record() = 0;

  // The same, with a device timestamp for Fence::NanosSince.
  virtual absl::StatusOr<Fence> RecordTimed() = 0;

  // Makes work queued from now on run after the fence, all the fences, or the
  // work now queued on `other`. Waiting for nothing but this stream's own work
  // costs nothing, and is allowed under capture.
  absl::Status WaitFor(const Fence& fence, CallSite site = CallSite::current());
  absl::Status WaitFor(const FenceSet& fences,
                       CallSite site = CallSite::current());
  absl::Status WaitFor(Stream& other, CallSite site = CallSite::current());

  // Blocks the host until the work queued so far has finished.
  absl::Status Synchronize(CallSite site = CallSite::current());

  // Copies with a copy engine, which serves one stream at a time.
  virtual absl::Status Copy(const RawCopy& copy) = 0;

  // Copies with a kernel, so that busy copy engines cannot delay it. One launch
  // takes up to 128 copies, which run in no particular order.
  virtual absl::Status CopyByKernel(absl::Span<const RawCopy> copies) = 0;

  // Copies between two layouts with a kernel.
  virtual absl::Status CopyStrided(const StridedCopy& copy) = 0;

  virtual absl::Status Fill(void* dst, uint8_t value, size_t size) = 0;

  // Queues `body` as a kernel of the `host` and `sim` back ends, where device
  // memory is addressable. It touches only `accesses`, does not call Ferry, and
  // runs once for each replay if captured. kUnimplemented on `cuda`, where
  // kernels are launched on native_handle().
  virtual absl::Status LaunchHostKernel(absl::string_view name,
                                        absl::Span<const Access> accesses,
                                        std::function<void()> body) = 0;

  // Tells `sim` of an access at this point of the stream that moves no bytes,
  // such as a buffer's reuse. Other back ends have nothing to check.
  virtual absl::Status NoteAccess(absl::string_view name, const Access& access);

  virtual absl::StatusOr<bool> IsCapturing() const = 0;

  // Under graph capture, a kFailedPrecondition that names `what`.
  absl::Status RefuseCapture(absl::string_view what) const;

 protected:
  explicit Stream(std::shared_ptr<Device> device);

 private:
  friend class Fence;

  // `event` comes from another stream of the same kind of device.
  virtual absl::Status WaitForEvent(Event& event) = 0;

  std::shared_ptr<Device> device_;
  uint64_t id_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_DEVICE_STREAM_H_
