#ifndef FERRY_MEMORY_BUFFERS_BUCKET_LAYOUT_H_
#define FERRY_MEMORY_BUFFERS_BUCKET_LAYOUT_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace ferry {

struct ParamSpec {
  std::string name;
  std::vector<int64_t> shape;
  // An embedding that pipeline stages share. Under the distributed optimizer it
  // gets a bucket to itself.
  bool shared_embedding = false;
};

struct BucketOptions {
  size_t data_parallel_size = 1;
  // A bucket ends with the parameter that brings it to this many elements.
  // Unset: max(40,000,000, 1,000,000 x data_parallel_size).
  std::optional<size_t> bucket_size;
  // Starts each parameter on a multiple of 64 elements, and ends each bucket on
  // a multiple of lcm(data_parallel_size, 128), so that ranks get equal shards.
  bool use_distributed_optimizer = false;
  // Ends buckets on a multiple of 65,536 as well, which NCCL reduces faster
  // among many ranks. Needs use_distributed_optimizer.
  bool pad_for_bandwidth = false;
};

// Where each parameter lies in a flat buffer, by Megatron's rules: in reverse
// order, which is roughly the order in which gradients become ready, and cut
// into buckets. All positions are in elements.
struct BucketLayout {
  struct Param {
    size_t start = 0;
    size_t numel = 0;
    size_t bucket = 0;
  };
  struct Bucket {
    size_t start = 0;
    size_t numel = 0;            // With padding.
    std::vector<size_t> params;  // By rising position.
  };

  static absl::StatusOr<BucketLayout> Plan(absl::Span<const ParamSpec> params,
                                           const BucketOptions& options);

  std::vector<Param> params;  // In the order given to Plan.
  std::vector<Bucket> buckets;
  size_t numel = 0;  // With padding.
};

}  // namespace ferry

#endif  // FERRY_MEMORY_BUFFERS_BUCKET_LAYOUT_H_
