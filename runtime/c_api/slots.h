// Ferry's C ABI: batches filled in place. See ferry::PinnedStaging::Slot.

#ifndef FERRY_RUNTIME_C_API_SLOTS_H_
#define FERRY_RUNTIME_C_API_SLOTS_H_

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/staging.h"
#include "ferry/runtime/c_api/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// A pinned slot on loan. Destroying it unsubmitted gives it back.
typedef struct FerrySlot FerrySlot;

// Blocks while the next slot's last upload is in flight, for at most `timeout`.
FerryError* FerryStagingAcquire(FerryStaging* staging, int64_t timeout,
                                FerrySlot** out);
void FerrySlotDestroy(FerrySlot* slot);

// Gives a field its shape for this batch, and the memory to write it to before
// the slot is submitted.
FerryError* FerrySlotResize(FerrySlot* slot, const char* field,
                            FerryDType dtype, const int64_t* shape, size_t rank,
                            void** out);

// The host copy, as the fields are shaped now. It stays readable for as long as
// it or any of its tensors is held.
FerryBatch* FerrySlotHost(const FerrySlot* slot);

// Queues the slot's upload; `into` is as for FerryStagingUpload. The slot
// cannot be used again, but still has to be destroyed.
FerryError* FerryStagingSubmit(FerryStaging* staging, FerrySlot* slot,
                               FerryStream* consumer,
                               const FerryDestination* into, size_t into_count,
                               FerryBatch** out);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_SLOTS_H_
