#include "ferry/autograd_hooks/profiling/memory_meter.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

// A caching allocator cannot use all that it may take, because of the gaps
// between tensors. Their sum depends on the number of tensors more than on the
// size of the card.
size_t UsableWithGaps(size_t usable) {
  return usable - std::clamp(2 * kGiB, usable / 20, usable / 8);
}

// Each step in which the allocator empties its cache, which stalls the device,
// adds to those gaps, up to so many times.
constexpr size_t kMaxWidenings = 2;

// What an unknown step may allocate between two calls, in its largest tensors.
constexpr int64_t kGuessedTensors = 8;

constexpr uint64_t kRecentSteps = 16;

int64_t Signed(size_t size) { return static_cast<int64_t>(size); }

}  // namespace

MemoryMeter::MemoryMeter(TransferEngine& engine, MemoryLimit limit,
                         Scheduler& scheduler)
    : device_(engine.device()),
      given_(limit),
      scheduler_(scheduler),
      gauge_([&allocator = engine.allocator()] {
        const DeviceAllocator::Stats stats = allocator.stats();
        return MemoryReading{.in_use = stats.live_bytes,
                             .peak_in_use = stats.peak_bytes,
                             .allocated_total = stats.allocated_bytes,
                             .reserved = stats.live_bytes};
      }) {}

MemoryReading MemoryMeter::Read() const {
  MemoryReading reading = gauge_();
  if (!reading.includes_saved) reading.in_use += scheduler_.device_bytes();
  return reading;
}

absl::Status MemoryMeter::Resolve(const MemoryReading& reading) {
  FERRY_ASSIGN_OR_RETURN(const DeviceMemoryInfo card, device_.QueryMemory());
  const auto total = static_cast<double>(std::min(card.total_bytes, kMaxBytes));
  usable_ = static_cast<size_t>(reading.usable_share * total);
  // The host's free memory leaves out its caches, which it would give up.
  if (device_.kind() != DeviceKind::kHost) {
    const size_t held =
        std::max<size_t>(reading.reserved, device_.stats().reserved_bytes);
    usable_ = std::min(usable_, std::min(card.free_bytes, kMaxBytes) + held);
  }
  limit_ = std::min(given_.bytes, usable_);
  if (given_.share > 0) {
    limit_ = std::min(limit_, static_cast<size_t>(given_.share * total));
  }
  SetTarget();
  return absl::OkStatus();
}

void MemoryMeter::SetTarget() {
  const size_t widened = std::min(steps_with_retries_, kMaxWidenings);
  card_target_ =
      std::min(UsableWithGaps(usable_) - widened * (usable_ / 48),
               usable_ - usable_ / 20 - std::min(gaps_, usable_ / 4));
  // The margin is for the allocator's rounding, and for a replay's workspace.
  target_ = std::min(limit_ - std::min(limit_ / 64, 16 * kMiB), card_target_);
}

MemoryModel::Level MemoryMeter::level() const {
  return {.base = trace_.base,
          .top = top_,
          .highest_base = highest_base_,
          .target = Signed(target_),
          .card = Signed(card_target_)};
}

absl::StatusOr<size_t> MemoryMeter::Room() {
  const MemoryReading reading = Read();
  if (steps_ == 0) FERRY_RETURN_IF_ERROR(Resolve(reading));
  return std::max<int64_t>(
      Signed(target_ + scheduler_.device_bytes()) - Signed(reading.in_use), 0);
}

void MemoryMeter::NoteBase() {
  const int64_t base = trace_.base;
  if (base >= highest_base_ - highest_base_ / 64 ||
      steps_ > highest_base_step_ + kRecentSteps) {
    highest_base_ = base;
    highest_base_step_ = steps_;
  }
}

absl::Status MemoryMeter::BeginStep(bool measure) {
  const MemoryReading reading = Read();
  const int64_t base =
      Signed(reading.in_use) - Signed(scheduler_.device_bytes());
  // An optimizer's state, say, has appeared.
  measure |= std::exchange(measure_next_, false) || base > top_ + top_ / 64;
  if (measure) FERRY_RETURN_IF_ERROR(Resolve(reading));
  trace_ = {.base = std::max<int64_t>(base, 0)};
  if (!std::exchange(last_is_checked_, true) &&
      reading.disturbances == disturbances_) {
    FERRY_RETURN_IF_ERROR(CheckLastStep(reading));
  }
  ++steps_;
  awaits_backward_ = false;
  includes_saved_ = reading.includes_saved;
  top_ = std::max(top_, base);
  NoteBase();
  room_ = kUnlimited;
  measuring_ = measure;
  peak_at_begin_ = reading.peak_in_use;
  retries_ = reading.retries;
  saved_bytes_ = 0;
  other_ = base;
  growth_.reset();
  SetCeiling();
  return absl::OkStatus();
}

