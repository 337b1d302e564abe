#include "ferry/memory/device/cuda/cuda_stream.h"

#include <cuda_runtime_api.h>

#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/backend.h"
#include "ferry/memory/device/cuda/copy_kernels.h"
#include "ferry/memory/device/cuda/native.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/strided_copy.h"

namespace ferry::internal {
namespace {

// "Not ready" is no failure, and must not be left behind as one.
bool NotReady(cudaError_t error) {
  if (error != cudaErrorNotReady) return false;
  if (cudaPeekAtLastError() == cudaErrorNotReady) cudaGetLastError();
  return true;
}

class CudaEvent final : public Event {
 public:
  CudaEvent(const Stream& stream, uint64_t sequence, EventPool& pool,
            cudaEvent_t event, bool timed)
      : Event(stream.device().shared_from_this(), stream.id(), sequence),
        pool_(pool),
        event_(event),
        timed_(timed) {}

  // Streams that still wait for the event are not affected by its next record.
  ~CudaEvent() override {
    if (!device().InForkedChild()) pool_.Return(timed_, event_);
  }

  cudaEvent_t get() const { return event_; }
  bool known_done() const { return done_.load(std::memory_order_acquire); }

  absl::StatusOr<bool> IsDone() override {
    FERRY_RETURN_IF_ERROR(device().health());
    if (known_done()) return true;
    const ScopedCudaDevice current(device().ordinal());
    const ScopedRelaxedCapture relaxed;
    const cudaError_t error = cudaEventQuery(event_);
    if (NotReady(error)) return false;
    FERRY_RETURN_IF_ERROR(CudaStatus(device(), error, "cudaEventQuery"));
    done_.store(true, std::memory_order_release);
    return true;
  }

  absl::Status BlockUntilDone() override {
    FERRY_RETURN_IF_ERROR(device().health());
    if (known_done()) return absl::OkStatus();
    const ScopedCudaDevice current(device().ordinal());
    const ScopedRelaxedCapture relaxed;
    FERRY_RETURN_IF_ERROR(CudaStatus(device(), cudaEventSynchronize(event_),
                                     "cudaEventSynchronize"));
    done_.store(true, std::memory_order_release);
    return device().health();
  }

  absl::StatusOr<int64_t> NanosSince(const Event& start) override {
    const auto& other = static_cast<const CudaEvent&>(start);
    if (!timed_ || !other.timed_) return NotTimed();
    FERRY_RETURN_IF_ERROR(device().health());
    const ScopedCudaDevice current(device().ordinal());
    const ScopedRelaxedCapture relaxed;
    float milliseconds = 0;
    const cudaError_t error =
        cudaEventElapsedTime(&milliseconds, other.event_, event_);
    if (NotReady(error)) return NotDoneYet();
    FERRY_RETURN_IF_ERROR(CudaStatus(device(), error, "cudaEventElapsedTime"));
    return std::llround(static_cast<double>(milliseconds) * 1e6);
  }

 private:
  EventPool& pool_;
  cudaEvent_t event_;
  bool timed_;
  std::atomic<bool> done_{false};
};

}  // namespace

cudaError_t EventPool::Take(bool timed, cudaEvent_t& event) {
  {
    const std::scoped_lock lock(mutex_);
    std::vector<cudaEvent_t>& idle = idle_[timed ? 1 : 0];
    if (!idle.empty()) {
      event = idle.back();
      idle.pop_back();
      return cudaSuccess;
    }
  }
  const ScopedRelaxedCapture relaxed;
  return cudaEventCreateWithFlags(
      &event, timed ? cudaEventDefault : cudaEventDisableTiming);
}

void EventPool::Return(bool timed, cudaEvent_t event) {
  const std::scoped_lock lock(mutex_);
  idle_[timed ? 1 : 0].push_back(event);
}

void EventPool::DestroyAll() {
  for (std::vector<cudaEvent_t>& idle : idle_) {
    for (cudaEvent_t event : std::exchange(idle, {})) {
      if (cudaEventDestroy(event) != cudaSuccess) cudaGetLastError();
    }
  }
}

CudaStream::CudaStream(std::shared_ptr<Device> device, EventPool& events,
                       cudaStream_t handle, bool owned)
    : Stream(std::move(device)),
      events_(events),
      handle_(handle),
      ordinal_(this->device().ordinal()),
      owned_(owned) {}

CudaStream::~CudaStream() {
  if (!owned_ || device().InForkedChild()) return;
  const ScopedCudaDevice current(ordinal_);
  const ScopedRelaxedCapture relaxed;
  device().Fail(
      CudaStatus(device(), cudaStreamDestroy(handle_), "cudaStreamDestroy"));
}

absl::StatusOr<std::optional<uint64_t>> CudaStream::Capture() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaError_t error = cudaStreamIsCapturing(get(), &status);
  if (error == cudaSuccess && status == cudaStreamCaptureStatusNone) {
    return std::nullopt;
  }
  if (error == cudaErrorStreamCaptureImplicit) {
    cudaGetLastError();
    return 0;
  }
  unsigned long long id = 0;  // NOLINT(google-runtime-int): CUDA's type.
  if (error == cudaSuccess) {
    error = cudaStreamGetCaptureInfo(get(), &status, &id);
  }
  FERRY_RETURN_IF_ERROR(CudaStatus(device(), error, "cudaStreamIsCapturing"));
  return id;
}

