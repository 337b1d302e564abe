// Ferry's C ABI: token files to batches. See ferry::TokenSource and
// ferry::TokenLoader.

#ifndef FERRY_RUNTIME_C_API_LOADER_H_
#define FERRY_RUNTIME_C_API_LOADER_H_

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/slots.h"
#include "ferry/runtime/c_api/staging.h"
#include "ferry/runtime/c_api/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct FerryTokenSource FerryTokenSource;

typedef struct FerryTokenShard {
  const char* path;
  const char* format;
  FerryDType dtype;
  uint64_t tokens;
} FerryTokenShard;

// Each pattern is a path, a Megatron prefix or a glob. `format` is "auto",
// "llmc", "raw16", "raw32", "npy", "megatron" or "text". Reading a token at or
// above `vocab_size` is an error, unless that is 0.
FerryError* FerryTokenSourceOpen(const char* const* patterns, size_t count,
                                 const char* format, uint32_t vocab_size,
                                 FerryTokenSource** out);
void FerryTokenSourceDestroy(FerryTokenSource* source);

uint64_t FerryTokenSourceTokens(const FerryTokenSource* source);

// A shard's strings live as long as `source`. `index` is below the count.
size_t FerryTokenSourceShardCount(const FerryTokenSource* source);
FerryTokenShard FerryTokenSourceShard(const FerryTokenSource* source,
                                      size_t index);

// Reads `count` tokens from `start`, counting across the shards.
FerryError* FerryTokenSourceRead(const FerryTokenSource* source, uint64_t start,
                                 size_t count, int32_t* out);

typedef enum FerryBatchRule {
  FERRY_CONTIGUOUS = 0,
  FERRY_DOCUMENT_ALIGNED = 1,
} FerryBatchRule;

// See ferry::BatchSize.
typedef struct FerryBatchSize {
  size_t tokens;
  size_t sequence_length;
  size_t cum_seqlens_rows;
} FerryBatchSize;

// Fills further fields of a slot, with FerrySlotHost and FerrySlotResize, for
// the batch with this index. It runs on the loader's thread, and neither keeps,
// submits nor destroys the slot.
typedef FerryError* (*FerryDeriveFields)(void* context, FerrySlot* slot,
                                         uint64_t index);

// See ferry::BatchPlan and ferry::TokenLoader::Options.
typedef struct FerryLoaderOptions {
  FerryBatchSize batch_size;
  FerryBatchRule rule;
  bool has_bos_token;
  int32_t bos_token;
  bool merge_excess_documents;
  int rank;
  int world_size;
  bool shuffle;
  uint64_t shuffle_seed;
  size_t shuffle_block;
  uint64_t epochs;
  int prefetch;
  // May be null. It is called with the owner's context. The owner is released
  // with the loader, or at once if creation fails.
  FerryDeriveFields derive;
  FerryOwner derive_owner;
  // From FerryLoaderCursor, to resume; or null.
  const char* cursor;
  size_t cursor_size;
} FerryLoaderOptions;

// One rank, contiguous, in order and without end, with the config's
// loader.prefetch. The batch size is left to the caller.
FerryLoaderOptions FerryLoaderDefaults(const FerryRuntime* runtime);

typedef struct FerryLoader FerryLoader;

// `staging` has the fields "inputs" and "targets", each int32 or int64, and
// with a BOS token "cum_seqlens", int32.
FerryError* FerryLoaderCreate(FerryStaging* staging,
                              const FerryTokenSource* source,
                              const FerryLoaderOptions* options,
                              FerryLoader** out);

// Blocks until the loader's thread has stopped.
void FerryLoaderDestroy(FerryLoader* loader);

// The caller destroys both batches, in any order.
typedef struct FerryTokenBatch {
  FerryBatch* device;
  FerryBatch* host;
  uint64_t index;
  uint64_t epoch;
} FerryTokenBatch;

// Blocks until the next batch has been read; `into` is as for
// FerryStagingUpload. FERRY_OUT_OF_RANGE means that the last epoch is over.
FerryError* FerryLoaderNext(FerryLoader* loader, FerryStream* consumer,
                            const FerryDestination* into, size_t into_count,
                            FerryTokenBatch* out);

// Whether FerryLoaderNext can return without waiting for the loader's thread,
// after waiting up to `timeout` for that.
bool FerryLoaderWaitReady(FerryLoader* loader, int64_t timeout);

// A new size applies from the very next batch.
FerryBatchSize FerryLoaderBatchSize(const FerryLoader* loader);
FerryError* FerryLoaderSetBatchSize(FerryLoader* loader,
                                    const FerryBatchSize* size);

// The place after the last batch handed out, as a binary ferry.StoredCursor.
FerryString* FerryLoaderCursor(const FerryLoader* loader);
FerryError* FerryLoaderSeek(FerryLoader* loader, const char* cursor,
                            size_t size);

typedef struct FerryLoaderStats {
  uint64_t batches;
  uint64_t tokens;
  uint64_t starvations;
  int64_t starved_ns;
} FerryLoaderStats;

FerryLoaderStats FerryLoaderGetStats(const FerryLoader* loader);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_LOADER_H_
