#include "ferry/memory/buffers/flat_buffer.h"

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/buffers/bucket_layout.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {
namespace {

// The elements of `data` from `start` on, in the given shape.
absl::StatusOr<Tensor> Slice(const Tensor& data, size_t start,
                             absl::Span<const int64_t> shape) {
  return Tensor::View(data.storage(), data.dtype(), shape,
                      start * SizeOf(data.dtype()));
}

}  // namespace

absl::StatusOr<FlatBuffer> FlatBuffer::Create(
    TransferEngine& engine, DType dtype, absl::Span<const ParamSpec> params,
    const BucketOptions& options, Stream& stream) {
  FERRY_RETURN_IF_ERROR(engine.device().CheckStream(stream));
  FlatBuffer flat;
  flat.options_ = options;
  FERRY_ASSIGN_OR_RETURN(flat.layout_, BucketLayout::Plan(params, options));
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("creating a flat buffer"));
  FERRY_ASSIGN_OR_RETURN(
      flat.data_,
      engine.allocator().AllocateTensor(
          dtype, {static_cast<int64_t>(flat.layout_.numel)}, stream));
  for (size_t i = 0; i < params.size(); ++i) {
    FERRY_ASSIGN_OR_RETURN(
        flat.views_.emplace_back(),
        Slice(flat.data_, flat.layout_.params[i].start, params[i].shape));
  }
  for (const BucketLayout::Bucket& bucket : flat.layout_.buckets) {
    FERRY_ASSIGN_OR_RETURN(
        flat.buckets_.emplace_back(),
        Slice(flat.data_, bucket.start, {static_cast<int64_t>(bucket.numel)}));
  }
  FERRY_RETURN_IF_ERROR(flat.Zero(stream));
  return flat;
}

absl::StatusOr<Tensor> FlatBuffer::Shard(size_t bucket, size_t rank) const {
  if (!options_.use_distributed_optimizer) {
    return absl::FailedPreconditionError(
        "these buckets are not padded to equal shards; create the buffer with "
        "use_distributed_optimizer");
  }
  if (bucket >= buckets_.size() || rank >= options_.data_parallel_size) {
    return absl::OutOfRangeError(
        absl::StrCat("there is no shard for bucket ", bucket, " and rank ",
                     rank, "; there are ", buckets_.size(), " buckets and ",
                     options_.data_parallel_size, " ranks"));
  }
  const BucketLayout::Bucket& whole = layout_.buckets[bucket];
  const size_t numel = whole.numel / options_.data_parallel_size;
  return Slice(data_, whole.start + rank * numel,
               {static_cast<int64_t>(numel)});
}

absl::Status FlatBuffer::Zero(Stream& stream) const {
  if (data_.numel() == 0) return absl::OkStatus();
  const Storage& storage = data_.storage();
  FERRY_RETURN_IF_ERROR(storage.device()->CheckStream(stream));
  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream.IsCapturing());
  if (!capturing) {
    FERRY_ASSIGN_OR_RETURN(FenceSet uses, storage.RecordedUses());
    if (storage.stream() != &stream) {
      FERRY_ASSIGN_OR_RETURN(const Fence owner, storage.stream()->Record());
      uses.Add(owner);
      storage.RecordStream(stream);
    }
    FERRY_RETURN_IF_ERROR(stream.WaitFor(uses));
  }
  FERRY_RETURN_IF_ERROR(stream.Fill(data_.data(), 0, data_.nbytes()));
  storage.MarkModified();
  return absl::OkStatus();
}

}  // namespace ferry
