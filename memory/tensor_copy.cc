// TransferEngine's copies between tensors: the choice of a path for each layout
// and pair of memory spaces.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/strided_plan.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {
namespace {

// Pageable memory passes through pinned blocks of this size, this many at once.
constexpr size_t kBounceSize = 4 * kMiB;
constexpr size_t kBounceDepth = 2;

absl::Status CheckCopy(const Tensor& dst, const Tensor& src) {
  if (dst.dtype() != src.dtype() || dst.shape() != src.shape()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot copy ", src.layout().ToString(), " into ",
        dst.layout().ToString(), ": the dtypes and shapes must be the same"));
  }
  if (dst.numel() == 0) return absl::OkStatus();
  if (dst.space() == MemorySpace::kPageable ||
      src.space() == MemorySpace::kPageable) {
    return absl::InvalidArgumentError(
        "a copy from or to pageable memory would block the host; use pinned "
        "memory, or CopyFromHost and CopyToHost");
  }
  if (dst.data() < src.data() + src.span_bytes() &&
      src.data() < dst.data() + dst.span_bytes()) {
    return absl::InvalidArgumentError(
        "the source and the destination of a copy overlap");
  }
  return absl::OkStatus();
}

absl::Status CheckHostSize(const Tensor& tensor, size_t size) {
  if (size == tensor.nbytes()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(tensor.layout().ToString(), " has ", tensor.nbytes(),
                   " bytes, but the host memory has ", size));
}

absl::StatusOr<Tensor> ByteRange(const Tensor& dense, size_t offset,
                                 size_t size) {
  return Tensor::View(dense.storage(), DType::kBytes,
                      {static_cast<int64_t>(size)}, dense.offset() + offset);
}

}  // namespace

absl::StatusOr<Fence> TransferEngine::Copy(const Tensor& dst, const Tensor& src,
                                           Stream& stream) {
  FERRY_RETURN_IF_ERROR(device().CheckStream(stream));
  const internal::HostScope scope(host_clock(), internal::HostWork::kCopies);
  FERRY_RETURN_IF_ERROR(CheckCopy(dst, src));
  if (dst.numel() == 0) return Fence();
  const CopyRegion region{&dst.storage(), dst.offset(), &src.storage(),
                          src.offset(), src.nbytes()};
  const bool own =
      dst.storage().stream() == &stream && src.storage().stream() == &stream;

  if (!dst.is_contiguous() || !src.is_contiguous()) {
    FERRY_ASSIGN_OR_RETURN(const StridedCopy plan,
                           internal::PlanStridedCopy(dst, src));
    if (!internal::IsFlat(plan)) {
      if (own) {
        FERRY_RETURN_IF_ERROR(stream.CopyStrided(plan));
        dst.storage().MarkModified();
        return Fence();
      }
      // A kernel's scattered accesses are slow over PCIe, so a large
      // device tensor takes the pinned side's dense layout first.
      const Tensor& pinned = dst.space() == MemorySpace::kPinned ? dst : src;
      if (dst.space() != src.space() && pinned.is_contiguous() &&
          src.nbytes() > express_limit()) {
        FERRY_RETURN_IF_ERROR(stream.RefuseCapture("a transfer"));
        FERRY_ASSIGN_OR_RETURN(
            const Tensor dense,
            allocator().AllocateTensor(src.dtype(), src.shape(), stream));
        FERRY_RETURN_IF_ERROR(Copy(dense, src, stream).status());
        FERRY_ASSIGN_OR_RETURN(Fence second, Copy(dst, dense, stream));
        return second.empty() ? stream.Record() : std::move(second);
      }
      // The region stands for the two storages; `plan` says which bytes move.
      CopyRegion touched = region;
      touched.size = std::min(src.nbytes(), src.span_bytes());
      return InStream({touched}, stream, "express",
                      [&](const auto&) { return stream.CopyStrided(plan); });
    }
  }

  if (own) {
    FERRY_RETURN_IF_ERROR(stream.Copy({dst.data(), src.data(), region.size}));
    dst.storage().MarkModified();
    return Fence();
  }
  if (region.size <= express_limit()) return Express({region}, stream);
  if (dst.space() == src.space()) {
    return InStream({region}, stream, "plain copy",
                    [&](const auto& copies) { return stream.Copy(copies[0]); });
  }
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("a transfer"));
  FERRY_ASSIGN_OR_RETURN(const Fence ready, stream.Record());
  FERRY_ASSIGN_OR_RETURN(Fence done, Bulk({region}, ready));
  FERRY_RETURN_IF_ERROR(stream.WaitFor(done));
  return done;
}

