#include "ferry/memory/buffers/bucket_layout.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/tensor.h"

namespace ferry {
namespace {

constexpr size_t kMaxRanks = size_t{1} << 24;
constexpr size_t kParamMultiple = 64;
constexpr size_t kBucketMultiple = 128;
constexpr size_t kBandwidthMultiple = 65536;
constexpr size_t kSmallestDefaultBucket = 40'000'000;
constexpr size_t kDefaultBucketPerRank = 1'000'000;

absl::Status Check(const BucketOptions& options) {
  if (options.data_parallel_size == 0 ||
      options.data_parallel_size > kMaxRanks) {
    return absl::InvalidArgumentError(
        absl::StrCat("data_parallel_size is ", options.data_parallel_size,
                     "; give the number of ranks, 1 to ", kMaxRanks));
  }
  if (options.bucket_size == 0) {
    return absl::InvalidArgumentError(
        "bucket_size is 0; give a number of elements, or leave it unset");
  }
  if (options.pad_for_bandwidth && !options.use_distributed_optimizer) {
    return absl::InvalidArgumentError(
        "pad_for_bandwidth pads only the distributed optimizer's buckets; set "
        "use_distributed_optimizer too");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<BucketLayout> BucketLayout::Plan(
    absl::Span<const ParamSpec> params, const BucketOptions& options) {
  FERRY_RETURN_IF_ERROR(Check(options));
  const size_t ranks = options.data_parallel_size;
  const size_t bucket_size = options.bucket_size.value_or(
      std::max(kSmallestDefaultBucket, kDefaultBucketPerRank * ranks));
  size_t param_multiple = 1;
  size_t bucket_multiple = 1;
  if (options.use_distributed_optimizer) {
    param_multiple = kParamMultiple;
    bucket_multiple =
        std::lcm(ranks, options.pad_for_bandwidth ? kBandwidthMultiple
                                                  : kBucketMultiple);
  }

  BucketLayout layout;
  layout.params.resize(params.size());
  size_t end = 0;
  Bucket open;
  const auto close_bucket = [&] {
    if (open.params.empty()) return;
    end = RoundUp(end, bucket_multiple);
    open.numel = end - open.start;
    layout.buckets.push_back(std::exchange(open, Bucket{.start = end}));
  };
  for (size_t i = params.size(); i-- > 0;) {
    const ParamSpec& spec = params[i];
    const absl::StatusOr<Layout> shape =
        Layout::Contiguous(DType::kBytes, spec.shape);
    if (!shape.ok()) {
      return Annotate(shape.status(),
                      absl::StrCat("parameter \"", spec.name, "\""));
    }
    // The stages that share it must cut it into the same shards.
    const bool alone =
        spec.shared_embedding && options.use_distributed_optimizer;
    if (alone) close_bucket();
    const size_t start = RoundUp(end, param_multiple);
    if (!CheckedAdd(start + bucket_multiple, shape->numel())) {
      return absl::InvalidArgumentError(
          absl::StrCat("with parameter \"", spec.name, "\" the buffer exceeds ",
                       kMaxBytes, " elements; check the shapes"));
    }
    end = start + shape->numel();
    layout.params[i] = {.start = start,
                        .numel = shape->numel(),
                        .bucket = layout.buckets.size()};
    open.params.push_back(i);
    if (alone || end - open.start >= bucket_size) {
      close_bucket();
    }
  }
  close_bucket();
  layout.numel = end;
  return layout;
}

}  // namespace ferry
