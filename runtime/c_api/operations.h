// Ferry's C ABI: what a framework reports so that Ferry can keep to
// device.memory_limit and recompute its operations. Since ABI 1.1.

#ifndef FERRY_RUNTIME_C_API_OPERATIONS_H_
#define FERRY_RUNTIME_C_API_OPERATIONS_H_

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/saved_tensors.h"
#include "ferry/runtime/c_api/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// See ferry::MemoryReading.
typedef struct FerryMemoryReading {
  size_t in_use;
  size_t peak_in_use;
  uint64_t allocated_total;
  size_t reserved;
  size_t fragmented;
  double usable_share;
  bool includes_saved;
  uint64_t disturbances;
  uint64_t retries;
} FerryMemoryReading;

// `read` gets the context of `state`. See ferry::MemoryGauge.
void FerrySavedTensorsSetGauge(FerrySavedTensors* policy,
                               FerryMemoryReading (*read)(void* context),
                               FerryOwner state);

// The device memory that saved tensors may take: the budget, or what the limit
// leaves beside all else that is in use now, and beside the working tensors of
// the last step that was measured. SIZE_MAX if there is neither.
FerryError* FerrySavedTensorsRoom(FerrySavedTensors* policy, size_t* room);

// Call it when a backward pass ends. What that has allocated since its last
// save was dropped is then held to the limit too.
void FerrySavedTensorsEndBackward(FerrySavedTensors* policy);

// Takes the operations of one thread's forward pass, and every write to their
// operands, until FerrySavedTensorsSettle. Interests, Overwrite, Refute and
// Sample may be called on any thread, and afterwards too.
typedef struct FerryTape FerryTape;

// A whole storage on the device, with the identity that its saves have.
typedef struct FerryOperand {
  uint64_t identity;
  void* data;
  size_t size;
  FerryDType dtype;
  void* context;
} FerryOperand;

// Null if the config has no use for one. During a call that is given an
// operand, `lend` may be called with its context, for an owner as
// FerrySavedTensorsLend takes. It must not call Ferry.
FerryTape* FerryTapeCreate(FerrySavedTensors* policy,
                           FerryOwner (*lend)(void* context));
void FerryTapeDestroy(FerryTape* tape);

// What is wanted for now. It changes with each call on the tape or the policy.
typedef struct FerryInterests {
  bool operations;
  bool samples;
} FerryInterests;

FerryInterests FerryTapeInterests(const FerryTape* tape);

// Names the operations that follow. A block, such as a transformer's layer, is
// never recomputed together with another.
void FerryTapeSetName(FerryTape* tape, const char* name, bool starts_block);

// No later operation is recomputed together with an earlier one.
void FerryTapeEndChains(FerryTape* tape);

// Call it before every operation that writes anything, with a number that tells
// it from others. `*site` is nonzero if the operation is to be reported.
FerryError* FerryTapeBegin(FerryTape* tape, uint64_t signature, bool replayable,
                           FerryStream* stream, uint64_t* site);

// Call it before anything writes to a storage that has been an operand.
// `as_input` says that the operation just begun does, and reads it too.
FerryError* FerryTapeOverwrite(FerryTape* tape, const FerryOperand* operand,
                               bool as_input, FerryStream* stream);

// A pure, deterministic operation that has just run.
typedef struct FerryOperation {
  const char* name;
  // Distinct, and without weights, which `function` holds itself.
  const FerryOperand* inputs;
  size_t input_count;
  const FerryOperand* outputs;
  size_t output_count;
  // It has overwritten inputs[0], which is outputs[0] too. `function` may do
  // the same to what it is given.
  bool in_place;
  // Gets and gives whole storages, as for FerryRecipeCreate.
  FerryRecomputeFunction function;
  FerryOwner state;
} FerryOperation;

FerryError* FerryTapeReport(FerryTape* tape, const FerryOperation* operation,
                            FerryStream* stream);

// Call it in every step before a long run of kernels that saves nothing until
// its end, such as a compiled graph. What the trainer has let go of since the
// last save can then leave during those kernels.
FerryError* FerryTapePoll(FerryTape* tape, FerryStream* stream);

// The operation at `site` is not to be recomputed from now on.
void FerryTapeRefute(FerryTape* tape, uint64_t site, const char* reason);

// Reads the gauge. Call it around every kernel while samples are wanted.
void FerryTapeSample(FerryTape* tape);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_OPERATIONS_H_
