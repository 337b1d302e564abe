#include "ferry/autograd_hooks/planning/graph_profile.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ferry/autograd_hooks/planning/sizing.h"

namespace ferry::internal {
namespace {

// A share of the uncompressed size.
constexpr double kDrift = 0.015;

// A replay that waits for a copy would do so every time, and other GPUs may
// come to share the link.
constexpr double kLinkShare = 0.5;

// Recorded operations that take less than this share of forward are not all of
// it. The rest is compiled, say.
constexpr double kLeastRecordedShare = 0.125;

constexpr double kBackwardPerForward = 2;

void RemoveIdleTime(StepProfile& profile) {
  std::vector<StepProfile::Event>& events = profile.events;
  const size_t turn = std::ranges::find(events, StepProfile::EventKind::kUse,
                                        &StepProfile::Event::kind) -
                      events.begin();
  std::vector<int64_t> recorded(turn + 1);  // Just before each event.
  double busy = 0;
  for (const StepProfile::Recipe& recipe : profile.recipes) {
    if (!recipe.is_operation || recipe.position > turn) continue;
    recorded[recipe.position] += recipe.nanos;
    busy += static_cast<double>(recipe.nanos);
  }
  double forward = 0;
  double backward = 0;
  for (size_t i = 0; i < events.size(); ++i) {
    (i <= turn ? forward : backward) += events[i].compute_nanos;
  }
  if (busy >= forward || busy < kLeastRecordedShare * forward) return;
  const double shrink =
      std::min(kBackwardPerForward * busy / std::max(backward, 1.0), 1.0);
  for (size_t i = 0; i < events.size(); ++i) {
    int64_t& nanos = events[i].compute_nanos;
    nanos = i <= turn ? recorded[i] : static_cast<int64_t>(shrink * nanos);
  }
}

}  // namespace

StepProfile AsReplayed(StepProfile profile) {
  RemoveIdleTime(profile);
  profile.rates.download *= kLinkShare;
  for (StepProfile::Item& item : profile.items) {
    if (!MayBeCoded(item.dtype, item.span_size, item.placement)) continue;
    if (item.coded_size == 0) {
      item.coded_size = GuessCodedSize(item.dtype, item.span_size);
    }
    item.coded_size += static_cast<size_t>(kDrift * item.span_size);
  }
  return profile;
}

}  // namespace ferry::internal
