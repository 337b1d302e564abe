#include "ferry/runtime/c_api/residency.h"

#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/residency/residency.h"
#include "ferry/memory/residency/safetensors.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/runtime.h"

struct FerryWeightTree {
  std::unique_ptr<ferry::WeightTree> tree;
};

struct FerryWeightStreamer {
  std::unique_ptr<ferry::WeightStreamer> streamer;
};

struct FerryCheckpoint {
  ferry::Checkpoint checkpoint;
  std::vector<FerryTensor> tensors;
  std::vector<FerryCheckpointEntry> entries;
  std::vector<FerryMetadataEntry> metadata;
};

namespace ferry::c_api {
namespace {

bool IsPlain(const FerryWeightPart* parts, size_t count) {
  return count == 1 && parts[0].name[0] == '\0';
}

std::vector<NamedTensor> ToParts(const FerryWeightPart* parts, size_t count) {
  std::vector<NamedTensor> named;
  named.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    named.push_back({parts[i].name, parts[i].tensor->tensor});
  }
  return named;
}

FerryText ToText(const std::string& text) { return {text.data(), text.size()}; }

}  // namespace
}  // namespace ferry::c_api

using ferry::c_api::IsPlain;
using ferry::c_api::ToError;
using ferry::c_api::ToHandle;
using ferry::c_api::ToParts;
using ferry::c_api::ToText;

FerryWeightTree* FerryWeightTreeCreate(FerryRuntime* runtime) {
  return new FerryWeightTree{runtime->runtime->residency().NewTree()};
}

void FerryWeightTreeDestroy(FerryWeightTree* tree) { delete tree; }

FerryError* FerryWeightTreeAdd(FerryWeightTree* tree, const char* name,
                               const FerryWeightPart* parts, size_t count,
                               bool is_buffer) {
  const auto kind =
      is_buffer ? ferry::WeightKind::kBuffer : ferry::WeightKind::kParameter;
  return ToError(
      IsPlain(parts, count)
          ? tree->tree->Add(name, parts[0].tensor->tensor, kind)
          : tree->tree->AddComposite(name, ToParts(parts, count), kind));
}

FerryError* FerryWeightTreeReplace(FerryWeightTree* tree, const char* name,
                                   const FerryWeightPart* parts, size_t count) {
  return ToError(
      IsPlain(parts, count)
          ? tree->tree->Replace(name, parts[0].tensor->tensor)
          : tree->tree->ReplaceComposite(name, ToParts(parts, count)));
}

FerryError* FerryWeightTreeGet(const FerryWeightTree* tree, const char* name,
                               const char* part, FerryTensor** out) {
  return ToHandle(tree->tree->Get(name, part), out);
}

FerryError* FerryWeightTreeGetResident(const FerryWeightTree* tree,
                                       const char* name, const char* part,
                                       FerryTensor** out) {
  return ToHandle(tree->tree->GetResident(name, part), out);
}

FerryError* FerryWeightTreeList(const FerryWeightTree* tree, const char* path,
                                FerryString** out) {
  FERRY_C_ASSIGN_OR_RETURN(const auto infos, tree->tree->List(path));
  std::string names;
  for (const ferry::WeightTree::Info& info : infos) {
    names.append(info.name).push_back('\0');
  }
  *out = new FerryString{std::move(names)};
  return nullptr;
}

FerryError* FerryWeightTreeZero(FerryWeightTree* tree, const char* path) {
  return ToError(tree->tree->Zero(path));
}

FerryError* FerryWeightTreeFree(FerryWeightTree* tree, const char* path) {
  return ToError(tree->tree->Free(path));
}

FerryError* FerryWeightTreeMove(FerryWeightTree* tree, const char* path,
                                FerrySpace space, FerryStream* stream,
                                bool blocking) {
  FERRY_C_ASSIGN_OR_RETURN(const ferry::MemorySpace checked,
                           ferry::c_api::ToMemorySpace(space));
  return ToError(
      tree->tree->Move(path, checked, *stream->stream, {.blocking = blocking}));
}

FerryError* FerryWeightTreePin(FerryWeightTree* tree, const char* path) {
  return ToError(tree->tree->Pin(path));
}

FerryError* FerryWeightTreeRecordStream(FerryWeightTree* tree, const char* path,
                                        FerryStream* reader) {
  return ToError(tree->tree->RecordStream(path, *reader->stream));
}

FerryError* FerryWeightTreeSynchronize(FerryWeightTree* tree) {
  return ToError(tree->tree->Synchronize());
}

FerryError* FerryReturnUnusedMemory(FerryRuntime* runtime) {
  return ToError(ferry::ReturnUnusedMemory(runtime->runtime->engine()));
}

