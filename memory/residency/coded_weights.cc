#include "ferry/memory/residency/coded_weights.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

constexpr size_t kChunkSize = 32 * kMiB;

// A smaller weight crosses PCIe in the time that it takes to launch a kernel.
constexpr size_t kLeastSize = 128 * kKiB;

// A chunk that does not shrink to this is not worth its pinned memory.
size_t CapacityOf(DType dtype, size_t size) {
  return RoundUp(std::max(size / 8 * 7, MinCapacity(dtype, size)),
                 Device::kAlignment);
}

// Chunks are about equal, so that none is too small to shrink.
size_t ChunkSizeOf(size_t size) {
  const size_t chunks = (size + kChunkSize - 1) / kChunkSize;
  return RoundUp((size + chunks - 1) / chunks, Device::kAlignment);
}

}  // namespace

absl::Status CodedWeights::Add(const WeightPiece& piece, DType dtype) {
  if (Has(piece) || !IsCodable(dtype) || piece.size < kLeastSize) {
    return absl::OkStatus();
  }
  if (stream_ == nullptr) {
    FERRY_ASSIGN_OR_RETURN(
        stream_, engine_.device().CreateStream({.name = "weight decoder",
                                                .high_priority = true,
                                                .may_be_captured = false}));
  }
  Image image = {.dtype = dtype, .chunks = {}};
  const size_t stride = ChunkSizeOf(piece.size);
  for (size_t offset = 0; offset < piece.size; offset += stride) {
    const size_t size = std::min(stride, piece.size - offset);
    FERRY_ASSIGN_OR_RETURN(
        Storage coded,
        Encode(*piece.host, piece.host_offset + offset, size, dtype));
    if (!coded) return absl::OkStatus();
    image.chunks.push_back({size, std::move(coded)});
  }
  FERRY_RETURN_IF_ERROR(
      GrowStaging(CapacityOf(dtype, image.chunks.front().size)));
  images_.emplace(KeyOf(piece), std::move(image));
  return absl::OkStatus();
}

absl::StatusOr<Storage> CodedWeights::Encode(const Storage& host, size_t offset,
                                             size_t size, DType dtype) {
  Stream& stream = *stream_;
  const size_t capacity = CapacityOf(dtype, size);
  FERRY_ASSIGN_OR_RETURN(const Storage plain,
                         engine_.allocator().Allocate(size, stream));
  FERRY_ASSIGN_OR_RETURN(const Storage primary,
                         engine_.allocator().Allocate(capacity, stream));
  FERRY_ASSIGN_OR_RETURN(
      const Storage spill,
      engine_.pinned_pool().Allocate(SpillSize(dtype, size, capacity)));
  FERRY_ASSIGN_OR_RETURN(const Fence allocated, stream.Record());
  FERRY_ASSIGN_OR_RETURN(
      const Fence uploaded,
      engine_.Bulk({{&plain, 0, &host, offset, size}}, allocated));
  FERRY_RETURN_IF_ERROR(stream.WaitFor(uploaded));
  FERRY_RETURN_IF_ERROR(
      codec_.Encode(PlainRange::Of(plain, dtype), primary, spill, stream));
  FERRY_ASSIGN_OR_RETURN(const Fence encoded, RecordAfterKernel());
  const absl::Status finished = encoded.Synchronize();
  // The kernel may still be writing the spill.
  engine_.device().Fail(finished);
  FERRY_RETURN_IF_ERROR(finished);
  FERRY_ASSIGN_OR_RETURN(const size_t coded_size, Codec::ReadCodedSize(spill));
  if (coded_size > capacity) return Storage();
  FERRY_ASSIGN_OR_RETURN(Storage coded,
                         engine_.pinned_pool().Allocate(coded_size));
  FERRY_ASSIGN_OR_RETURN(
      const Fence stored,
      engine_.Bulk({{&coded, 0, &primary, 0, coded_size}}, encoded));
  FERRY_RETURN_IF_ERROR(stored.Synchronize());
  return coded;
}

// If this fails, nothing can be ordered after that kernel.
absl::StatusOr<Fence> CodedWeights::RecordAfterKernel() {
  absl::StatusOr<Fence> fence = stream_->Record();
  engine_.device().Fail(fence.status());
  return fence;
}

absl::Status CodedWeights::GrowStaging(size_t size) {
  for (Staging& staging : staging_) {
    if (staging.bytes.size() >= size) continue;
    FERRY_ASSIGN_OR_RETURN(Storage larger,
                           engine_.allocator().Allocate(size, *stream_));
    FERRY_ASSIGN_OR_RETURN(staging.vacated, stream_->Record());
    staging.bytes = std::move(larger);
  }
  return absl::OkStatus();
}

absl::Status CodedWeights::Fetch(const WeightPiece& piece, const Storage& slot,
                                 FenceSet& after, const BulkOptions& options) {
  const Image& image = images_.at(KeyOf(piece));
  FERRY_RETURN_IF_ERROR(stream_->WaitFor(after));
  size_t offset = piece.device_offset;
  for (const auto& [size, coded] : image.chunks) {
    auto& [bytes, vacated] = staging_[turn_++ % staging_.size()];
    FERRY_ASSIGN_OR_RETURN(
        vacated,
        engine_.Bulk({{&bytes, 0, &coded, 0, coded.size()}}, vacated, options));
    FERRY_RETURN_IF_ERROR(stream_->WaitFor(vacated));
    const Storage primary = Storage::WrapDevice(
        bytes.data(), CapacityOf(image.dtype, size), *stream_);
    FERRY_RETURN_IF_ERROR(Codec::Decode({&slot, offset, size, image.dtype},
                                        primary, Storage(), *stream_));
    FERRY_ASSIGN_OR_RETURN(vacated, RecordAfterKernel());
    after.Add(vacated);
    offset += size;
  }
  return absl::OkStatus();
}

size_t CodedWeights::device_bytes() const {
  return staging_[0].bytes.size() + staging_[1].bytes.size();
}

}  // namespace ferry::internal
