#include "ferry/memory/codec/codec.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/codec/cuda_launcher.h"
#include "ferry/memory/codec/format.h"
#include "ferry/memory/codec/host_kernels.h"
#include "ferry/memory/codec/job.h"
#include "ferry/memory/codec/kind.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/storage.h"

namespace ferry {
namespace {

namespace codec = internal::codec;

absl::Status CheckSpace(absl::string_view name, const Storage& storage,
                        MemorySpace space, const Device& device) {
  if (storage.space() != space) {
    return absl::InvalidArgumentError(
        absl::StrCat("the codec's ", name, " must be ", MemorySpaceName(space),
                     " memory, not ", MemorySpaceName(storage.space())));
  }
  if (space == MemorySpace::kDevice &&
      (storage.device()->kind() != device.kind() ||
       storage.device()->ordinal() != device.ordinal())) {
    return absl::InvalidArgumentError(
        absl::StrCat("the codec's ", name, " is on ", storage.device()->name(),
                     ", but the stream is on ", device.name()));
  }
  return absl::OkStatus();
}

absl::Status CheckPlain(const PlainRange& plain, const Device& device) {
  const size_t size = plain.storage == nullptr ? 0 : plain.storage->size();
  if (plain.offset > size || plain.size > size - plain.offset) {
    return absl::OutOfRangeError(absl::StrCat(
        "the codec's plain data, ", plain.size, " bytes from offset ",
        plain.offset, ", does not lie within its storage of ", size, " bytes"));
  }
  if (plain.size == 0) return absl::OkStatus();
  return CheckSpace("plain data", *plain.storage, MemorySpace::kDevice, device);
}

// `rule` is the function that gives `least`.
absl::Status CheckCoded(absl::string_view name, const Storage& storage,
                        MemorySpace space, size_t least, absl::string_view rule,
                        const Device& device) {
  if (storage.size() < least) {
    return absl::InvalidArgumentError(
        absl::StrCat("the codec's ", name, " has ", storage.size(),
                     " bytes, but needs ", least, "; see ", rule));
  }
  if (reinterpret_cast<uintptr_t>(storage.data()) % codec::kUnit != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the codec's ", name, " must start at a multiple of ",
                     codec::kUnit, " bytes"));
  }
  return CheckSpace(name, storage, space, device);
}

// `spill` may be null.
template <typename Job>
absl::StatusOr<Job> MakeJob(const PlainRange& plain, const Storage& primary,
                            const Storage* spill, const Device& device) {
  FERRY_RETURN_IF_ERROR(device.health());
  Job job;
  FERRY_ASSIGN_OR_RETURN(job.kind,
                         codec::CheckCodable(plain.dtype, plain.size));
  FERRY_RETURN_IF_ERROR(CheckPlain(plain, device));
  FERRY_RETURN_IF_ERROR(CheckCoded("primary", primary, MemorySpace::kDevice,
                                   MinCapacity(plain.dtype, plain.size),
                                   "MinCapacity", device));
  job.primary = primary.data();
  job.capacity =
      RoundDown(std::min(primary.size(), MaxCodedSize(plain.dtype, plain.size)),
                codec::kUnit);
  if (plain.size > 0) {
    job.plain = plain.storage->data() + plain.offset;
    job.plain_size = plain.size;
    if (job.plain < job.primary + job.capacity &&
        job.primary < job.plain + plain.size) {
      return absl::InvalidArgumentError(
          "the codec's plain data and primary overlap; it cannot work in "
          "place");
    }
  }
  if (spill != nullptr) {
    const size_t size = SpillSize(plain.dtype, plain.size, primary.size());
    FERRY_RETURN_IF_ERROR(CheckCoded("spill", *spill, MemorySpace::kPinned,
                                     size, "SpillSize", device));
    job.overflow = spill->data() + codec::kSpillHeaderBytes;
    job.overflow_size = size - codec::kSpillHeaderBytes;
  }
  return job;
}

absl::Status Launch(const codec::EncodeJob& job, std::byte* spill,
                    [[maybe_unused]] codec::CudaLauncher& cuda,
                    Stream& stream) {
#if FERRY_WITH_CUDA
  if (stream.device().kind() == DeviceKind::kCuda) {
    return cuda.Encode(job, reinterpret_cast<uint64_t*>(spill), stream);
  }
#endif
  return stream.LaunchHostKernel(
      "encode",
      {Access::Read(job.plain, job.plain_size),
       Access::Write(job.primary, job.capacity),
       Access::Write(spill, codec::kSpillHeaderBytes + job.overflow_size)},
      [job, spill] {
        const uint64_t size = codec::RunOnHost(job);
        std::memcpy(spill, &size, sizeof(size));
      });
}

absl::Status Launch(const codec::DecodeJob& job, Stream& stream) {
#if FERRY_WITH_CUDA
  if (stream.device().kind() == DeviceKind::kCuda) {
    return codec::CudaLauncher::Decode(job, stream);
  }
#endif
  return stream.LaunchHostKernel(
      "decode",
      {Access::Write(job.plain, job.plain_size),
       Access::Read(job.primary, job.capacity),
       Access::Read(job.overflow, job.overflow_size)},
      [job, device = &stream.device()] {
        // Sticky, like a fault in a CUDA kernel.
        device->Fail(codec::RunOnHost(job));
      });
}

}  // namespace

Codec::Codec() : cuda_(std::make_unique<codec::CudaLauncher>()) {}

Codec::~Codec() = default;

absl::Status Codec::Encode(const PlainRange& src, const Storage& primary,
                           const Storage& spill, Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(
      const auto job,
      MakeJob<codec::EncodeJob>(src, primary, &spill, stream.device()));
  FERRY_RETURN_IF_ERROR(Launch(job, spill.data(), *cuda_, stream));
  primary.MarkModified();
  spill.MarkModified();
  return absl::OkStatus();
}

absl::Status Codec::Decode(const PlainRange& dst, const Storage& primary,
                           const Storage& spill, Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(
      const auto job,
      MakeJob<codec::DecodeJob>(dst, primary, spill ? &spill : nullptr,
                                stream.device()));
  if (dst.size == 0) return absl::OkStatus();
  FERRY_RETURN_IF_ERROR(Launch(job, stream));
  dst.storage->MarkModified();
  return absl::OkStatus();
}

absl::StatusOr<size_t> Codec::ReadCodedSize(const Storage& spill) {
  uint64_t size = 0;
  if (spill.space() != MemorySpace::kPinned || spill.size() < sizeof(size)) {
    return absl::InvalidArgumentError(
        "the coded size is read from the pinned spill that Encode was given");
  }
  FERRY_RETURN_IF_ERROR(spill.device()->NoteHostAccess(
      "read the coded size", Access::Read(spill.data(), sizeof(size))));
  std::memcpy(&size, spill.data(), sizeof(size));
  return size;
}

}  // namespace ferry
