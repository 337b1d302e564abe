#include "ferry/autograd_hooks/recompute/checksum.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/recompute/checksum_word.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

#if FERRY_WITH_CUDA
#include "ferry/autograd_hooks/recompute/checksum_kernel.h"
#include "ferry/memory/device/cuda/native.h"
#endif

namespace ferry::internal {
namespace {

// A part is one block of the CUDA kernel. This many fill the largest GPUs.
constexpr size_t kMaxParts = 256;
constexpr size_t kBytesPerPart = 32 * kKiB;

uint64_t SumOnHost(const unsigned char* data, size_t size) {
  uint64_t sum = 0;
  size_t index = 0;
  for (; index < size / 8; ++index) {
    uint64_t word = 0;
    std::memcpy(&word, data + 8 * index, sizeof(word));
    sum += ChecksumTerm(word, index);
  }
  if (size % 8 == 0) return sum;
  return sum + ChecksumTerm(UnalignedWord(data, size, index), index);
}

absl::Status Launch(const Tensor& dense, const Storage& parts, Stream& stream) {
  const auto* data = dense.data<const unsigned char>();
  const size_t size = dense.span_bytes();
  auto* words = reinterpret_cast<uint64_t*>(parts.data());
#if FERRY_WITH_CUDA
  if (Device& device = stream.device(); device.kind() == DeviceKind::kCuda) {
    const ScopedCudaDevice scope(device.ordinal());
    FERRY_RETURN_IF_ERROR(
        CudaStatus(device, scope.error(), "selecting the GPU"));
    return CudaStatus(
        device,
        LaunchChecksum(data, size, words, parts.size() / sizeof(uint64_t),
                       NativeStream(stream)),
        "launching the checksum");
  }
#endif
  return stream.LaunchHostKernel(
      "checksum",
      {Access::Read(data, size), Access::Write(words, sizeof(uint64_t))},
      [data, size, words] { *words = SumOnHost(data, size); });
}

}  // namespace

absl::StatusOr<Checksum> Checksum::Take(const Tensor& tensor,
                                        TransferEngine& engine,
                                        Stream& stream) {
  Tensor dense = tensor;
  // The gaps between its elements may never have been written.
  if (tensor.nbytes() < tensor.span_bytes()) {
    FERRY_ASSIGN_OR_RETURN(dense, engine.allocator().AllocateTensor(
                                      tensor.dtype(), tensor.shape(), stream));
    FERRY_RETURN_IF_ERROR(engine.Copy(dense, tensor, stream).status());
  }
  const size_t count =
      stream.device().kind() == DeviceKind::kCuda
          ? std::min(kMaxParts, 1 + dense.span_bytes() / kBytesPerPart)
          : 1;
  Checksum checksum;
  FERRY_ASSIGN_OR_RETURN(
      checksum.parts_, engine.pinned_pool().Allocate(count * sizeof(uint64_t)));
  FERRY_RETURN_IF_ERROR(Launch(dense, checksum.parts_, stream));
  const absl::StatusOr<Fence> done = stream.Record();
  if (!done.ok()) {
    // There is no fence with which to protect the parts.
    stream.device().Fail(stream.Synchronize());
    return done.status();
  }
  checksum.done_ = *done;
  checksum.parts_.RecordFence(*done);
  if (dense.storage().stream() != &stream) dense.storage().RecordFence(*done);
  return checksum;
}

absl::StatusOr<uint64_t> Checksum::Read() const {
  FERRY_RETURN_IF_ERROR(parts_.device()->NoteHostAccess(
      "read a checksum", Access::Read(parts_.data(), parts_.size())));
  const auto* words = reinterpret_cast<const uint64_t*>(parts_.data());
  const size_t count = parts_.size() / sizeof(uint64_t);
  return std::accumulate(words, words + count, uint64_t{0});
}

}  // namespace ferry::internal
