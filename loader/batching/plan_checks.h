#ifndef FERRY_LOADER_BATCHING_PLAN_CHECKS_H_
#define FERRY_LOADER_BATCHING_PLAN_CHECKS_H_

#include "absl/status/status.h"
#include "ferry/loader/batch_plan.h"

namespace ferry::internal {

absl::Status CheckBatchPlan(const BatchPlan& plan);
absl::Status CheckBatchSize(const BatchSize& size, const BatchPlan& plan);

// Whether a loader whose own cursor is `current` can go on from `saved`. The
// error names what differs.
absl::Status CheckResumable(const LoaderCursor& saved,
                            const LoaderCursor& current);

}  // namespace ferry::internal

#endif  // FERRY_LOADER_BATCHING_PLAN_CHECKS_H_
