#ifndef FERRY_MEMORY_RESIDENCY_PARALLEL_PIECES_H_
#define FERRY_MEMORY_RESIDENCY_PARALLEL_PIECES_H_

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"

namespace ferry::internal {

// Cuts ranges of the given sizes into pieces, and calls `work(range, offset,
// size)` for each on a few threads: one core can neither copy nor read as fast
// as PCIe transfers. Stops early at an error, and returns it.
absl::Status ForEachPiece(
    absl::Span<const size_t> sizes,
    absl::FunctionRef<absl::Status(size_t, size_t, size_t)> work);

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_RESIDENCY_PARALLEL_PIECES_H_
