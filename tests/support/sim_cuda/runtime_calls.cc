// The CUDA runtime's calls on a SimHost, with the rules of the CUDA programming
// guide for several devices. The linker puts each __wrap_f in the place of f.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/device/device.h"
#include "ferry/tests/support/sim_cuda/sim_host.h"
#include "ferry/tests/support/status_matchers.h"

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier)

struct CUevent_st {
  int gpu;
  ferry::Fence fence;
};

struct CUmemPoolHandle_st {
  int gpu;
};

namespace ferry::testing {
namespace {

SimHost& Host() { return SimHost::Get(); }

struct Block {
  size_t size = 0;
  bool registered = false;
};

// The device and pinned blocks, since CUDA frees them without their sizes.
class Blocks {
 public:
  void Add(void* data, Block block) {
    const internal::MutexLock lock(&mutex_);
    blocks_[data] = block;
  }

  Block Take(void* data) {
    const internal::MutexLock lock(&mutex_);
    const auto node = blocks_.extract(data);
    return node.empty() ? Block() : node.mapped();
  }

  // `data` lies within a block.
  bool IsRegistered(const void* data) {
    const internal::MutexLock lock(&mutex_);
    return (--blocks_.upper_bound(data))->second.registered;
  }

 private:
  absl::Mutex mutex_;
  std::map<const void*, Block> blocks_ ABSL_GUARDED_BY(mutex_);
};

Blocks& AllBlocks() {
  static auto* const blocks = new Blocks;
  return *blocks;
}

// All pinned memory is portable under unified addressing.
cudaError_t Pin(void* data, Block block) {
  Host().UseCurrentGpu();
  for (int i = 0; i < SimHost::kGpus; ++i) {
    const absl::Status status = Host().gpu(i).Pin(data, block.size);
    if (!status.ok()) return SimHost::Return(status);
  }
  AllBlocks().Add(data, block);
  return cudaSuccess;
}

cudaError_t Unpin(void* data, bool registered) {
  Host().UseCurrentGpu();
  const Block block = AllBlocks().Take(data);
  if (block.size == 0 || block.registered != registered) {
    return SimHost::Return(cudaErrorInvalidValue);
  }
  absl::Status status;
  for (int i = 0; i < SimHost::kGpus; ++i) {
    status.Update(Host().gpu(i).Unpin(data, block.size));
  }
  return SimHost::Return(status);
}

// A context's handle is an element of this array.
char contexts[SimHost::kGpus];  // NOLINT(*-avoid-c-arrays)

int GetContext(void** context) {
  const std::optional<int> gpu = SimHost::BoundGpu();
  *context = gpu.has_value() ? &contexts[*gpu] : nullptr;
  return 0;
}

int SetContext(void* context) {
  SimHost::Bind(
      context == nullptr
          ? std::nullopt
          : std::optional<int>(static_cast<char*>(context) - contexts));
  return 0;
}

}  // namespace

// The headers rename some calls with macros, which the second step expands.
#define FERRY_PASTE(a, b) a##b
#define FERRY_WRAP(call) extern "C" cudaError_t FERRY_PASTE(__wrap_, call)

// Calls that need no context.

FERRY_WRAP(cudaGetLastError)() {
  return std::exchange(SimHost::LastError(), cudaSuccess);
}

FERRY_WRAP(cudaPeekAtLastError)() { return SimHost::LastError(); }

FERRY_WRAP(cudaDriverGetVersion)(int* version) {
  *version = Host().options().driver_version;
  return cudaSuccess;
}

FERRY_WRAP(cudaGetDeviceCount)(int* count) {
  if (Host().options().driver_version / 1000 < CUDART_VERSION / 1000) {
    return SimHost::Return(cudaErrorInsufficientDriver);
  }
  *count = SimHost::kGpus;
  return cudaSuccess;
}

FERRY_WRAP(cudaGetDeviceProperties)(cudaDeviceProp* gpu, int ordinal) {
  const SimHostOptions& options = Host().options();
  *gpu = {.name = "Simulated"};
  gpu->totalGlobalMem =
      ValueOrDie(Host().gpu(ordinal).QueryMemory()).total_bytes;
  gpu->major = options.compute_capability / 10;
  gpu->minor = options.compute_capability % 10;
  gpu->hostRegisterSupported = 1;
  gpu->canUseHostPointerForRegisteredMem =
      options.maps_registered_memory_in_place ? 1 : 0;
  return cudaSuccess;
}

FERRY_WRAP(cudaGetDriverEntryPointByVersion)
(const char* name, void** function, unsigned, uint64_t, void*) {
  const absl::string_view wanted = name;
  *function = wanted == "cuCtxGetCurrent" ? reinterpret_cast<void*>(GetContext)
              : wanted == "cuCtxSetCurrent"
                  ? reinterpret_cast<void*>(SetContext)
                  : nullptr;
  return cudaSuccess;
}

FERRY_WRAP(cudaGetDevice)(int* gpu) {
  *gpu = SimHost::CurrentGpu();
  return cudaSuccess;
}

// The current device.

FERRY_WRAP(cudaSetDevice)(int gpu) {
  Host().SetCurrentGpu(gpu);
  return cudaSuccess;
}

FERRY_WRAP(cudaThreadExchangeStreamCaptureMode)(cudaStreamCaptureMode*) {
  Host().UseCurrentGpu();
  return cudaSuccess;
}

FERRY_WRAP(cudaDeviceGetStreamPriorityRange)(int* lowest, int* highest) {
  Host().UseCurrentGpu();
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

FERRY_WRAP(cudaDeviceSynchronize)() {
  return SimHost::Return(Host().gpu(Host().UseCurrentGpu()).SynchronizeAll());
}

FERRY_WRAP(cudaMemGetInfo)(size_t* free, size_t* total) {
  const DeviceMemoryInfo info =
      ValueOrDie(Host().gpu(Host().UseCurrentGpu()).QueryMemory());
  *free = info.free_bytes;
  *total = info.total_bytes;
  return cudaSuccess;
}

// Streams.

FERRY_WRAP(cudaStreamCreateWithPriority)(cudaStream_t* stream, unsigned, int) {
  const int gpu = Host().UseCurrentGpu();
  *stream = new CUstream_st{gpu, ValueOrDie(Host().gpu(gpu).CreateStream())};
  return cudaSuccess;
}

FERRY_WRAP(cudaStreamDestroy)(cudaStream_t stream) {
  Host().UseCurrentGpu();
  delete stream;
  return cudaSuccess;
}

FERRY_WRAP(cudaStreamGetDevice)(cudaStream_t stream, int* gpu) {
  if (!Host().options().has_stream_get_device) {
    return SimHost::Return(cudaErrorCallRequiresNewerDriver);
  }
  *gpu = Host().Resolve(stream).gpu;
  return cudaSuccess;
}

FERRY_WRAP(cudaStreamIsCapturing)
(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = ValueOrDie(Host().Resolve(stream).stream->IsCapturing())
                ? cudaStreamCaptureStatusActive
                : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

// Captures are told apart only by their streams.
FERRY_WRAP(cudaStreamGetCaptureInfo)
(cudaStream_t stream, cudaStreamCaptureStatus*, uint64_t* id) {
  *id = Host().Resolve(stream).stream->id();
  return cudaSuccess;
}

FERRY_WRAP(cudaStreamWaitEvent)
(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const CUstream_st& waiter = Host().Resolve(stream);
  // Each GPU has vector clocks of its own, so the host waits between two.
  return SimHost::Return(waiter.gpu == event->gpu
                             ? waiter.stream->WaitFor(event->fence)
                             : event->fence.Synchronize());
}

// Events.

FERRY_WRAP(cudaEventCreateWithFlags)(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st{Host().UseCurrentGpu()};
  return cudaSuccess;
}

FERRY_WRAP(cudaEventDestroy)(cudaEvent_t event) {
  Host().UseCurrentGpu();
  delete event;
  return cudaSuccess;
}

FERRY_WRAP(cudaEventRecord)(cudaEvent_t event, cudaStream_t stream) {
  const CUstream_st& queue = Host().Resolve(stream);
  if (queue.gpu != event->gpu) {
    return SimHost::Return(cudaErrorInvalidResourceHandle);
  }
  const absl::StatusOr<Fence> fence = queue.stream->RecordTimed();
  event->fence = fence.value_or(Fence());
  return SimHost::Return(fence.status());
}

FERRY_WRAP(cudaEventQuery)(cudaEvent_t event) {
  Host().UseCurrentGpu();
  return ValueOrDie(event->fence.IsDone()) ? cudaSuccess : cudaErrorNotReady;
}

FERRY_WRAP(cudaEventSynchronize)(cudaEvent_t event) {
  Host().UseCurrentGpu();
  return SimHost::Return(event->fence.Synchronize());
}

FERRY_WRAP(cudaEventElapsedTime)
(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  Host().UseCurrentGpu();
  if (start->gpu != end->gpu) {
    return SimHost::Return(cudaErrorInvalidResourceHandle);
  }
  const absl::StatusOr<int64_t> nanos = end->fence.NanosSince(start->fence);
  if (!nanos.ok()) return cudaErrorNotReady;
  *milliseconds = static_cast<float>(*nanos) * 1e-6F;
  return cudaSuccess;
}

// Device memory. Peer access is off, so a GPU can touch no other's.

FERRY_WRAP(cudaMemPoolCreate)
(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  Host().UseCurrentGpu();
  *pool = new CUmemPoolHandle_st{properties->location.id};
  return cudaSuccess;
}

FERRY_WRAP(cudaMemPoolDestroy)(cudaMemPool_t pool) {
  Host().UseCurrentGpu();
  delete pool;
  return cudaSuccess;
}

FERRY_WRAP(cudaMemPoolSetAttribute)(cudaMemPool_t, cudaMemPoolAttr, void*) {
  Host().UseCurrentGpu();
  return cudaSuccess;
}

FERRY_WRAP(cudaMemPoolGetAttribute)
(cudaMemPool_t pool, cudaMemPoolAttr, uint64_t* reserved) {
  Host().UseCurrentGpu();
  *reserved = Host().gpu(pool->gpu).stats().reserved_bytes;
  return cudaSuccess;
}

FERRY_WRAP(cudaMemPoolTrimTo)(cudaMemPool_t pool, size_t) {
  Host().UseCurrentGpu();
  return SimHost::Return(Host().gpu(pool->gpu).TrimMemory());
}

FERRY_WRAP(cudaMallocFromPoolAsync)
(void** data, size_t size, cudaMemPool_t pool, cudaStream_t stream) {
  const absl::StatusOr<void*> block =
      Host().gpu(pool->gpu).Allocate(size, *Host().Resolve(stream).stream);
  if (block.ok()) AllBlocks().Add(*data = *block, {size});
  return SimHost::Return(block.status());
}

FERRY_WRAP(cudaFreeAsync)(void* data, cudaStream_t stream) {
  Stream& queue = *Host().Resolve(stream).stream;
  return SimHost::Return(
      queue.device().Free(data, AllBlocks().Take(data).size, queue));
}

FERRY_WRAP(cudaMemcpyAsync)
(void* dst, const void* src, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  return SimHost::Return(Host().Resolve(stream).stream->Copy({dst, src, size}));
}

FERRY_WRAP(cudaMemsetAsync)
(void* dst, int value, size_t size, cudaStream_t stream) {
  return SimHost::Return(Host().Resolve(stream).stream->Fill(
      dst, static_cast<uint8_t>(value), size));
}

// Host memory.

FERRY_WRAP(cudaHostRegister)(void* data, size_t size, unsigned) {
  return Pin(data, {.size = size, .registered = true});
}

FERRY_WRAP(cudaHostUnregister)(void* data) {
  return Unpin(data, /*registered=*/true);
}

FERRY_WRAP(cudaHostAlloc)(void** data, size_t size, unsigned) {
  if (posix_memalign(data, 512, size) != 0) {
    return SimHost::Return(cudaErrorMemoryAllocation);
  }
  const cudaError_t error = Pin(*data, {size});
  if (error != cudaSuccess) std::free(*data);
  return error;
}

FERRY_WRAP(cudaFreeHost)(void* data) {
  const cudaError_t error = Unpin(data, /*registered=*/false);
  if (error == cudaSuccess) std::free(data);
  return error;
}

FERRY_WRAP(cudaPointerGetAttributes)
(cudaPointerAttributes* found, void* data) {
  Host().UseCurrentGpu();
  *found = {.type = cudaMemoryTypeUnregistered};
  for (int i = 0; i < SimHost::kGpus; ++i) {
    const MemorySpace space = ValueOrDie(Host().gpu(i).SpaceOf(data));
    if (space == MemorySpace::kDevice) {
      *found = {cudaMemoryTypeDevice, i, data};
    } else if (space == MemorySpace::kPinned) {
      const bool in_place = Host().options().maps_registered_memory_in_place ||
                            !AllBlocks().IsRegistered(data);
      *found = {cudaMemoryTypeHost, i, in_place ? data : nullptr, data};
    }
  }
  return cudaSuccess;
}

}  // namespace ferry::testing

// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
