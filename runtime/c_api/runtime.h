// Ferry's C ABI: the runtime and its streams. See ferry::Runtime and
// ferry::Stream.

#ifndef FERRY_RUNTIME_C_API_RUNTIME_H_
#define FERRY_RUNTIME_C_API_RUNTIME_H_

#include "ferry/runtime/c_api/base.h"

#ifdef __cplusplus
extern "C" {
#endif

// Keeps something of the caller's alive. Either function may be null. They run
// on any thread, and must not call Ferry's components.
typedef struct FerryOwner {
  void* context;
  // Called once, when Ferry no longer needs the object.
  void (*release)(void* context);
  // For memory: whether something besides this owner keeps it allocated, so
  // that moving it off the device would free nothing.
  bool (*held_elsewhere)(void* context);
} FerryOwner;

// The trainer's own device allocator.
typedef struct FerryAllocator {
  void* context;
  // Gives `size` bytes, aligned to at least 16, for work queued on `stream` (a
  // cudaStream_t), and an owner that frees them in that stream's order. With no
  // room, it returns FERRY_RESOURCE_EXHAUSTED. It runs on any thread.
  FerryError* (*allocate)(void* context, size_t size, void* stream, void** data,
                          FerryOwner* owner);
  // Called once, after the last allocation or when creation fails. May be null.
  void (*release)(void* context);
} FerryAllocator;

typedef struct FerryRuntime FerryRuntime;

// `config` is a ferry.RuntimeConfig as text, JSON or binary, and may be empty.
// `device` is "auto", "cuda", "cuda:N" or "host". A null `allocator` means the
// device's own pool.
FerryError* FerryRuntimeCreate(const char* config, size_t config_size,
                               const char* device,
                               const FerryAllocator* allocator,
                               FerryRuntime** out);
FerryError* FerryRuntimeCreateFromFile(const char* path, const char* device,
                                       const FerryAllocator* allocator,
                                       FerryRuntime** out);

// Checks a config, or with `is_path` the file of that name, and gives the
// fields that it sets as JSON, for a caller that adds its own. Since ABI 1.1.
FerryError* FerryConfigToJson(const char* config, size_t config_size,
                              bool is_path, FerryString** out);

// Whatever was made from the runtime may outlive it.
void FerryRuntimeDestroy(FerryRuntime* runtime);

// "cuda:0 (NVIDIA H200)" or "host".
FerryString* FerryRuntimeDeviceName(const FerryRuntime* runtime);

// A ferry.RuntimeStats as JSON.
FerryString* FerryRuntimeStatsJson(const FerryRuntime* runtime);

// One line for a training log.
FerryString* FerryRuntimeSummary(const FerryRuntime* runtime);

// What to change, one line for each thing and the most valuable first.
FerryString* FerryRuntimeAdvice(const FerryRuntime* runtime);

void FerryRuntimeResetPeaks(FerryRuntime* runtime);

// An empty `path` means the one in the config's `trace` section.
FerryError* FerryRuntimeWriteTrace(FerryRuntime* runtime, const char* path);
FerryError* FerryRuntimeWriteProfile(FerryRuntime* runtime, const char* path);

// Writes whichever of the two the config has a path for, as destroying the
// runtime does. For a process that may end without destroying it.
FerryError* FerryRuntimeFlush(FerryRuntime* runtime);

// Returns unused pinned and pooled memory to the system. Stalls the device.
FerryError* FerryRuntimeTrim(FerryRuntime* runtime);

typedef struct FerryStream FerryStream;

FerryError* FerryStreamCreate(FerryRuntime* runtime, FerryStream** out);

// Wraps the caller's cudaStream_t; null is the legacy default stream. It must
// outlive the handle and every tensor allocated on it.
FerryError* FerryStreamBorrow(FerryRuntime* runtime, void* native_handle,
                              FerryStream** out);
void FerryStreamDestroy(FerryStream* stream);

// The cudaStream_t, for launching kernels.
void* FerryStreamNativeHandle(const FerryStream* stream);

// Makes work queued on `stream` from now on run after that now on `other`.
FerryError* FerryStreamWait(FerryStream* stream, FerryStream* other);

// Blocks until the work queued so far has finished.
FerryError* FerryStreamSynchronize(FerryStream* stream);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_RUNTIME_H_
