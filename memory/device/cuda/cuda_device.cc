#include "ferry/memory/device/cuda/cuda_device.h"

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ferry/memory/base/counters.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/backend.h"
#include "ferry/memory/device/cuda/copy_kernels.h"
#include "ferry/memory/device/cuda/cuda_stream.h"
#include "ferry/memory/device/cuda/native.h"
#include "ferry/memory/device/device.h"

namespace ferry {
namespace {

using internal::CudaStream;

// A driver runs every toolkit of its major version of CUDA.
constexpr int kOldestDriver = CUDART_VERSION < 13000 ? 525 : 580;

int ReadNumaNode(const cudaDeviceProp& gpu) {
  std::ifstream file(
      absl::StrFormat("/sys/bus/pci/devices/%04x:%02x:%02x.0/numa_node",
                      gpu.pciDomainID, gpu.pciBusID, gpu.pciDeviceID));
  int node = -1;
  return file >> node ? node : -1;
}

// Surrounds the calls that are not plain work on a stream.
struct DriverScope {
  explicit DriverScope(int ordinal) : current(ordinal) {}
  ScopedCudaDevice current;
  ScopedRelaxedCapture relaxed;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, const cudaDeviceProp& gpu)
      : ordinal_(ordinal),
        name_(absl::StrFormat("cuda:%d (%s)", ordinal, gpu.name)),
        numa_node_(ReadNumaNode(gpu)),
        total_bytes_(gpu.totalGlobalMem),
        can_pin_(gpu.hostRegisterSupported != 0 &&
                 gpu.canUseHostPointerForRegisteredMem != 0) {}

  ~CudaDevice() override {
    if (InForkedChild()) return;
    const DriverScope scope(ordinal_);
    internal::DestroyEvents(events_);
    // The driver keeps the pool until its queued frees have run.
    if (pool_ != nullptr && cudaMemPoolDestroy(pool_) != cudaSuccess) {
      cudaGetLastError();
    }
  }

