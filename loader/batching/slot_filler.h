#ifndef FERRY_LOADER_BATCHING_SLOT_FILLER_H_
#define FERRY_LOADER_BATCHING_SLOT_FILLER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/loader/batch_plan.h"
#include "ferry/loader/batching/batch_cutter.h"
#include "ferry/loader/pinned_staging.h"
#include "ferry/loader/token_source.h"

namespace ferry::internal {

// Whether `size` is valid, and slots of `schema` can hold such batches.
absl::Status CheckTokenFields(const BatchSchema& schema, const BatchPlan& plan,
                              const BatchSize& size);

// Writes one rank's batches into slots. Thread-compatible.
class SlotFiller {
 public:
  using Derive = std::function<absl::Status(PinnedStaging::Slot&, uint64_t)>;

  SlotFiller(std::shared_ptr<const TokenSource> source, uint64_t epochs,
             int rank, Derive derive);

  // As BatchCutter::Cut, for arguments that CheckTokenFields has passed. It
  // never fails with kOutOfRange, which tells a trainer that the data is over.
  absl::StatusOr<std::optional<BatchPosition>> Fill(const BatchSchema& schema,
                                                    BatchPlan plan,
                                                    const BatchSize& size,
                                                    const BatchPosition& from,
                                                    PinnedStaging::Slot& slot);

 private:
  BatchCutter cutter_;
  int rank_;
  Derive derive_;
};

}  // namespace ferry::internal

#endif  // FERRY_LOADER_BATCHING_SLOT_FILLER_H_
