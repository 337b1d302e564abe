#include "ferry/runtime/c_api/batches.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "ferry/loader/batch_uploader.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/runtime.h"

using ferry::c_api::ToError;
using ferry::internal::BatchUploader;

struct FerryUploader {
  std::shared_ptr<BatchUploader> uploader;
};

struct FerryUpload {
  BatchUploader::Upload upload;
};

namespace {

std::chrono::nanoseconds ToTimeout(int64_t timeout) {
  // Much longer would overflow the clock.
  constexpr std::chrono::nanoseconds kLongest = std::chrono::years(100);
  return timeout < 0 ? kLongest
                     : std::min(kLongest, std::chrono::nanoseconds(timeout));
}

}  // namespace

FerryUploader* FerryUploaderCreate(FerryRuntime* runtime) {
  return new FerryUploader{runtime->runtime->NewUploader()};
}

void FerryUploaderDestroy(FerryUploader* uploader) { delete uploader; }

FerryError* FerryUploaderStart(FerryUploader* uploader,
                               const FerryUploadPart* parts, size_t part_count,
                               FerryStream* stream, FerryStream* const* writers,
                               size_t writer_count, int64_t timeout,
                               FerryUpload** out) {
  std::vector<BatchUploader::Part> pairs;
  pairs.reserve(part_count);
  for (size_t i = 0; i < part_count; ++i) {
    pairs.push_back({parts[i].source->tensor, parts[i].target->tensor});
  }
  std::vector<ferry::Stream*> streams;
  streams.reserve(writer_count);
  for (size_t i = 0; i < writer_count; ++i) {
    streams.push_back(writers[i]->stream.get());
  }
  return ferry::c_api::ToHandle(
      uploader->uploader->Start(pairs, *stream->stream, streams,
                                ToTimeout(timeout)),
      out);
}

void FerryUploaderAwaitIdle(FerryUploader* uploader) {
  uploader->uploader->AwaitIdle();
}

FerryError* FerryUploadAwaitRead(FerryUpload* upload, int64_t timeout) {
  return ToError(upload->upload.AwaitRead(ToTimeout(timeout)));
}

FerryError* FerryUploadHandOver(FerryUpload* upload, FerryStream* consumer,
                                int64_t timeout) {
  return ToError(
      upload->upload.HandOver(*consumer->stream, ToTimeout(timeout)));
}

void FerryUploadDestroy(FerryUpload* upload) { delete upload; }