  absl::Status Start(const cudaDeviceProp& gpu) {
    const DriverScope scope(ordinal_);
    FERRY_RETURN_IF_ERROR(Check(scope.current.error(), "cudaSetDevice"));
    FERRY_RETURN_IF_ERROR(LoadKernels(gpu));
    int lowest = 0;
    FERRY_RETURN_IF_ERROR(
        Check(cudaDeviceGetStreamPriorityRange(&lowest, &highest_priority_),
              "cudaDeviceGetStreamPriorityRange"));
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = ordinal_;
    FERRY_RETURN_IF_ERROR(
        Check(cudaMemPoolCreate(&pool_, &properties), "cudaMemPoolCreate"));
    // Opportunistic reuse picks blocks by how far the device has run. A step's
    // layout then varies with the host's pace, and the pool keeps growing.
    int opportunistic = 0;
    FERRY_RETURN_IF_ERROR(
        Check(cudaMemPoolSetAttribute(pool_, cudaMemPoolReuseAllowOpportunistic,
                                      &opportunistic),
              "cudaMemPoolSetAttribute"));
    // By default a pool gives its memory back at every synchronisation.
    uint64_t threshold = std::numeric_limits<uint64_t>::max();
    return Check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold,
                                         &threshold),
                 "cudaMemPoolSetAttribute");
  }

  DeviceKind kind() const override { return DeviceKind::kCuda; }
  std::string name() const override { return name_; }
  int ordinal() const override { return ordinal_; }
  int numa_node() const override { return numa_node_; }

  absl::StatusOr<std::shared_ptr<Stream>> CreateStream(
      const StreamOptions& options) override {
    FERRY_RETURN_IF_ERROR(health());
    const DriverScope scope(ordinal_);
    FERRY_RETURN_IF_ERROR(Check(scope.current.error(), "cudaSetDevice"));
    const int priority = options.high_priority ? highest_priority_ : 0;
    cudaStream_t handle = CudaStream::TakeLasting(ordinal_, priority);
    const CudaStream::Origin origin = {priority, /*lasts=*/handle != nullptr};
    if (handle == nullptr) {
      FERRY_RETURN_IF_ERROR(Check(cudaStreamCreateWithPriority(
                                      &handle, cudaStreamNonBlocking, priority),
                                  "cudaStreamCreateWithPriority"));
    }
    std::shared_ptr<Stream> stream = std::make_shared<CudaStream>(
        shared_from_this(), events_, handle, origin, options.may_be_captured);
    streams_.FindOrAdd(handle, [&] { return stream; });
    return stream;
  }

  absl::StatusOr<std::shared_ptr<Stream>> BorrowStream(
      void* native_handle) override {
    FERRY_RETURN_IF_ERROR(health());
    auto* handle = static_cast<cudaStream_t>(native_handle);
    if (handle == cudaStreamLegacy) handle = nullptr;
    if (handle == cudaStreamPerThread) {
      return absl::InvalidArgumentError(
          "cudaStreamPerThread is another stream on each thread, and Ferry "
          "frees memory from any; pass a stream from cudaStreamCreate");
    }
    bool is_new = false;
    std::shared_ptr<Stream> stream = streams_.FindOrAdd(handle, [&] {
      is_new = true;
      return std::make_shared<CudaStream>(shared_from_this(), events_, handle,
                                          std::nullopt,
                                          /*may_be_captured=*/true);
    });
    if (is_new && handle != nullptr) FERRY_RETURN_IF_ERROR(CheckOwner(*stream));
    return stream;
  }

  absl::StatusOr<void*> Allocate(size_t size, Stream& stream) override {
    FERRY_RETURN_IF_ERROR(health());
    FERRY_RETURN_IF_ERROR(internal::CheckAllocation(*this, size, stream));
    RunDeferred();
    const auto& queue = static_cast<CudaStream&>(stream);
    const DriverScope scope(ordinal_);
    FERRY_ASSIGN_OR_RETURN(const std::optional<uint64_t> capture,
                           queue.Capture());
    if (capture && queue.native_handle() == nullptr) {
      FERRY_RETURN_IF_ERROR(stream.RefuseCapture("work on the default stream"));
    }
    void* data = nullptr;
    const cudaError_t error =
        size > total_bytes_
            ? cudaErrorMemoryAllocation
            : cudaMallocFromPoolAsync(&data, size, pool_, queue.get());
    if (error == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      // A failed allocation leaves the pool holding all of the GPU's free
      // memory.
      if (!capture) FERRY_RETURN_IF_ERROR(TrimMemory());
      return internal::OutOfDeviceMemory(
          *this, size, allocated_.value(),
          QueryMemory().value_or(DeviceMemoryInfo()).free_bytes);
    }
    FERRY_RETURN_IF_ERROR(Check(error, "cudaMallocFromPoolAsync"));
    const uint64_t peak = allocated_.peak();
    allocated_.Add(size);
    if (allocated_.peak() > peak) ObservePool();
    if (capture) {
      const internal::MutexLock lock(&mutex_);
      graph_blocks_[data] = *capture;
      has_graph_blocks_ = true;
    }
    return data;
  }

  absl::Status Free(void* data, size_t size, Stream& stream) override {
    if (InForkedChild()) return health();
    FERRY_RETURN_IF_ERROR(internal::CheckAllocation(*this, size, stream));
    RunDeferred();
    const absl::StatusOr<bool> freed = TryFree(data, size, stream);
    if (!freed.value_or(true)) {
      Defer([this, data, size, held = stream.shared_from_this()] {
        const absl::StatusOr<bool> done = TryFree(data, size, *held);
        Fail(done.status());
        return done.value_or(true);
      });
    }
    return freed.ok() ? health() : freed.status();
  }

  absl::Status TrimMemory() override {
    FERRY_RETURN_IF_ERROR(health());
    RunDeferred();
    const DriverScope scope(ordinal_);
    ObservePool();
    FERRY_RETURN_IF_ERROR(
        Check(cudaMemPoolTrimTo(pool_, 0), "cudaMemPoolTrimTo"));
    ObservePool();
    return absl::OkStatus();
  }

  absl::Status Pin(void* data, size_t size) override {
    FERRY_RETURN_IF_ERROR(health());
    if (data == nullptr || size == 0) {
      return absl::InvalidArgumentError("cannot pin an empty range");
    }
    if (!can_pin_) {
      return absl::FailedPreconditionError(absl::StrCat(
          name_,
          " cannot use registered memory at its host address, as is usual on "
          "WSL2; take the memory from the pinned pool or AllocatePinned"));
    }
    const DriverScope scope(ordinal_);
    FERRY_RETURN_IF_ERROR(Check(
        cudaHostRegister(data, size,
                         cudaHostRegisterPortable | cudaHostRegisterMapped),
        "cudaHostRegister"));
    ++driver_allocations_;
    return absl::OkStatus();
  }

  absl::Status Unpin(void* data, size_t /*size*/) override {
    return ReleasePinned(cudaHostUnregister, "cudaHostUnregister", data);
  }

  bool CanPin() const override { return can_pin_; }

  absl::StatusOr<void*> AllocatePinned(size_t size) override {
    FERRY_RETURN_IF_ERROR(health());
    if (size == 0) {
      return absl::InvalidArgumentError("a pinned allocation cannot be empty");
    }
    const DriverScope scope(ordinal_);
    void* data = nullptr;
    FERRY_RETURN_IF_ERROR(Check(
        cudaHostAlloc(&data, size, cudaHostAllocPortable | cudaHostAllocMapped),
        "cudaHostAlloc"));
    ++driver_allocations_;
    return data;
  }

  absl::Status FreePinned(void* data) override {
    return ReleasePinned(cudaFreeHost, "cudaFreeHost", data);
  }

  absl::StatusOr<MemorySpace> SpaceOf(const void* data) const override {
    FERRY_RETURN_IF_ERROR(health());
    const DriverScope scope(ordinal_);
    cudaPointerAttributes found = {};
    FERRY_RETURN_IF_ERROR(Check(cudaPointerGetAttributes(&found, data),
                                "cudaPointerGetAttributes"));
    if (found.type == cudaMemoryTypeUnregistered) return MemorySpace::kPageable;
    if (found.type == cudaMemoryTypeHost) {
      return found.devicePointer == data ? MemorySpace::kPinned
                                         : MemorySpace::kPageable;
    }
    if (found.type == cudaMemoryTypeDevice && found.device != ordinal_) {
      return absl::InvalidArgumentError(
          absl::StrCat("the memory is on cuda:", found.device, ", not on ",
                       name_, "; use one runtime for each GPU"));
    }
    return MemorySpace::kDevice;
  }

  absl::StatusOr<DeviceMemoryInfo> QueryMemory() const override {
    FERRY_RETURN_IF_ERROR(health());
    const DriverScope scope(ordinal_);
    DeviceMemoryInfo info;
    FERRY_RETURN_IF_ERROR(Check(
        cudaMemGetInfo(&info.free_bytes, &info.total_bytes), "cudaMemGetInfo"));
    return info;
  }

  absl::Status SynchronizeAll() override {
    FERRY_RETURN_IF_ERROR(health());
    for (const std::shared_ptr<Stream>& stream : streams_.LiveStreams()) {
      FERRY_RETURN_IF_ERROR(stream->RefuseCapture("synchronising the device"));
    }
    const DriverScope scope(ordinal_);
    ++synchronizations_;
    return Check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  }

  DeviceStats stats() const override {
    if (health().ok()) {
      const DriverScope scope(ordinal_);
      ObservePool();
    }
    return {.driver_allocations = driver_allocations_,
            .device_synchronizations = synchronizations_,
            .allocated_bytes = allocated_.value(),
            .peak_allocated_bytes = allocated_.peak(),
            .reserved_bytes = reserved_bytes_};
  }

 private:
  absl::Status Check(cudaError_t error, const char* what) const {
    // The cast only lets an error become sticky, which is thread-safe.
    return CudaStatus(const_cast<CudaDevice&>(*this), error, what);
  }

  // All kernels are built for the same cards, so the copy kernels stand for
  // all.
  absl::Status LoadKernels(const cudaDeviceProp& gpu) const {
    switch (const cudaError_t error = internal::LoadCopyKernels()) {
      case cudaErrorInvalidDeviceFunction:
      case cudaErrorJitCompilationDisabled:
      case cudaErrorJitCompilerNotFound:
      case cudaErrorNoKernelImageForDevice:
      case cudaErrorUnsupportedPtxVersion:
        cudaGetLastError();
        return absl::FailedPreconditionError(absl::StrFormat(
            "this build of Ferry has no kernel for %s, of compute capability "
            "%d.%d (%s); build it with --//third_party:cuda_archs=%d%d, which "
            "pip takes from FERRY_BAZEL_FLAGS",
            name_, gpu.major, gpu.minor, cudaGetErrorName(error), gpu.major,
            gpu.minor));
      default:
        return Check(error, "loading Ferry's kernels");
    }
  }

  absl::Status ReleasePinned(cudaError_t (*release)(void*), const char* what,
                             void* data) {
    if (InForkedChild()) return health();
    const DriverScope scope(ordinal_);
    // Waits on a failed device return early, so work may still be running.
    if (!health().ok() && cudaDeviceSynchronize() != cudaSuccess) {
      cudaGetLastError();
    }
    FERRY_RETURN_IF_ERROR(Check(release(data), what));
    ++synchronizations_;
    return health();
  }

  absl::Status CheckOwner(Stream& stream) const {
    // cudaStreamGetDevice is not allowed under graph capture.
    FERRY_ASSIGN_OR_RETURN(const bool capturing, stream.IsCapturing());
    if (capturing) return absl::OkStatus();
    const DriverScope scope(ordinal_);
    int owner = 0;
    const cudaError_t error = cudaStreamGetDevice(NativeStream(stream), &owner);
    if (error == cudaErrorCallRequiresNewerDriver) {
      // Drivers before 570. No event can be recorded on another GPU's stream.
      cudaGetLastError();
      absl::Status recorded = stream.Record().status();
      if (!absl::IsInvalidArgument(recorded)) return recorded;
      return absl::InvalidArgumentError(
          absl::StrCat("the stream does not belong to ", name_,
                       "; use one runtime for each GPU"));
    }
    FERRY_RETURN_IF_ERROR(Check(error, "cudaStreamGetDevice"));
    if (owner == ordinal_) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("the stream belongs to cuda:", owner, ", not to ", name_,
                     "; use one runtime for each GPU"));
  }

  // False if a capture forbids it for now.
  absl::StatusOr<bool> TryFree(void* data, size_t size, Stream& stream) {
    const auto& queue = static_cast<CudaStream&>(stream);
    const DriverScope scope(ordinal_);
    FERRY_ASSIGN_OR_RETURN(const std::optional<uint64_t> capture,
                           queue.Capture());
    std::optional<uint64_t> graph;
    if (has_graph_blocks_) {
      const internal::MutexLock lock(&mutex_);
      if (const auto it = graph_blocks_.find(data); it != graph_blocks_.end()) {
        graph = it->second;
        if (!capture || capture == graph) graph_blocks_.erase(it);
      }
      has_graph_blocks_ = !graph_blocks_.empty();
    }
    if (capture && capture != graph) return false;
    const cudaError_t error = cudaFreeAsync(data, queue.get());
    if (graph && (error == cudaErrorInvalidValue ||
                  error == cudaErrorStreamCaptureInvalidated)) {
      // The graph never ran, so the memory was never allocated.
      cudaGetLastError();
    } else {
      FERRY_RETURN_IF_ERROR(Check(error, "cudaFreeAsync"));
    }
    allocated_.Subtract(size);
    return true;
  }

  // Counts the pool's growth since the last call. It is called at each new peak
  // and before any report or trim, which misses no growth and makes no driver
  // call in a steady state.
  void ObservePool() const {
    uint64_t reserved = 0;
    const internal::MutexLock lock(&mutex_);
    if (cudaMemPoolGetAttribute(pool_, cudaMemPoolAttrReservedMemCurrent,
                                &reserved) != cudaSuccess) {
      cudaGetLastError();
    } else if (reserved_bytes_.exchange(reserved) < reserved) {
      ++driver_allocations_;
    }
  }

  const int ordinal_;
  const std::string name_;
  const int numa_node_;
  const size_t total_bytes_;
  const bool can_pin_;
  int highest_priority_ = 0;
  cudaMemPool_t pool_ = nullptr;
  internal::CudaEventPools events_;
  internal::StreamRegistry streams_;
  Gauge allocated_;
  mutable std::atomic<uint64_t> reserved_bytes_{0};
  mutable std::atomic<uint64_t> driver_allocations_{0};
  std::atomic<uint64_t> synchronizations_{0};
  std::atomic<bool> has_graph_blocks_{false};
  mutable absl::Mutex mutex_;
  // The blocks allocated under graph capture, and the id of each capture.
  std::map<void*, uint64_t> graph_blocks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<int> CudaDeviceCount() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  absl::Status status = CudaStatus(error, "looking for a GPU");
  if (error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary) {
    int driver = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess) cudaGetLastError();
    if (driver == 0 || error == cudaErrorStubLibrary) {
      return absl::NotFoundError("no NVIDIA driver is installed");
    }
    return absl::FailedPreconditionError(absl::StrFormat(
        "the NVIDIA driver supports CUDA %d.%d, but this program was built "
        "with CUDA %d.%d; install driver %d or newer, or use the host device",
        driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
        CUDART_VERSION % 1000 / 10, kOldestDriver));
  }
  if (error == cudaErrorNoDevice || (status.ok() && count == 0)) {
    return absl::NotFoundError(
        "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  if (!status.ok()) return status;
  return count;
}

absl::StatusOr<std::shared_ptr<Device>> CreateCudaDevice(int ordinal) {
  FERRY_ASSIGN_OR_RETURN(const int count, CudaDeviceCount());
  if (ordinal < 0 || ordinal >= count) {
    return absl::NotFoundError(
        absl::StrCat("there is no cuda:", ordinal,
                     "; the last visible GPU is cuda:", count - 1));
  }
  cudaDeviceProp gpu = {};
  FERRY_RETURN_IF_ERROR(CudaStatus(cudaGetDeviceProperties(&gpu, ordinal),
                                   "cudaGetDeviceProperties"));
  auto device = std::make_shared<CudaDevice>(ordinal, gpu);
  FERRY_RETURN_IF_ERROR(device->Start(gpu));
  return device;
}

}  // namespace ferry
