#ifndef FERRY_MEMORY_BUFFERS_FLAT_BUFFER_H_
#define FERRY_MEMORY_BUFFERS_FLAT_BUFFER_H_

#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/buffers/bucket_layout.h"  // IWYU pragma: export
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

// One flat device allocation, with a view for each parameter and each bucket.
// A bucket is contiguous, so NCCL can reduce or gather it in place. Immutable;
// addresses never change.
class FlatBuffer {
 public:
  // Allocates on `stream`, and zeroes in its order. Never blocks. Refused under
  // graph capture.
  static absl::StatusOr<FlatBuffer> Create(TransferEngine& engine, DType dtype,
                                           absl::Span<const ParamSpec> params,
                                           const BucketOptions& options,
                                           Stream& stream);

  // Everything, padding included, with one dimension.
  const Tensor& data() const { return data_; }

  // In the order, and with the shapes, given to Create.
  absl::Span<const Tensor> views() const { return views_; }

  // With one dimension. The first holds the last parameters.
  absl::Span<const Tensor> buckets() const { return buckets_; }

  // A rank's part of a bucket, for an in-place reduce-scatter or all-gather.
  // Needs BucketOptions::use_distributed_optimizer.
  absl::StatusOr<Tensor> Shard(size_t bucket, size_t rank) const;

  // Zeroes everything in `stream`'s order, after the streams and fences that
  // are recorded on data().storage(): record the stream that reduces there,
  // once. Under graph capture it waits for nothing. Never blocks.
  absl::Status Zero(Stream& stream) const;

  const BucketLayout& layout() const { return layout_; }

 private:
  FlatBuffer() = default;

  BucketOptions options_;
  BucketLayout layout_;
  Tensor data_;
  std::vector<Tensor> views_;
  std::vector<Tensor> buckets_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_BUFFERS_FLAT_BUFFER_H_
