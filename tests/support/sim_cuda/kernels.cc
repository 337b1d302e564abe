// Ferry's CUDA kernels on a SimHost. The linker puts these functions in the
// place of those that launch them, by their mangled names.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "ferry/autograd_hooks/recompute/checksum_word.h"
#include "ferry/memory/codec/host_kernels.h"
#include "ferry/memory/codec/job.h"
#include "ferry/memory/device/device.h"
#include "ferry/tests/support/sim_cuda/sim_host.h"
#include "ferry/tests/support/status_matchers.h"

namespace ferry::testing {
namespace {

namespace codec = internal::codec;

// Unlike a copy, a launch fails on a stream of any but the current GPU.
cudaError_t Launch(cudaStream_t stream,
                   absl::FunctionRef<absl::Status(Stream&)> launch) {
  const CUstream_st& queue = SimHost::Get().Resolve(stream);
  return queue.gpu == SimHost::CurrentGpu()
             ? SimHost::Return(launch(*queue.stream))
             : SimHost::Return(cudaErrorInvalidResourceHandle);
}

}  // namespace

cudaError_t LoadCopyKernels() asm(
    "__wrap__ZN5ferry8internal15LoadCopyKernelsEv");
cudaError_t LoadCopyKernels() {
  SimHost::Get().UseCurrentGpu();
  return SimHost::Return(SimHost::Get().options().load_error);
}

cudaError_t LaunchCopies(const RawCopy*, size_t, cudaStream_t) asm(
    "__wrap__ZN5ferry8internal12LaunchCopiesEPKNS_7RawCopyEmP11CUstream_st");
cudaError_t LaunchCopies(const RawCopy* copies, size_t count,
                         cudaStream_t stream) {
  return Launch(stream,
                [&](Stream& on) { return on.CopyByKernel({copies, count}); });
}

cudaError_t LaunchStridedCopy(const StridedCopy&, size_t, cudaStream_t) asm(
    "__wrap__ZN5ferry8internal17LaunchStridedCopyERKNS_"
    "11StridedCopyEmP11CUstream_st");
cudaError_t LaunchStridedCopy(const StridedCopy& copy, size_t /*elements*/,
                              cudaStream_t stream) {
  return Launch(stream, [&](Stream& on) { return on.CopyStrided(copy); });
}

cudaError_t
LaunchEncode(const codec::EncodeJob&, uint64_t*, uint64_t*, cudaStream_t) asm(
    "__wrap__ZN5ferry8internal5codec12LaunchEncodeERKNS1_3JobIKSt4byteS3_"
    "EEPmS8_P11CUstream_st");
cudaError_t LaunchEncode(const codec::EncodeJob& job, uint64_t* cursor,
                         uint64_t* coded_size, cudaStream_t stream) {
  return Launch(stream, [&](Stream& on) {
    return on.LaunchHostKernel(
        "encode",
        {Access::Read(job.plain, job.plain_size),
         Access::Write(job.primary, job.capacity),
         Access::Write(job.overflow, job.overflow_size),
         Access::Write(cursor, sizeof(uint64_t)),
         Access::Write(coded_size, sizeof(uint64_t))},
        [job, coded_size] { *coded_size = codec::RunOnHost(job); });
  });
}

cudaError_t LaunchDecode(const codec::DecodeJob&, cudaStream_t) asm(
    "__wrap__ZN5ferry8internal5codec12LaunchDecodeERKNS1_3JobISt4byteKS3_"
    "EEP11CUstream_st");
cudaError_t LaunchDecode(const codec::DecodeJob& job, cudaStream_t stream) {
  return Launch(stream, [&](Stream& on) {
    return on.LaunchHostKernel(
        "decode",
        {Access::Write(job.plain, job.plain_size),
         Access::Read(job.primary, job.capacity),
         Access::Read(job.overflow, job.overflow_size)},
        [job] { FERRY_EXPECT_OK(codec::RunOnHost(job)); });
  });
}

cudaError_t
LaunchChecksum(const void*, size_t, uint64_t*, size_t, cudaStream_t) asm(
    "__wrap__ZN5ferry8internal14LaunchChecksumEPKvmPmmP11CUstream_st");
cudaError_t LaunchChecksum(const void* data, size_t size, uint64_t* parts,
                           size_t count, cudaStream_t stream) {
  return Launch(stream, [&](Stream& on) {
    return on.LaunchHostKernel(
        "checksum",
        {Access::Read(data, size),
         Access::Write(parts, count * sizeof(uint64_t))},
        [=] {
          std::fill_n(parts, count, 0);
          const auto* bytes = static_cast<const unsigned char*>(data);
          for (size_t i = 0; 8 * i < size; ++i) {
            parts[i % count] += internal::ChecksumTerm(
                internal::UnalignedWord(bytes, size, i), i);
          }
        });
  });
}

}  // namespace ferry::testing
