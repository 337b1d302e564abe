// Ferry's C ABI: tensors saved for backward. See ferry::SavedTensors.

#ifndef FERRY_RUNTIME_C_API_SAVED_TENSORS_H_
#define FERRY_RUNTIME_C_API_SAVED_TENSORS_H_

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct FerrySavedTensors FerrySavedTensors;

// With a null `device_budget`, a handle on the runtime's own policy. Otherwise
// a further policy with that budget and the rest of the config.
FerryError* FerrySavedTensorsCreate(FerryRuntime* runtime,
                                    const size_t* device_budget,
                                    FerrySavedTensors** out);
void FerrySavedTensorsDestroy(FerrySavedTensors* policy);

// For a framework in which whoever holds a tensor may write to it unseen. What
// is saved through this handle from now on is left as it is while its owner
// says that it is held elsewhere. See ferry::Savable::may_change.
void FerrySavedTensorsExpectWrites(FerrySavedTensors* policy);

// A tensor as the policy identifies it.
typedef struct FerrySavable {
  const FerryTensor* tensor;
  // For a framework that wraps its memory anew at each save: a number that is
  // the same exactly when the storage and its contents are, and is never
  // reused. Zero means the storage's own identity and version.
  uint64_t identity;
} FerrySavable;

// One save. Destroying it is what frees the bytes.
typedef struct FerrySaved FerrySaved;

FerryError* FerrySavedTensorsPack(FerrySavedTensors* policy,
                                  FerrySavable tensor, FerryStream* stream,
                                  FerrySaved** out);
FerryError* FerrySavedUnpack(const FerrySaved* saved, FerryStream* stream,
                             FerryTensor** out);

// See ferry::SavedTensors::UnpackForWriting.
FerryError* FerrySavedUnpackForWriting(const FerrySaved* saved,
                                       FerryStream* stream, FerryTensor** out);
void FerrySavedDestroy(FerrySaved* saved);

// FerryTensorWrap and FerrySavedTensorsPack in one call, which costs much less
// if the tensor then stays on the device. The memory is treated as after
// FerrySavedTensorsExpectWrites. `identity`, and the context and held_elsewhere
// of `owner`, must not be zero. Since ABI 1.1.
FerryError* FerrySavedTensorsLend(FerrySavedTensors* policy,
                                  const FerryTensorInfo* info,
                                  const FerryOwner* owner, uint64_t identity,
                                  FerryStream* stream, FerrySaved** out);

// Unpacks, for reading or for writing. If the memory was lent and Ferry has not
// touched it, `*out` is null, and `take` is called with the owner's context and
// with `argument`. It should take a reference to the memory, and must not call
// Ferry or block. Since ABI 1.1.
FerryError* FerrySavedTakeBack(const FerrySaved* saved, FerryStream* stream,
                               bool writable,
                               void (*take)(void* context, void* argument),
                               void* argument, FerryTensor** out);

// Ends a forward pass. Optional.
FerryError* FerrySavedTensorsSettle(FerrySavedTensors* policy,
                                    FerryStream* stream);

// Empty, or once a warning. See ferry::SavedTensors::TakeWarning.
FerryString* FerrySavedTensorsTakeWarning(FerrySavedTensors* policy);

// A resident storage, such as a weight's, is never moved or counted.
void FerrySavedTensorsSetResident(FerrySavedTensors* policy,
                                  const FerryTensor* tensor, bool resident);

// Count, in the statistics, a save that a framework dealt with by itself.
void FerrySavedTensorsCountResidentHit(FerrySavedTensors* policy);
void FerrySavedTensorsCountPassedThrough(FerrySavedTensors* policy);

// One policy's share of the fields of these names in a ferry.RuntimeStats.
typedef struct FerrySavedCounts {
  uint64_t resident_hits;
  uint64_t cpu_copies;
  uint64_t retained_bytes;
  uint64_t live_bytes;
} FerrySavedCounts;

FerrySavedCounts FerrySavedTensorsCounts(const FerrySavedTensors* policy);

typedef enum FerryPlacement {
  FERRY_PLACE_AUTO = 0,
  FERRY_PLACE_KEEP = 1,
  FERRY_PLACE_OFFLOAD = 2,
  FERRY_PLACE_EXCLUDE = 3,
} FerryPlacement;

// Tags, and places, all that its thread saves until it is destroyed.
typedef struct FerryScope FerryScope;

FerryError* FerryScopeCreate(FerrySavedTensors* policy, const char* tag,
                             FerryPlacement placement, FerryScope** out);
void FerryScopeDestroy(FerryScope* scope);

// Where a recompute function puts its results.
typedef struct FerryOutputs FerryOutputs;

// Appends the next output. Null stands for one that was never named.
void FerryOutputsAdd(FerryOutputs* outputs, const FerryTensor* tensor);

// Computes a FerryRecipe's outputs again, by queuing work on `stream`. See
// ferry::RecomputeFunction. What it is given lives until it returns.
typedef FerryError* (*FerryRecomputeFunction)(void* context,
                                              const FerryTensor* const* inputs,
                                              size_t input_count,
                                              FerryStream* stream,
                                              FerryOutputs* outputs);

// While it lives, saving one of its outputs keeps its inputs, not the bytes.
typedef struct FerryRecipe FerryRecipe;

// `function` gets the context of `state`, which is released once the function
// can be called no more, or at once on failure.
FerryError* FerryRecipeCreate(FerrySavedTensors* policy,
                              const FerrySavable* inputs, size_t input_count,
                              FerryRecomputeFunction function, FerryOwner state,
                              FerryStream* stream, FerryRecipe** out);

// Names output `index`, before it is saved.
FerryError* FerryRecipeProduces(FerryRecipe* recipe, size_t index,
                                FerrySavable output);
void FerryRecipeDestroy(FerryRecipe* recipe);

// Blocks until the device has run every recomputation so far, and fails if one
// gave other bytes than were saved.
FerryError* FerrySavedTensorsCheckRecomputed(FerrySavedTensors* policy);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_SAVED_TENSORS_H_
