#include "ferry/memory/device/cuda/cuda_stream.h"

#include <cuda_runtime_api.h>

#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/backend.h"
#include "ferry/memory/device/cuda/copy_kernels.h"
#include "ferry/memory/device/cuda/lasting_streams.h"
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
  CudaEvent(EventPool& pool, cudaEvent_t event, bool timed)
      : pool_(pool), event_(event), timed_(timed) {}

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
  // Streams that still wait for the event are not affected by its next record.
  void Recycle(const Device& device) override {
    done_.store(false, std::memory_order_relaxed);
    pool_.Return(device, std::unique_ptr<Event>(this));
  }

  EventPool& pool_;
  cudaEvent_t event_;
  bool timed_;
  std::atomic<bool> done_{false};
};

}  // namespace

void DestroyEvents(CudaEventPools& pools) {
  for (EventPool& pool : pools) {
    while (const std::unique_ptr<CudaEvent> event = pool.Take<CudaEvent>()) {
      if (cudaEventDestroy(event->get()) != cudaSuccess) cudaGetLastError();
    }
  }
}

namespace {

// The handles that lasting streams have left behind, by GPU and priority.
struct SpareStreams {
  static SpareStreams& Get() {
    static auto* const spare = new SpareStreams;
    return *spare;
  }

  absl::Mutex mutex;
  std::multimap<std::pair<int, int>, cudaStream_t> handles
      ABSL_GUARDED_BY(mutex);
};

}  // namespace

void MakeLasting(Stream& stream) {
  static_cast<CudaStream&>(stream).MakeLasting();
}

cudaStream_t CudaStream::TakeLasting(int ordinal, int priority) {
  SpareStreams& spare = SpareStreams::Get();
  const MutexLock lock(&spare.mutex);
  const auto node = spare.handles.extract({ordinal, priority});
  return node.empty() ? nullptr : node.mapped();
}

CudaStream::CudaStream(std::shared_ptr<Device> device, CudaEventPools& events,
                       cudaStream_t handle, std::optional<Origin> origin,
                       bool may_be_captured)
    : CapturableStream(std::move(device)),
      events_(events),
      handle_(handle),
      ordinal_(this->device().ordinal()),
      origin_(origin),
      may_be_captured_(may_be_captured) {}

CudaStream::~CudaStream() {
  if (!origin_ || device().InForkedChild()) return;
  if (lasts_ || origin_->lasts) {
    SpareStreams& spare = SpareStreams::Get();
    const MutexLock lock(&spare.mutex);
    spare.handles.emplace(std::pair(ordinal_, origin_->priority), handle_);
    return;
  }
  const ScopedCudaDevice current(ordinal_);
  const ScopedRelaxedCapture relaxed;
  device().Fail(
      CudaStatus(device(), cudaStreamDestroy(handle_), "cudaStreamDestroy"));
}

absl::StatusOr<std::optional<uint64_t>> CudaStream::Capture() const {
  if (!may_be_captured_) return std::nullopt;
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
  EventPool& pool = events_[timed ? 1 : 0];
  std::unique_ptr<CudaEvent> event = pool.Take<CudaEvent>();
  if (event == nullptr) {
    const ScopedRelaxedCapture relaxed;
    cudaEvent_t created = nullptr;
    FERRY_RETURN_IF_ERROR(CudaStatus(
        device(),
        cudaEventCreateWithFlags(
            &created, timed ? cudaEventDefault : cudaEventDisableTiming),
        "cudaEventCreate"));
    event = std::make_unique<CudaEvent>(pool, created, timed);
  }
  cudaError_t error = cudaSuccess;
  uint64_t sequence = 0;
  {
    const MutexLock lock(&mutex_);
    error = cudaEventRecord(event->get(), get());
    sequence = ++sequence_;
  }
  // If the record failed, dropping the fence returns the event to its pool.
  Fence fence(std::move(event), *this, sequence);
  FERRY_RETURN_IF_ERROR(CudaStatus(device(), error, "cudaEventRecord"));
  return fence;
}

cudaError_t CudaStream::WaitOnce(const Event& event) {
  const MutexLock lock(&mutex_);
  Awaited& latest = awaited_[event.stream_id() % awaited_.size()];
  if (latest.stream_id == event.stream_id() &&
      latest.sequence >= event.sequence()) {
    return cudaSuccess;
  }
  const cudaError_t error =
      cudaStreamWaitEvent(get(), static_cast<const CudaEvent&>(event).get());
  if (error == cudaSuccess) latest = {event.stream_id(), event.sequence()};
  return error;
}

absl::Status CudaStream::WaitForEvent(Event& event) {
  if (device().InForkedChild()) return device().health();
  const ScopedCudaDevice current(ordinal_);
  FERRY_ASSIGN_OR_RETURN(const std::optional<uint64_t> capture, Capture());
  if (capture) return RefuseCapture("waiting for another stream");
  // The wait is queued even on a failed device: if its context still runs, this
  // may be all that keeps the trainer's allocator from reusing memory that is
  // being copied. It is also queued for an event that a query found done,
  // because compute-sanitizer does not count a query as an ordering.
  FERRY_RETURN_IF_ERROR(
      CudaStatus(device(), WaitOnce(event), "cudaStreamWaitEvent"));
  return device().health();
}

template <typename Call>
absl::Status CudaStream::Queue(absl::string_view what, Call call) {
  FERRY_RETURN_IF_ERROR(device().health());
  const ScopedCudaDevice current(ordinal_);
  // Work on the legacy stream would break the capture of a blocking stream.
  if (handle_ == nullptr) {
    FERRY_ASSIGN_OR_RETURN(const std::optional<uint64_t> capture, Capture());
    if (capture)
      FERRY_RETURN_IF_ERROR(RefuseCapture("work on the default stream"));
  }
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