absl::Status TransferEngine::CopyFromHost(const Tensor& dst, const void* src,
                                          size_t size, Stream& stream) {
  FERRY_RETURN_IF_ERROR(device().CheckStream(stream));
  const internal::HostScope scope(host_clock(), internal::HostWork::kCopies);
  FERRY_RETURN_IF_ERROR(CheckHostSize(dst, size));
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("a copy from the host"));
  if (!dst.is_contiguous()) {
    FERRY_ASSIGN_OR_RETURN(
        const Tensor dense,
        allocator().AllocateTensor(dst.dtype(), dst.shape(), stream));
    FERRY_RETURN_IF_ERROR(CopyFromHost(dense, src, size, stream));
    return Copy(dst, dense, stream).status();
  }
  std::deque<std::pair<Tensor, Fence>> in_flight;
  for (size_t done = 0; done < size; done += kBounceSize) {
    const size_t length = std::min(kBounceSize, size - done);
    Tensor bounce;
    if (in_flight.size() < kBounceDepth) {
      FERRY_ASSIGN_OR_RETURN(Storage block, pinned_pool().Allocate(length));
      bounce = Tensor::Bytes(std::move(block));
    } else {
      FERRY_RETURN_IF_ERROR(in_flight.front().second.Synchronize());
      FERRY_ASSIGN_OR_RETURN(bounce,
                             ByteRange(in_flight.front().first, 0, length));
      in_flight.pop_front();
    }
    FERRY_RETURN_IF_ERROR(device().NoteHostAccess(
        "CopyFromHost", Access::Write(bounce.data(), length)));
    std::memcpy(bounce.data(), static_cast<const std::byte*>(src) + done,
                length);
    FERRY_ASSIGN_OR_RETURN(const Tensor part, ByteRange(dst, done, length));
    FERRY_ASSIGN_OR_RETURN(Fence fence, Copy(part, bounce, stream));
    in_flight.emplace_back(std::move(bounce), std::move(fence));
  }
  return absl::OkStatus();
}

absl::Status TransferEngine::CopyToHost(void* dst, size_t size,
                                        const Tensor& src, Stream& stream) {
  FERRY_RETURN_IF_ERROR(device().CheckStream(stream));
  const internal::HostScope scope(host_clock(), internal::HostWork::kCopies);
  FERRY_RETURN_IF_ERROR(CheckHostSize(src, size));
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("a copy to the host"));
  if (!src.is_contiguous()) {
    FERRY_ASSIGN_OR_RETURN(
        const Tensor dense,
        allocator().AllocateTensor(src.dtype(), src.shape(), stream));
    FERRY_RETURN_IF_ERROR(Copy(dense, src, stream).status());
    return CopyToHost(dst, size, dense, stream);
  }
  std::deque<std::pair<Tensor, Fence>> in_flight;
  for (size_t queued = 0, done = 0; done < size;) {
    if (queued < size && in_flight.size() < kBounceDepth) {
      const size_t length = std::min(kBounceSize, size - queued);
      FERRY_ASSIGN_OR_RETURN(Storage block, pinned_pool().Allocate(length));
      Tensor bounce = Tensor::Bytes(std::move(block));
      FERRY_ASSIGN_OR_RETURN(const Tensor part, ByteRange(src, queued, length));
      FERRY_ASSIGN_OR_RETURN(Fence fence, Copy(bounce, part, stream));
      in_flight.emplace_back(std::move(bounce), std::move(fence));
      queued += length;
      continue;
    }
    const auto& [bounce, fence] = in_flight.front();
    FERRY_RETURN_IF_ERROR(fence.Synchronize());
    FERRY_RETURN_IF_ERROR(device().NoteHostAccess(
        "CopyToHost", Access::Read(bounce.data(), bounce.nbytes())));
    std::memcpy(static_cast<std::byte*>(dst) + done, bounce.data(),
                bounce.nbytes());
    done += bounce.nbytes();
    in_flight.pop_front();
  }
  return absl::OkStatus();
}

}  // namespace ferry
