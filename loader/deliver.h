#ifndef FERRY_LOADER_DELIVER_H_
#define FERRY_LOADER_DELIVER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/loader/batch.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// A field's tensor in a batch that leaves it out.
Tensor EmptyField(const FieldSpec& field);

// Copies a batch to its destinations, and the other fields to one fresh
// allocation, in `consumer`'s order. `sources` has a contiguous tensor or a
// default-made one for each field, all pinned or all on the device.
absl::StatusOr<Batch> Deliver(TransferEngine& engine,
                              const std::shared_ptr<const BatchSchema>& schema,
                              absl::Span<const Tensor> sources,
                              Stream& consumer,
                              absl::Span<const Destination> into);

}  // namespace ferry::internal

#endif  // FERRY_LOADER_DELIVER_H_
