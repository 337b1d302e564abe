// Ferry's C ABI: optimizer state in pinned memory. See ferry::OptimizerState.

#ifndef FERRY_RUNTIME_C_API_OPTIMIZER_STATE_H_
#define FERRY_RUNTIME_C_API_OPTIMIZER_STATE_H_

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct FerryOptimizerState FerryOptimizerState;

// `device_budget` is a size such as "2GiB", or null for the default.
FerryError* FerryOptimizerStateCreate(FerryRuntime* runtime,
                                      size_t expected_bytes,
                                      const char* device_budget,
                                      FerryOptimizerState** out);
void FerryOptimizerStateDestroy(FerryOptimizerState* state);

size_t FerryOptimizerStateDeviceBytes(const FerryOptimizerState* state);

FerryError* FerryOptimizerStateAdd(FerryOptimizerState* state, size_t size,
                                   FerryDType dtype, size_t* group);
FerryError* FerryOptimizerStateRemove(FerryOptimizerState* state, size_t group);

// `bytes` is valid during the call.
typedef FerryError* (*FerryOptimizerKernel)(void* context, size_t group,
                                            const FerryTensor* bytes);
FerryError* FerryOptimizerStateUpdate(FerryOptimizerState* state,
                                      const size_t* groups, size_t count,
                                      FerryStream* stream,
                                      FerryOptimizerKernel kernel,
                                      void* context);

FerryError* FerryOptimizerStateRead(FerryOptimizerState* state,
                                    const size_t* groups, size_t count,
                                    FerryStream* stream,
                                    FerryOptimizerKernel kernel, void* context);
FerryError* FerryOptimizerStatePrefetch(FerryOptimizerState* state,
                                        const size_t* groups, size_t count,
                                        FerryStream* stream);
// Returns how many there are, and gives the first `capacity` of them.
size_t FerryOptimizerStateInWindow(const FerryOptimizerState* state,
                                   size_t* groups, size_t capacity);
FerryError* FerryOptimizerStateClear(FerryOptimizerState* state, size_t group);

FerryError* FerryOptimizerStateHost(FerryOptimizerState* state, size_t group,
                                    FerryTensor** out);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_OPTIMIZER_STATE_H_
