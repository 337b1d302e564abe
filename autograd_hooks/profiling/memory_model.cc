#include "ferry/autograd_hooks/profiling/memory_model.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <utility>
#include <vector>

#include "ferry/autograd_hooks/options.h"

namespace ferry::internal {

std::vector<int64_t> MemoryTrace::Lasting() const {
  std::vector<int64_t> lasting(calls.size());
  const size_t first =
      std::ranges::find_if(calls, &Call::is_use) - calls.begin();
  if (first == calls.size()) return lasting;
  int64_t least = calls.back().other;
  for (size_t i = calls.size(); i-- > first;) {
    lasting[i] = least = std::min(least, calls[i].other);
  }
  for (size_t i = first; i < calls.size(); ++i) lasting[i] -= least;
  return lasting;
}

bool MemoryModel::Learn(MemoryTrace trace) {
  if (trace.calls.empty()) return false;
  const std::vector<int64_t> lasting = trace.Lasting();
  bool changed = false;
  if (empty() || lasting.back() > gradients_.back()) {
    changed = empty() || lasting.back() > gradients_.back() * 9 / 8;
    gradients_ = lasting;
    for (size_t i = 1; i < lasting.size(); ++i) {
      largest_gradient_ =
          std::max(largest_gradient_, lasting[i] - lasting[i - 1]);
    }
  }
  if (trace.saved_bytes < trace_.saved_bytes / 16 * 15) return changed;
  working_.clear();
  int64_t peak = 0;
  for (size_t i = 0; i < lasting.size(); ++i) {
    working_.push_back(trace.calls[i].other - trace.base - lasting[i]);
    peak = std::max(peak, working_.back() + trace.calls[i].growth);
  }
  to_peak_.resize(working_.size());
  int64_t ahead = 0;
  for (size_t i = working_.size(); i-- > 0;) {
    ahead = std::max(ahead, working_[i] + trace.calls[i].growth);
    to_peak_[i] = ahead - working_[i];
  }
  changed |= std::abs(peak - peak_working_) > peak / 32;
  peak_working_ = peak;
  trace_ = std::move(trace);
  FindPeak(lasting);
  return changed;
}

void MemoryModel::FindPeak(const std::vector<int64_t>& lasting) {
  const auto floor = [&](size_t i) {
    return trace_.calls[i].floor - trace_.base - lasting[i];
  };
  peak_floor_ = 0;
  for (size_t i = 0; i < lasting.size(); ++i) {
    peak_floor_ = std::max(peak_floor_, floor(i));
  }
  peak_begin_ = peak_end_ = 0;
  for (uint32_t i = 0; i < lasting.size(); ++i) {
    if (floor(i) < peak_floor_ / 2) continue;
    if (peak_end_ == 0) peak_begin_ = i;
    peak_end_ = i + 1;
  }
}

size_t MemoryModel::Room(uint32_t call, Level level) const {
  if (peak_floor_ < level.card / 8 ||
      (call >= peak_begin_ && call < peak_end_)) {
    return kUnlimited;
  }
  // Short steps should not pay much for one that fills the card by itself.
  const int64_t room = std::max(level.card - level.base - peak_floor_ * 17 / 16,
                                level.card / 12);
  // Backward also holds what it has just fetched or recomputed.
  return room + (call < peak_begin_ ? 0 : peak_floor_ / 12);
}

// Some working tensors grow with the square of the length, and some, such as a
// weight's gradient on its way to being accumulated, do not shrink with it.
double MemoryModel::Scaled(int64_t bytes, double saved_bytes) const {
  const double scale = saved_bytes / std::max<size_t>(trace_.saved_bytes, 1);
  if (scale >= 1) return bytes * scale * std::sqrt(scale);
  return bytes * scale + std::min(bytes, largest_gradient_) * (1 - scale);
}

size_t MemoryModel::Growth(uint32_t call, double saved_bytes) const {
  // The allocator rounds sizes differently from step to step.
  const int64_t growth = trace_.calls[call].growth;
  return static_cast<size_t>(Scaled(growth + growth / 32, saved_bytes));
}

size_t MemoryModel::GrowthToPeak(uint32_t call, double saved_bytes) const {
  const int64_t growth = to_peak_[call];
  return static_cast<size_t>(Scaled(growth + growth / 32, saved_bytes));
}

StepProfile::Memory MemoryModel::At(uint32_t call, double saved_bytes,
                                    Level level) const {
  const double scale = saved_bytes / std::max<size_t>(trace_.saved_bytes, 1);
  const int64_t gradients =
      std::clamp<int64_t>(level.top - level.base, 0, gradients_[call]);
  const double other = level.base + gradients + scale * working_[call];
  const double reserve = level.target - other - Room(call, level);
  return {static_cast<size_t>(std::max(other, 0.0)),
          std::max(Growth(call, saved_bytes),
                   static_cast<size_t>(std::max(reserve, 0.0)))};
}

size_t MemoryModel::RoomAtTurn(double saved_bytes, Level level) const {
  // A loss saves and uses a few tensors.
  constexpr size_t kReach = 8;
  const auto& calls = trace_.calls;
  const size_t turn =
      std::ranges::find_if(calls, &MemoryTrace::Call::is_use) - calls.begin();
  size_t most = 0;
  for (size_t call = turn - std::min(turn, kReach);
       call < std::min(turn + kReach, calls.size()); ++call) {
    const StepProfile::Memory memory = At(call, saved_bytes, level);
    most = std::max(most, memory.other + memory.growth);
  }
  return level.target - std::min<size_t>(level.target, most);
}

size_t MemoryModel::Bound(double saved_bytes, Level level) const {
  const double bound = level.base + gradients_.back() +
                       Scaled(peak_working_ * 17 / 16, saved_bytes);
  const double room =
      std::min(Room(0, level), Room(working_.size() - 1, level));
  return static_cast<size_t>(std::max(bound, level.target - room));
}

}  // namespace ferry::internal
