// Ferry's C ABI: memory buffers, rings, workspaces and flat buffers. See
// ferry::MemoryBuffer, RingMemBuffer, BufferRegistry, GlobalMemoryBuffer and
// FlatBuffer.

#ifndef FERRY_RUNTIME_C_API_BUFFERS_H_
#define FERRY_RUNTIME_C_API_BUFFERS_H_

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct FerryBufferOptions {
  const char* name;
  size_t numel;
  FerryDType dtype;
  FerrySpace space;
  size_t alignment;
  bool track_usage;
} FerryBufferOptions;

typedef struct FerryBufferStats {
  size_t numel_in_use;
  size_t high_water_bytes;
} FerryBufferStats;

typedef struct FerryBuffer FerryBuffer;
typedef struct FerryBufferView FerryBufferView;
typedef struct FerryRing FerryRing;

// A `registered` buffer or ring is kept by the runtime, under its name, and
// counts in its statistics. Those in the config are registered.
FerryError* FerryBufferCreate(FerryRuntime* runtime,
                              const FerryBufferOptions* options,
                              bool registered, FerryStream* stream,
                              FerryBuffer** out);
FerryError* FerryRingCreate(FerryRuntime* runtime,
                            const FerryBufferOptions* options,
                            size_t num_buffers, bool registered,
                            FerryStream* stream, FerryRing** out);
FerryError* FerryBufferFind(FerryRuntime* runtime, const char* name,
                            FerryBuffer** out);
FerryError* FerryRingFind(FerryRuntime* runtime, const char* name,
                          FerryRing** out);

// Unregisters a buffer or a ring.
FerryError* FerryBufferRemove(FerryRuntime* runtime, const char* name);

void FerryBufferDestroy(FerryBuffer* buffer);
void FerryRingDestroy(FerryRing* ring);

// The name lives as long as `buffer`.
FerryBufferOptions FerryBufferGetOptions(const FerryBuffer* buffer);
FerryBufferStats FerryBufferGetStats(const FerryBuffer* buffer);
FerryError* FerryBufferAverageUsage(const FerryBuffer* buffer, double* out);

// The whole buffer.
FerryTensor* FerryBufferData(const FerryBuffer* buffer);

FerryError* FerryBufferAllocate(FerryBuffer* buffer, const int64_t* shape,
                                size_t rank, FerryStream* stream,
                                FerryBufferView** out);
FerryError* FerryBufferAdd(FerryBuffer* buffer, const FerryTensor* source,
                           FerryStream* stream, FerryBufferView** out);

// The part in use. With `track_usage` it takes a sample.
FerryError* FerryBufferGetData(FerryBuffer* buffer, FerryBufferView** out);

FerryError* FerryBufferRecordStream(FerryBuffer* buffer, FerryStream* reader);
FerryError* FerryBufferReset(FerryBuffer* buffer);

// Fails if the buffer has been reset since the view was made.
FerryError* FerryBufferViewTensor(const FerryBufferView* view,
                                  FerryTensor** out);
void FerryBufferViewDestroy(FerryBufferView* view);

size_t FerryRingSize(const FerryRing* ring);
FerryError* FerryRingBuffer(const FerryRing* ring, size_t index,
                            FerryBuffer** out);

// Gives the next buffer in turn, by its index.
FerryError* FerryRingNext(FerryRing* ring, size_t* index);

// The runtime's workspaces.
FerryError* FerryWorkspaceGet(FerryRuntime* runtime, const char* name,
                              FerryDType dtype, const int64_t* shape,
                              size_t rank, FerryStream* stream,
                              FerryTensor** out);
void FerryWorkspacesSetFrozen(FerryRuntime* runtime, bool frozen);

typedef struct FerryParamSpec {
  const char* name;
  size_t rank;
  const int64_t* shape;
  bool shared_embedding;
} FerryParamSpec;

typedef struct FerryBucketOptions {
  size_t data_parallel_size;
  size_t bucket_size;  // 0 means Megatron-LM's default.
  bool use_distributed_optimizer;
  bool pad_for_bandwidth;
} FerryBucketOptions;

// Make one for the parameters and one for the gradients: the same specs and
// options give the same layout.
typedef struct FerryFlatBuffer FerryFlatBuffer;

FerryError* FerryFlatBufferCreate(FerryRuntime* runtime, FerryDType dtype,
                                  const FerryParamSpec* params, size_t count,
                                  const FerryBucketOptions* options,
                                  FerryStream* stream, FerryFlatBuffer** out);
void FerryFlatBufferDestroy(FerryFlatBuffer* flat);

FerryTensor* FerryFlatBufferData(const FerryFlatBuffer* flat);

// A parameter's view, and the bucket that it lies in.
FerryError* FerryFlatBufferView(const FerryFlatBuffer* flat, size_t param,
                                FerryTensor** out, size_t* bucket);

size_t FerryFlatBufferBucketCount(const FerryFlatBuffer* flat);
FerryError* FerryFlatBufferBucket(const FerryFlatBuffer* flat, size_t bucket,
                                  FerryTensor** out);
FerryError* FerryFlatBufferShard(const FerryFlatBuffer* flat, size_t bucket,
                                 size_t rank, FerryTensor** out);
FerryError* FerryFlatBufferZero(const FerryFlatBuffer* flat,
                                FerryStream* stream);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_BUFFERS_H_
