// What the handle of slots.h is. Private.

#ifndef FERRY_RUNTIME_C_API_SLOT_HANDLES_H_
#define FERRY_RUNTIME_C_API_SLOT_HANDLES_H_

#include "ferry/loader/pinned_staging.h"
#include "ferry/runtime/c_api/slots.h"

struct FerrySlot {
  ferry::PinnedStaging::Slot slot;
};

#endif  // FERRY_RUNTIME_C_API_SLOT_HANDLES_H_
