#include "ferry/runtime/c_api/buffers.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/buffers/buffer_registry.h"
#include "ferry/memory/buffers/flat_buffer.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/runtime.h"

struct FerryBuffer {
  std::shared_ptr<ferry::MemoryBuffer> buffer;
};

struct FerryBufferView {
  ferry::BufferView view;
};

struct FerryRing {
  std::shared_ptr<ferry::RingMemBuffer> ring;
};

struct FerryFlatBuffer {
  ferry::FlatBuffer flat;
};

namespace ferry::c_api {
namespace {

absl::StatusOr<MemoryBuffer::Options> ToOptions(const FerryBufferOptions& in) {
  MemoryBuffer::Options options = {.name = in.name,
                                   .numel = in.numel,
                                   .alignment = in.alignment,
                                   .track_usage = in.track_usage};
  FERRY_ASSIGN_OR_RETURN(options.dtype, ToDType(in.dtype));
  FERRY_ASSIGN_OR_RETURN(options.space, ToMemorySpace(in.space));
  return options;
}

FerryError* NoSuch(absl::string_view what, size_t index, size_t count) {
  return ToError(absl::OutOfRangeError(
      absl::StrCat("there is no ", what, " ", index, " among ", count)));
}

}  // namespace
}  // namespace ferry::c_api

using ferry::MemoryBuffer;
using ferry::RingMemBuffer;
using ferry::c_api::NoSuch;
using ferry::c_api::ToDType;
using ferry::c_api::ToError;
using ferry::c_api::ToHandle;
using ferry::c_api::ToOptions;

FerryError* FerryBufferCreate(FerryRuntime* runtime,
                              const FerryBufferOptions* options,
                              bool registered, FerryStream* stream,
                              FerryBuffer** out) {
  FERRY_C_ASSIGN_OR_RETURN(const auto checked, ToOptions(*options));
  ferry::Runtime& rt = *runtime->runtime;
  if (registered) {
    return ToHandle(rt.buffers().Allocate(checked, *stream->stream), out);
  }
  return ToHandle(MemoryBuffer::Create(rt.engine(), checked, *stream->stream),
                  out);
}

FerryError* FerryRingCreate(FerryRuntime* runtime,
                            const FerryBufferOptions* options,
                            size_t num_buffers, bool registered,
                            FerryStream* stream, FerryRing** out) {
  RingMemBuffer::Options ring = {.num_buffers = num_buffers};
  FERRY_C_ASSIGN_OR_RETURN(ring.buffer, ToOptions(*options));
  ferry::Runtime& rt = *runtime->runtime;
  if (registered) {
    return ToHandle(rt.buffers().AllocateRing(ring, *stream->stream), out);
  }
  return ToHandle(RingMemBuffer::Create(rt.engine(), ring, *stream->stream),
                  out);
}

FerryError* FerryBufferFind(FerryRuntime* runtime, const char* name,
                            FerryBuffer** out) {
  return ToHandle(runtime->runtime->buffers().Get(name), out);
}

FerryError* FerryRingFind(FerryRuntime* runtime, const char* name,
                          FerryRing** out) {
  return ToHandle(runtime->runtime->buffers().GetRing(name), out);
}

FerryError* FerryBufferRemove(FerryRuntime* runtime, const char* name) {
  return ToError(runtime->runtime->buffers().Remove(name));
}

void FerryBufferDestroy(FerryBuffer* buffer) { delete buffer; }

void FerryRingDestroy(FerryRing* ring) { delete ring; }

FerryBufferOptions FerryBufferGetOptions(const FerryBuffer* buffer) {
  const MemoryBuffer::Options& options = buffer->buffer->options();
  return {.name = options.name.c_str(),
          .numel = options.numel,
          .dtype = static_cast<FerryDType>(options.dtype),
          .space = static_cast<FerrySpace>(options.space),
          .alignment = options.alignment,
          .track_usage = options.track_usage};
}

FerryBufferStats FerryBufferGetStats(const FerryBuffer* buffer) {
  const MemoryBuffer::Stats stats = buffer->buffer->stats();
  return {.numel_in_use = stats.in_use_bytes /
                          ferry::SizeOf(buffer->buffer->options().dtype),
          .high_water_bytes = stats.high_water_bytes};
}

FerryError* FerryBufferAverageUsage(const FerryBuffer* buffer, double* out) {
  FERRY_C_ASSIGN_OR_RETURN(*out, buffer->buffer->AverageUsage());
  return nullptr;
}

FerryTensor* FerryBufferData(const FerryBuffer* buffer) {
  return new FerryTensor{buffer->buffer->data()};
}

FerryError* FerryBufferAllocate(FerryBuffer* buffer, const int64_t* shape,
                                size_t rank, FerryStream* stream,
                                FerryBufferView** out) {
  return ToHandle(buffer->buffer->Allocate({shape, rank}, *stream->stream),
                  out);
}

