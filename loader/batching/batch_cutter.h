#ifndef FERRY_LOADER_BATCHING_BATCH_CUTTER_H_
#define FERRY_LOADER_BATCHING_BATCH_CUTTER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/loader/batch_plan.h"
#include "ferry/loader/formats/shard_reader.h"
#include "ferry/loader/token_source.h"

namespace ferry::internal {

// Room for a batch's inputs or targets, as int32 or int64.
struct TokenBuffer {
  void Write(size_t at, absl::Span<const int32_t> tokens) const;

  void* data = nullptr;
  bool wide = false;
};

struct BatchBuffers {
  TokenBuffer inputs;
  TokenBuffer targets;
  absl::Span<int32_t> cum_seqlens;  // Two rows or more if there is a BOS token.
};

// Applies the batch rules to a source, in constant memory. A batch depends on
// nothing but the arguments of Cut. Knows no device. Thread-compatible.
class BatchCutter {
 public:
  // With `epochs` 0 the data has no end.
  BatchCutter(std::shared_ptr<const TokenSource> source, uint64_t epochs);

  // Writes the first batch at or after `from`, and returns the place after it;
  // or nothing, if the last epoch ends first. `plan` and `size` have been
  // checked, and a shuffling plan has its block size.
  absl::StatusOr<std::optional<BatchPosition>> Cut(const BatchPlan& plan,
                                                   const BatchSize& size,
                                                   const BatchPosition& from,
                                                   const BatchBuffers& out);

 private:
  class Attempt;

  absl::Status OpenShard(const TokenShard& shard);

  // The open shard's tokens from `start` to the end of the window. Reads
  // `count` of them unless the window already has the first.
  absl::StatusOr<absl::Span<const int32_t>> Peek(uint64_t start, size_t count);

  std::shared_ptr<const TokenSource> source_;
  uint64_t epochs_;
  std::optional<ShardReader> reader_;
  std::vector<int32_t> window_;
  uint64_t window_start_ = 0;
  size_t window_size_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_LOADER_BATCHING_BATCH_CUTTER_H_
