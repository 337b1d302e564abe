// The codec's CUDA kernels. The stream's device must be the current one.

#ifndef FERRY_MEMORY_CODEC_KERNELS_H_
#define FERRY_MEMORY_CODEC_KERNELS_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "ferry/memory/codec/job.h"

namespace ferry::internal::codec {

// Note [The cursor]
// Each block claims room for its records by adding to a word of device memory,
// which counts both the bytes claimed and the blocks that have claimed. So the
// last block knows that it is the last, and knows the compressed size. It
// writes the header and `coded_size`, and sets the cursor back to zero for the
// next kernel on the stream. Records therefore lie in no fixed order, but with
// no gaps.
//
// `cursor` is zero, and no kernel that runs at the same time uses it.
cudaError_t LaunchEncode(const EncodeJob& job, uint64_t* cursor,
                         uint64_t* coded_size, cudaStream_t stream);

cudaError_t LaunchDecode(const DecodeJob& job, cudaStream_t stream);

}  // namespace ferry::internal::codec

#endif  // FERRY_MEMORY_CODEC_KERNELS_H_
