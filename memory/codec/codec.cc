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
#include "ferry/memory/tensor.h"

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
      !device.CheckSameGpu(*storage.device(), name).ok()) {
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

absl::Status CheckCodedSize(const Tensor& coded_size) {
  if (coded_size.space() == MemorySpace::kPinned &&
      coded_size.dtype() == DType::kUInt64 && coded_size.numel() == 1 &&
      reinterpret_cast<uintptr_t>(coded_size.data()) % sizeof(uint64_t) == 0) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the compressed size goes to one aligned uint64 in pinned "
                   "memory, not to ",
                   coded_size.layout().ToString(), " in ",
                   MemorySpaceName(coded_size.space()), " memory"));
}

absl::StatusOr<size_t> ReadSize(const Storage& storage, size_t offset) {
  uint64_t size = 0;
  const std::byte* word = storage.data() + offset;
  FERRY_RETURN_IF_ERROR(storage.device()->NoteHostAccess(
      "read the compressed size", Access::Read(word, sizeof(size))));
  std::memcpy(&size, word, sizeof(size));
  return size;
}

absl::Status Launch(const codec::EncodeJob& job, std::byte* coded_size,
                    [[maybe_unused]] codec::CudaLauncher& cuda,
                    Stream& stream) {
#if FERRY_WITH_CUDA
  if (stream.device().kind() == DeviceKind::kCuda) {
    return cuda.Encode(job, reinterpret_cast<uint64_t*>(coded_size), stream);
  }
#endif
  return stream.LaunchHostKernel(
      "encode",
      {Access::Read(job.plain, job.plain_size),
       Access::Write(job.primary, job.capacity),
       Access::Write(job.overflow, job.overflow_size),
       Access::Write(coded_size, sizeof(uint64_t))},
      [job, coded_size] {
        const uint64_t size = codec::RunOnHost(job);
        std::memcpy(coded_size, &size, sizeof(size));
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
                           const Storage& spill, Stream& stream,
                           const Tensor& coded_size) {
  FERRY_ASSIGN_OR_RETURN(
      const auto job,
      MakeJob<codec::EncodeJob>(src, primary, &spill, stream.device()));
  std::byte* size_word = spill.data();
  if (coded_size.storage()) {
    FERRY_RETURN_IF_ERROR(CheckCodedSize(coded_size));
    size_word = coded_size.data();
  }
  FERRY_RETURN_IF_ERROR(Launch(job, size_word, *cuda_, stream));
  for (const Storage* written : {&primary, &spill, &coded_size.storage()}) {
    written->MarkModified();
  }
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
  if (spill.space() != MemorySpace::kPinned ||
      spill.size() < sizeof(uint64_t)) {
    return absl::InvalidArgumentError(
        "the compressed size is read from the pinned spill that Encode was "
        "given");
  }
  return ReadSize(spill, 0);
}

absl::StatusOr<size_t> Codec::ReadCodedSize(const Tensor& coded_size) {
  FERRY_RETURN_IF_ERROR(CheckCodedSize(coded_size));
  return ReadSize(coded_size.storage(), coded_size.offset());
}

}  // namespace ferry