// The step that is about to begin is taken to need what the last one did, from
// the memory that is in use now.
absl::Status MemoryMeter::CheckLastStep(const MemoryReading& reading) {
  const std::vector<int64_t> lasting = last_.Lasting();
  const int64_t base = trace_.base;
  int64_t certain = 0;
  int64_t working = 0;
  int64_t gradients = 0;
  for (size_t i = 0; i < lasting.size(); ++i) {
    const int64_t own = last_.calls[i].floor - last_.base - lasting[i];
    certain = std::max(
        certain, base + own + std::clamp<int64_t>(top_ - base, 0, lasting[i]));
    if (own + lasting[i] <= working + gradients) continue;
    working = own;
    gradients = lasting[i];
  }
  // Later gaps may hold an evaluation, which is not for Ferry to refuse.
  const int64_t between = steps_ <= 2 && reading.peak_in_use > peak_at_end_
                              ? Signed(reading.peak_in_use)
                              : 0;
  if (std::max(certain, between) <= Signed(limit_)) return absl::OkStatus();

  measure_next_ = true;
  // Compressing, copying or recomputing a tensor takes room too.
  const int64_t in_step =
      base + gradients + working + 2 * Signed(last_.largest);
  size_t least = std::max(in_step, between);
  least += least / 50;
  least = RoundUp(least, least > 64 * kMiB ? kMiB : kKiB);
  return absl::ResourceExhaustedError(absl::StrCat(
      "no plan fits the step into device.memory_limit, which is ",
      FormatBytes(limit_), ". Even with every saved tensor gone that can go, ",
      FormatBytes(base),
      " is in use before it begins (weights, optimizer state and inputs), and "
      "at its peak gradients add ",
      FormatBytes(gradients), " and working tensors ",
      FormatBytes(std::max<int64_t>(working, 0)), ".",
      between > in_step ? absl::StrCat(" Between steps, as in the optimizer, ",
                                       FormatBytes(between), " was in use.")
                        : "",
      " The least limit that would do is \"", FormatBytesExactly(least), "\"",
      least > usable_ ? ", which is more than this process can get of the card"
                      : ""));
}

std::optional<MemoryTrace> MemoryMeter::EndStep(size_t saved_bytes) {
  const MemoryReading reading = Read();
  peak_at_end_ = reading.peak_in_use;
  const auto is_over = [&](const MemoryTrace::Call& call) {
    return call.floor > Signed(limit_);
  };
  last_was_over_ = peak_at_end_ > std::max(peak_at_begin_, limit_) ||
                   std::ranges::any_of(trace_.calls, is_over);
  awaits_backward_ = std::exchange(disturbances_, reading.disturbances) ==
                     reading.disturbances;
  if (!awaits_backward_) {
    measure_next_ = true;
    measuring_ = false;
  } else if (last_was_over_) {
    ++steps_over_;
    measure_next_ = true;
  }
  // A measured step may be the first of its kind, or of its size.
  if (reading.retries > retries_ && !measuring_) {
    ++steps_with_retries_;
    SetTarget();
  }
  if (!measuring_) return std::nullopt;
  Account(reading);
  measuring_ = false;
  if (std::ranges::none_of(trace_.calls, &MemoryTrace::Call::is_use)) {
    return std::nullopt;
  }
  trace_.saved_bytes = saved_bytes;
  top_ = std::max(top_, trace_.calls.back().other);
  last_ = trace_;
  last_growth_ =
      std::ranges::max(last_.calls, {}, &MemoryTrace::Call::growth).growth;
  last_is_checked_ = false;
  return last_;
}

void MemoryMeter::EndBackward() {
  if (!std::exchange(awaits_backward_, false)) return;
  const MemoryReading reading = Read();
  // A peak that has not risen may be from long before this step.
  const size_t peak =
      reading.peak_in_use > peak_at_end_ ? reading.peak_in_use : reading.in_use;
  if (peak <= limit_ || reading.disturbances != disturbances_) return;
  if (!last_was_over_) ++steps_over_;
  measure_next_ = true;
  if (!last_is_checked_) {
    last_.calls.back().floor = std::max(last_.calls.back().floor, Signed(peak));
  }
}

