// Ferry's C ABI: values to the host. See ferry::FutureTensors and
// ferry::DelayedDeviceHostHandler.

#ifndef FERRY_RUNTIME_C_API_READBACK_H_
#define FERRY_RUNTIME_C_API_READBACK_H_

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// What is read back together.
typedef struct FerryValues {
  const FerryTensor* const* tensors;
  size_t count;
  // Anything of the caller's that belongs with them; zeroed if there is
  // nothing. It is released with the result, or at once if the call fails.
  FerryOwner payload;
} FerryValues;

// Values that have arrived: dense tensors in pinned memory, in the same order.
typedef struct FerryResult FerryResult;

// The tensor lives as long as the result; FerryTensorShare keeps it for longer.
// Null if `index` is not below the count.
size_t FerryResultTensorCount(const FerryResult* result);
const FerryTensor* FerryResultTensor(const FerryResult* result, size_t index);

// The payload's context, or null.
void* FerryResultPayload(const FerryResult* result);

// The step's tag; 0 for a future's result.
int64_t FerryResultTag(const FerryResult* result);

void FerryResultDestroy(FerryResult* result);

typedef struct FerryFuture FerryFuture;

// Takes a snapshot of the tensors at this point of `stream`.
FerryError* FerryFutureCreate(FerryRuntime* runtime, const FerryValues* values,
                              FerryStream* stream, FerryFuture** out);
FerryError* FerryFutureIsReady(const FerryFuture* future, bool* out);

// Blocks. It succeeds once.
FerryError* FerryFutureWait(FerryFuture* future, int64_t timeout,
                            FerryResult** out);
void FerryFutureDestroy(FerryFuture* future);

typedef struct FerryReadback FerryReadback;

// A negative `lag` means the config's readback.lag.
FerryError* FerryReadbackCreate(FerryRuntime* runtime, int lag,
                                FerryReadback** out);
void FerryReadbackDestroy(FerryReadback* readback);
int FerryReadbackLag(const FerryReadback* readback);

// Ends a step and stages `values`, which may be empty. A null `tag` means the
// number of earlier steps.
FerryError* FerryReadbackStage(FerryReadback* readback,
                               const FerryValues* values, FerryStream* stream,
                               const int64_t* tag);

// Each gives the oldest result, or null. TakeDue gives it if the lag makes it
// due before the next stage, and blocks until it arrives. Poll gives it if it
// has arrived. Wait gives it if there is one, and blocks until it arrives.
FerryError* FerryReadbackTakeDue(FerryReadback* readback, FerryResult** out);
FerryError* FerryReadbackPoll(FerryReadback* readback, FerryResult** out);
FerryError* FerryReadbackWait(FerryReadback* readback, int64_t timeout,
                              FerryResult** out);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_READBACK_H_
