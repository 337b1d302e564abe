#include "ferry/memory/residency/slot_plan.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <tuple>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"

namespace ferry::internal {
namespace {

void MergeRanges(absl::Span<const SlotPlan::Range> ranges, SlotPlan& plan) {
  std::vector<size_t> order(ranges.size());
  std::iota(order.begin(), order.end(), 0);
  // Empty ranges come last, where they merge with nothing.
  std::ranges::sort(order, {}, [&](size_t i) {
    const SlotPlan::Range& range = ranges[i];
    return std::tuple(range.begin == range.end, range.storage, range.begin);
  });
  plan.extent_of_range.resize(ranges.size());
  for (const size_t i : order) {
    const SlotPlan::Range& range = ranges[i];
    SlotPlan::Extent* last =
        plan.extents.empty() ? nullptr : &plan.extents.back();
    if (last != nullptr && range.begin != range.end &&
        last->storage == range.storage &&
        range.begin < last->begin + last->size) {
      last->size = std::max(last->size, range.end - last->begin);
      last->shared |= last->group != range.group;
    } else {
      plan.extents.push_back({.storage = range.storage,
                              .begin = range.begin,
                              .size = range.end - range.begin,
                              .group = range.group});
    }
    plan.extent_of_range[i] = plan.extents.size() - 1;
  }
}

}  // namespace

absl::StatusOr<SlotPlan> SlotPlan::Make(absl::Span<const Range> ranges,
                                        size_t groups, size_t budget) {
  if (groups == 0) {
    return absl::InvalidArgumentError(
        "there is nothing to stream; give one or more groups of weights");
  }
  SlotPlan plan;
  MergeRanges(ranges, plan);

  std::vector<size_t> group_bytes(groups);
  for (Extent& extent : plan.extents) {
    if (extent.size == 0) continue;
    size_t& end = extent.shared ? plan.shared_bytes : group_bytes[extent.group];
    const size_t padding =
        (extent.begin % kAlignment + kAlignment - end % kAlignment) %
        kAlignment;
    extent.device_offset = end + padding;
    if (!CheckedAdd(extent.device_offset, extent.size)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "group ", extent.group, " exceeds ", FormatBytes(kMaxBytes)));
    }
    end = extent.device_offset + extent.size;
  }

  const auto largest = std::ranges::max_element(group_bytes);
  plan.slot_bytes = *largest;
  const size_t least = plan.slot_bytes + plan.shared_bytes;
  if (budget < least) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the device budget for weights is ", FormatBytes(budget),
        ", but group ", largest - group_bytes.begin(), " takes ",
        FormatBytes(plan.slot_bytes),
        " and the weights that groups share take ",
        FormatBytes(plan.shared_bytes), "; raise residency.device_budget to ",
        FormatBytesExactly(least), " or, to overlap fetching with compute, to ",
        FormatBytesExactly(least + plan.slot_bytes)));
  }
  plan.slots =
      plan.slot_bytes == 0
          ? groups
          : std::min(groups, (budget - plan.shared_bytes) / plan.slot_bytes);
  return plan;
}

}  // namespace ferry::internal