void MemoryMeter::BeginCall(bool is_use, std::optional<size_t> growth,
                            size_t room, size_t saved_bytes) {
  const MemoryReading reading = Read();
  other_ = Signed(reading.in_use) - Signed(scheduler_.device_bytes());
  growth_ = growth;
  room_ = room;
  // A large tensor needs a block of its own, to which the gaps contribute
  // nothing.
  const size_t large = usable_ / 64;
  const size_t coming = growth.value_or(0);
  if (coming > large && trace_.largest > large &&
      reading.fragmented > gaps_ + large &&
      reading.in_use + coming + reading.fragmented > UsableWithGaps(usable_)) {
    gaps_ = reading.fragmented;
    SetTarget();
  }
  saved_bytes_ = saved_bytes;
  SetCeiling();
  if (!measuring_) return;
  Account(reading);
  trace_.calls.push_back({.other = other_, .is_use = is_use});
  released_ = 0;
  Rebase(reading);
}

void MemoryMeter::Update() {
  if (growth_.has_value()) return;
  other_ = Signed(Read().in_use) - Signed(scheduler_.device_bytes());
  SetCeiling();
}

void MemoryMeter::Adopt(size_t size) {
  NoteSize(size);
  if (includes_saved_) {
    other_ -= Signed(size);
    if (measuring_ && !trace_.calls.empty()) trace_.calls.back().other = other_;
  }
  SetCeiling();
}

void MemoryMeter::NoteSize(size_t size) {
  trace_.largest = std::max(trace_.largest, size);
}

void MemoryMeter::SetReplaying(bool replaying) {
  replaying_ = replaying;
  SetCeiling();
}

bool MemoryMeter::Fits(size_t size) const {
  return Read().in_use + size <= target_;
}

// See Note [Keeping to the limit].
int64_t MemoryMeter::Guess() const {
  if (last_.calls.empty()) {
    return std::max((Signed(target_) - other_) / 2,
                    kGuessedTensors * Signed(trace_.largest));
  }
  const double scale =
      std::max({1.0, static_cast<double>(trace_.largest) / (last_.largest + 1),
                static_cast<double>(saved_bytes_) / (last_.saved_bytes + 1)});
  return static_cast<int64_t>(1.25 * scale * last_growth_);
}

void MemoryMeter::SetCeiling() {
  // Nobody has seen what an unknown step's operations take while they run.
  const int64_t reserve = growth_.has_value()
                              ? (replaying_ ? 0 : Signed(*growth_))
                              : Guess() / (replaying_ ? 4 : 1);
  const size_t room = replaying_ ? kMaxBytes : std::min(room_, kMaxBytes);
  scheduler_.SetCeiling(
      std::min(Signed(target_) - other_ - reserve, Signed(room)),
      growth_.has_value() ? 0 : reserve);
}

void MemoryMeter::Sample() {
  if (!measuring_) return;
  const MemoryReading reading = Read();
  Account(reading);
  Rebase(reading);
}

void MemoryMeter::NoteHeld(uint32_t item) {
  if (item >= trace_.last_held.size()) trace_.last_held.resize(item + 1);
  trace_.last_held[item] = trace_.calls.size() - 1;
}

void MemoryMeter::Resume() {
  if (measuring_) Rebase(Read());
}

void MemoryMeter::Account(const MemoryReading& reading) {
  if (trace_.calls.empty()) return;
  const uint64_t allocated =
      reading.allocated_total -
      std::min(reading.allocated_total, before_.allocated_total);
  const int64_t peak = Signed(std::max<size_t>(
      reading.in_use,
      std::min<size_t>(before_.in_use + allocated, reading.peak_in_use)));
  MemoryTrace::Call& call = trace_.calls.back();
  call.growth = std::max(call.growth, peak - counted_before_ - call.other);
  call.floor = std::max(call.floor, peak - managed_before_);
}

void MemoryMeter::Rebase(const MemoryReading& reading) {
  before_ = reading;
  counted_before_ = Signed(scheduler_.device_bytes()) + released_;
  managed_before_ = Signed(scheduler_.managed_bytes());
}

}  // namespace ferry::internal
