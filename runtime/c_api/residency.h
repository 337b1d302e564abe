// Ferry's C ABI: weights on and off the device. See ferry::WeightTree,
// WeightStreamer and LoadSafetensors. Where a call takes a `part`, "" means a
// plain entry.

#ifndef FERRY_RUNTIME_C_API_RESIDENCY_H_
#define FERRY_RUNTIME_C_API_RESIDENCY_H_

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct FerryWeightPart {
  const char* name;
  const FerryTensor* tensor;
} FerryWeightPart;

typedef struct FerryWeightTree FerryWeightTree;

FerryWeightTree* FerryWeightTreeCreate(FerryRuntime* runtime);
void FerryWeightTreeDestroy(FerryWeightTree* tree);

// One part named "" makes a plain entry, and anything else a composite. For the
// tree to know views of one allocation, make them with FerryTensorView.
FerryError* FerryWeightTreeAdd(FerryWeightTree* tree, const char* name,
                               const FerryWeightPart* parts, size_t count,
                               bool is_buffer);
FerryError* FerryWeightTreeReplace(FerryWeightTree* tree, const char* name,
                                   const FerryWeightPart* parts, size_t count);

FerryError* FerryWeightTreeGet(const FerryWeightTree* tree, const char* name,
                               const char* part, FerryTensor** out);
FerryError* FerryWeightTreeGetResident(const FerryWeightTree* tree,
                                       const char* name, const char* part,
                                       FerryTensor** out);

// The names under `path`, each followed by a zero byte.
FerryError* FerryWeightTreeList(const FerryWeightTree* tree, const char* path,
                                FerryString** out);

FerryError* FerryWeightTreeZero(FerryWeightTree* tree, const char* path);
FerryError* FerryWeightTreeFree(FerryWeightTree* tree, const char* path);
FerryError* FerryWeightTreeMove(FerryWeightTree* tree, const char* path,
                                FerrySpace space, FerryStream* stream,
                                bool blocking);
FerryError* FerryWeightTreePin(FerryWeightTree* tree, const char* path);
FerryError* FerryWeightTreeRecordStream(FerryWeightTree* tree, const char* path,
                                        FerryStream* reader);
FerryError* FerryWeightTreeSynchronize(FerryWeightTree* tree);

// See ferry::ReturnUnusedMemory.
FerryError* FerryReturnUnusedMemory(FerryRuntime* runtime);

typedef struct FerryWeightGroup {
  const char* const* paths;
  size_t count;
} FerryWeightGroup;

typedef struct FerryWeightStreamer FerryWeightStreamer;

// `device_budget` is a size as in a config ("8GiB"); null means the config's
// residency.device_budget.
FerryError* FerryWeightStreamerCreate(FerryRuntime* runtime,
                                      FerryWeightTree* tree,
                                      const FerryWeightGroup* groups,
                                      size_t count, const char* device_budget,
                                      FerryStream* stream,
                                      FerryWeightStreamer** out);

// Closes, which blocks.
void FerryWeightStreamerDestroy(FerryWeightStreamer* streamer);

size_t FerryWeightStreamerSlots(const FerryWeightStreamer* streamer);
size_t FerryWeightStreamerDeviceBytes(const FerryWeightStreamer* streamer);

FerryError* FerryWeightStreamerAcquire(FerryWeightStreamer* streamer,
                                       size_t group, bool backward,
                                       FerryStream* stream);
FerryError* FerryWeightStreamerGet(const FerryWeightStreamer* streamer,
                                   const char* name, const char* part,
                                   FerryTensor** out);
FerryError* FerryWeightStreamerMarkChanged(FerryWeightStreamer* streamer,
                                           const char* name);
FerryError* FerryWeightStreamerRelease(FerryWeightStreamer* streamer,
                                       size_t group, FerryStream* stream);
FerryError* FerryWeightStreamerLocate(const FerryWeightStreamer* streamer,
                                      const char* name, const char* part,
                                      FerryTensor** host, FerryTensor** device);
// A null `stream` stands for the host. Since ABI 1.1.
FerryError* FerryWeightStreamerUseHome(FerryWeightStreamer* streamer,
                                       const char* name, bool write,
                                       FerryStream* stream);
FerryError* FerryWeightStreamerFlush(FerryWeightStreamer* streamer);
FerryError* FerryWeightStreamerCompress(FerryWeightStreamer* streamer,
                                        const char* name);
FerryError* FerryWeightStreamerEvict(FerryWeightStreamer* streamer);
FerryError* FerryWeightStreamerClose(FerryWeightStreamer* streamer);

// Text from a file, which may hold zero bytes. One more follows it.
typedef struct FerryText {
  const char* data;
  size_t size;
} FerryText;

// All of it lives as long as the checkpoint.
typedef struct FerryCheckpointEntry {
  FerryText name;
  const char* dtype;  // As the file spells it.
  const FerryTensor* tensor;
} FerryCheckpointEntry;

typedef struct FerryMetadataEntry {
  FerryText key;
  FerryText value;
} FerryMetadataEntry;

typedef struct FerryCheckpoint FerryCheckpoint;

FerryError* FerrySafetensorsLoad(FerryRuntime* runtime, const char* path,
                                 FerryCheckpoint** out);
void FerryCheckpointDestroy(FerryCheckpoint* checkpoint);

// Arrays of `*count` entries.
const FerryCheckpointEntry* FerryCheckpointTensors(
    const FerryCheckpoint* checkpoint, size_t* count);
const FerryMetadataEntry* FerryCheckpointMetadata(
    const FerryCheckpoint* checkpoint, size_t* count);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_RESIDENCY_H_