FerryError* FerryBufferAdd(FerryBuffer* buffer, const FerryTensor* source,
                           FerryStream* stream, FerryBufferView** out) {
  return ToHandle(buffer->buffer->Add(source->tensor, *stream->stream), out);
}

FerryError* FerryBufferGetData(FerryBuffer* buffer, FerryBufferView** out) {
  return ToHandle(buffer->buffer->GetData(), out);
}

FerryError* FerryBufferRecordStream(FerryBuffer* buffer, FerryStream* reader) {
  return ToError(buffer->buffer->RecordStream(*reader->stream));
}

FerryError* FerryBufferReset(FerryBuffer* buffer) {
  return ToError(buffer->buffer->Reset());
}

FerryError* FerryBufferViewTensor(const FerryBufferView* view,
                                  FerryTensor** out) {
  return ToHandle(view->view.tensor(), out);
}

void FerryBufferViewDestroy(FerryBufferView* view) { delete view; }

size_t FerryRingSize(const FerryRing* ring) {
  return ring->ring->buffers().size();
}

FerryError* FerryRingBuffer(const FerryRing* ring, size_t index,
                            FerryBuffer** out) {
  const auto buffers = ring->ring->buffers();
  if (index >= buffers.size()) return NoSuch("buffer", index, buffers.size());
  *out = new FerryBuffer{buffers[index]};
  return nullptr;
}

FerryError* FerryRingNext(FerryRing* ring, size_t* index) {
  FERRY_C_ASSIGN_OR_RETURN(const auto next, ring->ring->GetNextBuffer());
  const auto buffers = ring->ring->buffers();
  *index = std::ranges::find(buffers, next) - buffers.begin();
  return nullptr;
}

FerryError* FerryWorkspaceGet(FerryRuntime* runtime, const char* name,
                              FerryDType dtype, const int64_t* shape,
                              size_t rank, FerryStream* stream,
                              FerryTensor** out) {
  FERRY_C_ASSIGN_OR_RETURN(const ferry::DType checked, ToDType(dtype));
  return ToHandle(runtime->runtime->buffers().workspaces().GetTensor(
                      {shape, rank}, checked, name, *stream->stream),
                  out);
}

void FerryWorkspacesSetFrozen(FerryRuntime* runtime, bool frozen) {
  ferry::GlobalMemoryBuffer& all = runtime->runtime->buffers().workspaces();
  if (frozen) {
    all.Freeze();
  } else {
    all.Unfreeze();
  }
}

FerryError* FerryFlatBufferCreate(FerryRuntime* runtime, FerryDType dtype,
                                  const FerryParamSpec* params, size_t count,
                                  const FerryBucketOptions* options,
                                  FerryStream* stream, FerryFlatBuffer** out) {
  FERRY_C_ASSIGN_OR_RETURN(const ferry::DType checked, ToDType(dtype));
  std::vector<ferry::ParamSpec> specs;
  specs.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const FerryParamSpec& param = params[i];
    specs.push_back({.name = param.name,
                     .shape = {param.shape, param.shape + param.rank},
                     .shared_embedding = param.shared_embedding});
  }
  ferry::BucketOptions buckets = {
      .data_parallel_size = options->data_parallel_size,
      .use_distributed_optimizer = options->use_distributed_optimizer,
      .pad_for_bandwidth = options->pad_for_bandwidth};
  if (options->bucket_size != 0) buckets.bucket_size = options->bucket_size;
  return ToHandle(ferry::FlatBuffer::Create(runtime->runtime->engine(), checked,
                                            specs, buckets, *stream->stream),
                  out);
}

void FerryFlatBufferDestroy(FerryFlatBuffer* flat) { delete flat; }

FerryTensor* FerryFlatBufferData(const FerryFlatBuffer* flat) {
  return new FerryTensor{flat->flat.data()};
}

FerryError* FerryFlatBufferView(const FerryFlatBuffer* flat, size_t param,
                                FerryTensor** out, size_t* bucket) {
  const auto views = flat->flat.views();
  if (param >= views.size()) return NoSuch("parameter", param, views.size());
  *out = new FerryTensor{views[param]};
  *bucket = flat->flat.layout().params[param].bucket;
  return nullptr;
}

size_t FerryFlatBufferBucketCount(const FerryFlatBuffer* flat) {
  return flat->flat.buckets().size();
}

FerryError* FerryFlatBufferBucket(const FerryFlatBuffer* flat, size_t bucket,
                                  FerryTensor** out) {
  const auto buckets = flat->flat.buckets();
  if (bucket >= buckets.size()) return NoSuch("bucket", bucket, buckets.size());
  *out = new FerryTensor{buckets[bucket]};
  return nullptr;
}

FerryError* FerryFlatBufferShard(const FerryFlatBuffer* flat, size_t bucket,
                                 size_t rank, FerryTensor** out) {
  return ToHandle(flat->flat.Shard(bucket, rank), out);
}

FerryError* FerryFlatBufferZero(const FerryFlatBuffer* flat,
                                FerryStream* stream) {
  return ToError(flat->flat.Zero(*stream->stream));
}
