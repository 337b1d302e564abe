// Ferry's C ABI: counting the host time of a framework's layer over Ferry.

#ifndef FERRY_RUNTIME_C_API_HOST_TIME_H_
#define FERRY_RUNTIME_C_API_HOST_TIME_H_

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum FerryHostWork {
  // Work on Ferry's behalf. Where these nest, the outermost gets the time.
  FERRY_HOST_BATCHES = 0,
  FERRY_HOST_READBACK = 1,
  FERRY_HOST_PACK = 2,
  FERRY_HOST_UNPACK = 3,
  FERRY_HOST_WEIGHTS = 4,
  FERRY_HOST_COPIES = 5,
  // The time of these is subtracted from the scope around them.
  FERRY_HOST_RECOMPUTE = 6,
  FERRY_HOST_DATA = 7,      // Waiting for a batch to be read.
  FERRY_HOST_CALLBACK = 8,  // The trainer's own code, which is not counted.
  // A helper thread, on which nothing is counted until the scope ends.
  FERRY_HOST_BACKGROUND = 9,
} FerryHostWork;

typedef struct FerryHostScope FerryHostScope;

// Counts the calling thread's time in `timing.host` of the statistics until the
// scope ends. Ferry's own calls count themselves, and no moment counts twice.
// Neither call blocks. A thread ends its own scopes, in reverse order.
FerryError* FerryHostScopeBegin(FerryRuntime* runtime, FerryHostWork work,
                                FerryHostScope** out);
void FerryHostScopeEnd(FerryHostScope* scope);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_HOST_TIME_H_
