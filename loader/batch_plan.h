// Which tokens make up which batch, and how far a run has come.

#ifndef FERRY_LOADER_BATCH_PLAN_H_
#define FERRY_LOADER_BATCH_PLAN_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace ferry {

// The numbers are part of the C ABI.
enum class BatchRule : uint8_t {
  // llm.c's: ranks take consecutive runs of tokens in turn.
  kContiguous = 0,
  // modded-nanogpt's: ranks take spans that each start at a BOS token.
  kDocumentAligned = 1,
};

// The size of one rank's batch. It may change during a run.
struct BatchSize {
  static constexpr size_t kMaxTokens = size_t{1} << 30;

  // The number of inputs, and of targets.
  size_t tokens = 0;
  // Contiguous: if not 0, inputs and targets are shaped [tokens / this, this].
  // Document-aligned: if not 0, documents are cut after this many tokens.
  size_t sequence_length = 0;
  // The length that cum_seqlens is padded to. With 0, it fills its field.
  size_t cum_seqlens_rows = 0;

  bool operator==(const BatchSize&) const = default;
};

// What stays the same for a whole run.
struct BatchPlan {
  static constexpr int kMaxWorldSize = 1 << 20;

  BatchRule rule = BatchRule::kContiguous;
  // The token that starts each document. With it, batches have cum_seqlens
  // under either rule.
  std::optional<int32_t> bos_token;
  // With more documents than cum_seqlens has rows for, let the last row cover
  // all the rest instead of failing.
  bool merge_excess_documents = false;

  int rank = 0;
  int world_size = 1;

  // If set, each epoch takes the shards, and the blocks within each shard, in
  // another order. All ranks give the same seed.
  std::optional<uint64_t> shuffle_seed;
  // Tokens in a shuffled block. With 0, a block is as long as the first batch.
  size_t shuffle_block = 0;

  bool operator==(const BatchPlan&) const = default;
};

// A place between two batches. It is the same on every rank.
struct BatchPosition {
  uint64_t batches = 0;  // Before this place, since the run began.
  uint64_t epoch = 0;
  uint64_t shard = 0;   // In the epoch's order.
  uint64_t offset = 0;  // Tokens into that shard, in its blocks' order.

  bool operator==(const BatchPosition&) const = default;
};

// What a loader has handed out, and all that is needed to go on from there.
// Any rank's cursor resumes every rank. "ferry/runtime/cursor.h" stores it.
struct LoaderCursor {
  BatchPosition position;
  BatchSize batch_size;
  BatchPlan plan;  // Its rank is always 0.

  std::string data_name;  // For messages only: the files may move.
  uint64_t data_shards = 0;
  uint64_t data_tokens = 0;
  uint64_t data_fingerprint = 0;

  bool operator==(const LoaderCursor&) const = default;
};

}  // namespace ferry

#endif  // FERRY_LOADER_BATCH_PLAN_H_