absl::StatusOr<bool> CudaStream::IsCapturing() const {
  FERRY_RETURN_IF_ERROR(device().health());
  const ScopedCudaDevice current(ordinal_);
  FERRY_ASSIGN_OR_RETURN(const std::optional<uint64_t> capture, Capture());
  return capture.has_value();
}

absl::StatusOr<Fence> CudaStream::MakeFence(bool timed) {
  FERRY_RETURN_IF_ERROR(device().health());
  const ScopedCudaDevice current(ordinal_);
  FERRY_ASSIGN_OR_RETURN(const std::optional<uint64_t> capture, Capture());
  if (capture) FERRY_RETURN_IF_ERROR(RefuseCapture("recording a fence"));
  cudaEvent_t event = nullptr;
  FERRY_RETURN_IF_ERROR(
      CudaStatus(device(), events_.Take(timed, event), "cudaEventCreate"));
  std::unique_lock lock(record_mutex_);
  const cudaError_t error = cudaEventRecord(event, get());
  const uint64_t sequence = ++sequence_;
  lock.unlock();
  Fence fence(
      std::make_shared<CudaEvent>(*this, sequence, events_, event, timed));
  FERRY_RETURN_IF_ERROR(CudaStatus(device(), error, "cudaEventRecord"));
  return fence;
}

absl::Status CudaStream::WaitForEvent(Event& event) {
  if (device().InForkedChild()) return device().health();
  const ScopedCudaDevice current(ordinal_);
  FERRY_ASSIGN_OR_RETURN(const std::optional<uint64_t> capture, Capture());
  if (capture) return RefuseCapture("waiting for another stream");
  // Even on a failed device. If its context still runs, this may be all that
  // keeps the trainer's allocator from reusing memory that is being copied.
  // And even for an event that a query found done, as compute-sanitizer does
  // not count a query as an ordering.
  FERRY_RETURN_IF_ERROR(CudaStatus(
      device(),
      cudaStreamWaitEvent(get(), static_cast<const CudaEvent&>(event).get()),
      "cudaStreamWaitEvent"));
  return device().health();
}

template <typename Call>
absl::Status CudaStream::Queue(absl::string_view what, Call call) {
  // Work on the legacy stream would break the capture of a blocking stream.
  FERRY_RETURN_IF_ERROR(handle_ == nullptr
                            ? RefuseCapture("work on the default stream")
                            : device().health());
  const ScopedCudaDevice current(ordinal_);
  return CudaStatus(device(),
                    current.error() == cudaSuccess ? call() : current.error(),
                    what);
}

absl::Status CudaStream::Copy(const RawCopy& copy) {
  if (copy.size == 0) return device().health();
  return Queue("cudaMemcpyAsync", [&] {
    return cudaMemcpyAsync(copy.dst, copy.src, copy.size, cudaMemcpyDefault,
                           get());
  });
}

absl::Status CudaStream::CopyByKernel(absl::Span<const RawCopy> copies) {
  return Queue("launching a copy", [&] {
    return LaunchCopies(copies.data(), copies.size(), get());
  });
}

absl::Status CudaStream::CopyStrided(const StridedCopy& copy) {
  FERRY_ASSIGN_OR_RETURN(const StridedCopy simple, Simplify(copy));
  const size_t elements = ElementCount(simple);
  if (elements == 0) return device().health();
  return Queue("launching a strided copy",
               [&] { return LaunchStridedCopy(simple, elements, get()); });
}

absl::Status CudaStream::Fill(void* dst, uint8_t value, size_t size) {
  if (size == 0) return device().health();
  return Queue("cudaMemsetAsync",
               [&] { return cudaMemsetAsync(dst, value, size, get()); });
}

absl::Status CudaStream::LaunchHostKernel(absl::string_view name,
                                          absl::Span<const Access> /*accesses*/,
                                          std::function<void()> /*body*/) {
  return absl::UnimplementedError(
      absl::StrCat("\"", name, "\" is host code, which cannot run on ",
                   device().name(), "; launch a kernel on native_handle()"));
}

}  // namespace ferry::internal
