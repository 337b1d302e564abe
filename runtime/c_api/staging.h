// Ferry's C ABI: batches to the device. See ferry::PinnedStaging.

#ifndef FERRY_RUNTIME_C_API_STAGING_H_
#define FERRY_RUNTIME_C_API_STAGING_H_

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct FerryFieldSpec {
  const char* name;
  FerryDType dtype;
  size_t max_elements;
} FerryFieldSpec;

// A dense, row-major field in any host memory.
typedef struct FerryHostField {
  const char* name;
  FerryDType dtype;
  const void* data;
  size_t rank;
  const int64_t* shape;
} FerryHostField;

// A fixed address for one field, such as the input of a CUDA graph.
typedef struct FerryDestination {
  const char* field;
  const FerryTensor* tensor;
} FerryDestination;

typedef struct FerryStaging FerryStaging;

// One tensor for each field, in the fields' order.
typedef struct FerryBatch FerryBatch;

// A `field_count` of 0 means the config's loader.fields, and 0 `slots` its
// loader.slots.
FerryError* FerryStagingCreate(FerryRuntime* runtime,
                               const FerryFieldSpec* fields, size_t field_count,
                               int slots, FerryStaging** out);
void FerryStagingDestroy(FerryStaging* staging);

// A field's name lives as long as `staging`. `index` is below the count.
size_t FerryStagingFieldCount(const FerryStaging* staging);
FerryFieldSpec FerryStagingField(const FerryStaging* staging, size_t index);

// Copies `fields` into the next slot and queues its upload. Work queued on
// `consumer` afterwards sees the batch. Fields land in fresh memory, except
// those named in `into`, which may be null if `into_count` is 0.
FerryError* FerryStagingUpload(FerryStaging* staging,
                               const FerryHostField* fields, size_t field_count,
                               FerryStream* consumer,
                               const FerryDestination* into, size_t into_count,
                               FerryBatch** out);

// The tensor lives as long as the batch; FerryTensorShare keeps it for longer.
// Null if `index` is not below the count.
size_t FerryBatchFieldCount(const FerryBatch* batch);
const FerryTensor* FerryBatchTensor(const FerryBatch* batch, size_t index);

// Lets a further stream read the batch.
FerryError* FerryBatchUseOn(const FerryBatch* batch, FerryStream* reader);

void FerryBatchDestroy(FerryBatch* batch);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_STAGING_H_
