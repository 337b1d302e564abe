#include "ferry/runtime/c_api/slots.h"

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/types/span.h"
#include "ferry/loader/pinned_staging.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/c_api/staging_handles.h"

FerryError* FerryStagingAcquire(FerryStaging* staging, int64_t timeout,
                                FerrySlot** out) {
  ferry::PinnedStaging& ring = *staging->staging;
  return ferry::c_api::ToHandle(
      timeout < 0 ? ring.Acquire()
                  : ring.Acquire(std::chrono::nanoseconds(timeout)),
      out);
}

void FerrySlotDestroy(FerrySlot* slot) { delete slot; }

FerryError* FerrySlotResize(FerrySlot* slot, const char* field,
                            FerryDType dtype, const int64_t* shape, size_t rank,
                            void** out) {
  FERRY_C_ASSIGN_OR_RETURN(const ferry::DType type,
                           ferry::c_api::ToDType(dtype));
  FERRY_C_ASSIGN_OR_RETURN(
      *out, slot->slot.Resize(field, type, absl::MakeConstSpan(shape, rank)));
  return nullptr;
}

FerryBatch* FerrySlotHost(const FerrySlot* slot) {
  FerryBatch* batch = nullptr;
  ferry::c_api::ToBatch(slot->slot.host(), &batch);
  return batch;
}

FerryError* FerryStagingSubmit(FerryStaging* staging, FerrySlot* slot,
                               FerryStream* consumer,
                               const FerryDestination* into, size_t into_count,
                               FerryBatch** out) {
  return ferry::c_api::ToBatch(
      staging->staging->Submit(std::move(slot->slot), *consumer->stream,
                               ferry::c_api::ToDestinations(into, into_count)),
      out);
}
