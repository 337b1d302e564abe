// What the handles of staging.h and slots.h are. Private.

#ifndef FERRY_RUNTIME_C_API_STAGING_HANDLES_H_
#define FERRY_RUNTIME_C_API_STAGING_HANDLES_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "ferry/loader/batch.h"
#include "ferry/loader/pinned_staging.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/c_api/slots.h"
#include "ferry/runtime/c_api/staging.h"

struct FerryStaging {
  std::shared_ptr<ferry::PinnedStaging> staging;
};

struct FerrySlot {
  ferry::PinnedStaging::Slot slot;
};

struct FerryBatch {
  ferry::Batch batch;
  absl::InlinedVector<FerryTensor, 4> tensors;
};

namespace ferry::c_api {

FerryError* ToBatch(absl::StatusOr<Batch> batch, FerryBatch** out);

std::vector<Destination> ToDestinations(const FerryDestination* into,
                                        size_t count);

}  // namespace ferry::c_api

#endif  // FERRY_RUNTIME_C_API_STAGING_HANDLES_H_