FerryError* FerryWeightStreamerCreate(FerryRuntime* runtime,
                                      FerryWeightTree* tree,
                                      const FerryWeightGroup* groups,
                                      size_t count, const char* device_budget,
                                      FerryStream* stream,
                                      FerryWeightStreamer** out) {
  size_t budget = runtime->runtime->residency().options().device_budget;
  if (device_budget != nullptr) {
    const absl::StatusOr<size_t> parsed = ferry::ParseByteSize(device_budget);
    if (!parsed.ok()) {
      return ToError(ferry::Annotate(parsed.status(), "device_budget"));
    }
    budget = *parsed;
  }
  std::vector<ferry::WeightGroup> specs(count);
  for (size_t i = 0; i < count; ++i) {
    specs[i].paths.assign(groups[i].paths, groups[i].paths + groups[i].count);
  }
  return ToHandle(
      ferry::WeightStreamer::Create(*tree->tree, specs,
                                    {.device_budget = budget}, *stream->stream),
      out);
}

void FerryWeightStreamerDestroy(FerryWeightStreamer* streamer) {
  delete streamer;
}

size_t FerryWeightStreamerSlots(const FerryWeightStreamer* streamer) {
  return streamer->streamer->num_slots();
}

size_t FerryWeightStreamerDeviceBytes(const FerryWeightStreamer* streamer) {
  return streamer->streamer->device_bytes();
}

FerryError* FerryWeightStreamerAcquire(FerryWeightStreamer* streamer,
                                       size_t group, bool backward,
                                       FerryStream* stream) {
  return ToError(streamer->streamer->Acquire(
      group, backward ? ferry::Pass::kBackward : ferry::Pass::kForward,
      *stream->stream));
}

FerryError* FerryWeightStreamerGet(const FerryWeightStreamer* streamer,
                                   const char* name, const char* part,
                                   FerryTensor** out) {
  return ToHandle(streamer->streamer->Get(name, part), out);
}

FerryError* FerryWeightStreamerMarkChanged(FerryWeightStreamer* streamer,
                                           const char* name) {
  return ToError(streamer->streamer->MarkChanged(name));
}

FerryError* FerryWeightStreamerRelease(FerryWeightStreamer* streamer,
                                       size_t group, FerryStream* stream) {
  return ToError(streamer->streamer->Release(group, *stream->stream));
}

FerryError* FerryWeightStreamerLocate(const FerryWeightStreamer* streamer,
                                      const char* name, const char* part,
                                      FerryTensor** host,
                                      FerryTensor** device) {
  FERRY_C_ASSIGN_OR_RETURN(auto homes, streamer->streamer->Locate(name, part));
  *host = new FerryTensor{std::move(homes.host)};
  *device = new FerryTensor{std::move(homes.device)};
  return nullptr;
}

FerryError* FerryWeightStreamerUseHome(FerryWeightStreamer* streamer,
                                       const char* name, bool write,
                                       FerryStream* stream) {
  return ToError(streamer->streamer->UseHome(
      name, write, stream == nullptr ? nullptr : stream->stream.get()));
}

FerryError* FerryWeightStreamerFlush(FerryWeightStreamer* streamer) {
  return ToError(streamer->streamer->Flush());
}

FerryError* FerryWeightStreamerCompress(FerryWeightStreamer* streamer,
                                        const char* name) {
  return ToError(streamer->streamer->Compress(name));
}

FerryError* FerryWeightStreamerEvict(FerryWeightStreamer* streamer) {
  return ToError(streamer->streamer->Evict());
}

FerryError* FerryWeightStreamerClose(FerryWeightStreamer* streamer) {
  return ToError(streamer->streamer->Close());
}

FerryError* FerrySafetensorsLoad(FerryRuntime* runtime, const char* path,
                                 FerryCheckpoint** out) {
  FERRY_C_ASSIGN_OR_RETURN(
      ferry::Checkpoint loaded,
      ferry::LoadSafetensors(runtime->runtime->engine().pinned_pool(), path));
  auto* handle = new FerryCheckpoint{std::move(loaded)};
  const ferry::Checkpoint& checkpoint = handle->checkpoint;
  handle->tensors.resize(checkpoint.tensors.size());
  for (size_t i = 0; i < checkpoint.tensors.size(); ++i) {
    handle->tensors[i].tensor = checkpoint.tensors[i].tensor;
    handle->entries.push_back({ToText(checkpoint.tensors[i].name),
                               checkpoint.dtypes[i].c_str(),
                               &handle->tensors[i]});
  }
  for (const auto& [key, value] : checkpoint.metadata) {
    handle->metadata.push_back({ToText(key), ToText(value)});
  }
  *out = handle;
  return nullptr;
}

void FerryCheckpointDestroy(FerryCheckpoint* checkpoint) { delete checkpoint; }

const FerryCheckpointEntry* FerryCheckpointTensors(
    const FerryCheckpoint* checkpoint, size_t* count) {
  *count = checkpoint->entries.size();
  return checkpoint->entries.data();
}

const FerryMetadataEntry* FerryCheckpointMetadata(
    const FerryCheckpoint* checkpoint, size_t* count) {
  *count = checkpoint->metadata.size();
  return checkpoint->metadata.data();
}
