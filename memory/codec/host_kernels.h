#ifndef FERRY_MEMORY_CODEC_HOST_KERNELS_H_
#define FERRY_MEMORY_CODEC_HOST_KERNELS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "ferry/memory/codec/job.h"

namespace ferry::internal::codec {

// Returns the compressed size. The job has room for MaxCodedSize() bytes.
uint64_t RunOnHost(const EncodeJob& job);

// Checks every compressed byte that it uses; kDataLoss if they are malformed.
absl::Status RunOnHost(const DecodeJob& job);

}  // namespace ferry::internal::codec

#endif  // FERRY_MEMORY_CODEC_HOST_KERNELS_H_
