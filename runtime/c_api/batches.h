// Ferry's C ABI: batches of any shape, uploaded while the current step runs.
//
// An uploader and its uploads are used by one thread at a time. A call that
// blocks gives up with FERRY_DEADLINE_EXCEEDED after `timeout`, and may then be
// repeated.

#ifndef FERRY_RUNTIME_C_API_BATCHES_H_
#define FERRY_RUNTIME_C_API_BATCHES_H_

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// Two contiguous tensors of one size.
typedef struct FerryUploadPart {
  const FerryTensor* source;  // Pinned or pageable.
  const FerryTensor* target;  // On the device.
} FerryUploadPart;

// Sends pinned memory as it is, and copies pageable memory to pinned memory on
// a thread of its own.
typedef struct FerryUploader FerryUploader;

// One batch in flight.
typedef struct FerryUpload FerryUpload;

FerryUploader* FerryUploaderCreate(FerryRuntime* runtime);

// Blocks until the pinned sources that only the uploader holds have been read.
void FerryUploaderDestroy(FerryUploader* uploader);

// Starts an upload that runs after the work now queued on `stream`, which owns
// the targets, and on `writers`, which may still be filling pinned sources. The
// sources are held until they have been read. Blocks while the host is several
// uploads ahead of the device. Fails under graph capture. An array may be null
// if its count is 0.
FerryError* FerryUploaderStart(FerryUploader* uploader,
                               const FerryUploadPart* parts, size_t part_count,
                               FerryStream* stream, FerryStream* const* writers,
                               size_t writer_count, int64_t timeout,
                               FerryUpload** out);

// Blocks until the uploader's thread has nothing to do and holds no source.
void FerryUploaderAwaitIdle(FerryUploader* uploader);

// Blocks until the sources may be overwritten. Any thread may call it.
FerryError* FerryUploadAwaitRead(FerryUpload* upload, int64_t timeout);

// Lets work queued on `consumer` from now on use the targets. Blocks until the
// copy has been queued, but never for the device. Fails under graph capture.
FerryError* FerryUploadHandOver(FerryUpload* upload, FerryStream* consumer,
                                int64_t timeout);

// Blocks until the copy has been queued. The targets' memory is not reused
// before it has run.
void FerryUploadDestroy(FerryUpload* upload);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_BATCHES_H_
