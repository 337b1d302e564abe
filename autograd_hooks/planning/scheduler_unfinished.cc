// Scheduler's part in waiting for the trainer to let go of what it has saved.
// See Note [Unfinished entries].

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "ferry/autograd_hooks/planning/scheduler.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

// A trainer may hold thousands of entries, but mostly lets go of the latest. So
// a call looks at the latest, and at some of the others in turn, until it has
// found this many of each to be still held.
constexpr size_t kPolled = 16;

}  // namespace

absl::Status Scheduler::FinishReleased(Phase phase) {
  const auto& polled = polled_.map;
  if (polled.empty()) return absl::OkStatus();
  absl::InlinedVector<Entry*, 8> released;
  const auto is_released = [&](const Entry* entry) {
    return entry->busy == 0 && !mover_.HeldElsewhere(*entry);
  };
  auto latest = polled.end();
  for (size_t held = 0; latest != polled.begin() &&
                        (held < kPolled || phase == Phase::kSettling);) {
    --latest;
    if (is_released(latest->second)) {
      released.push_back(latest->second);
    } else {
      ++held;
    }
  }
  if (latest != polled.begin()) {
    auto older = next_to_poll_ < latest->first
                     ? polled.lower_bound(next_to_poll_)
                     : polled.begin();
    for (size_t held = 0; older != latest && held < kPolled; ++older) {
      if (is_released(older->second)) {
        released.push_back(older->second);
      } else {
        ++held;
      }
    }
    next_to_poll_ = older == latest ? 0 : older->first;
  }
  // The oldest are needed last, so their copies go first.
  std::ranges::sort(released, {}, &Entry::serial);
  for (Entry* entry : released) {
    // Making room for an earlier one may have evicted it.
    if (entry->unfinished) FERRY_RETURN_IF_ERROR(Finish(*entry, phase));
  }
  return absl::OkStatus();
}

absl::Status Scheduler::Finish(Entry& entry, Phase phase) {
  const bool held = entry.state == Entry::State::kHeld;
  if (held && has_ceiling_ && entry.coded_capacity > 0 &&
      phase != Phase::kUsing) {
    FERRY_RETURN_IF_ERROR(Enforce(window_, nullptr, entry.coded_capacity));
    // What has just been evicted is freed only when this call ends.
    if (phase == Phase::kSaving && !mover_.HasRoom(entry.coded_capacity) &&
        !std::exchange(entry.deferred, true)) {
      return absl::OkStatus();
    }
  }
  if (held && entry.recomputable) FERRY_RETURN_IF_ERROR(Drop(entry));
  MarkFinished(entry);
  if (entry.recomputable) return absl::OkStatus();
  if (held) SetState(entry, Entry::State::kManaged);
  // In backward an entry is about to be used, and moves only if it must.
  if (phase == Phase::kUsing || entry.uses > 0) return absl::OkStatus();
  if (entry.item != kNoIndex && entry.placement != Placement::kKeep) {
    FERRY_RETURN_IF_ERROR(Encode(entry));
  }
  FERRY_RETURN_IF_ERROR(Admit(entry));
  ReclaimBorrowed(Phase::kSaving);
  return absl::OkStatus();
}

void Scheduler::MarkFinished(Entry& entry) {
  entry.unfinished = false;
  if (entry.polled) UpdatePolling(entry);
}

void Scheduler::UpdatePolling(Entry& entry) {
  bool waiting = false;
  if (entry.unfinished) {
    const Plan::Item* advice = Advice(entry);
    waiting = entry.state == Entry::State::kHeld || entry.recomputable ||
              entry.coded_capacity > 0 ||
              entry.placement == Placement::kOffload ||
              (advice != nullptr && advice->offload);
  }
  if (waiting != entry.polled) polled_.Set(entry.serial, entry, waiting);
  entry.polled = waiting;
}

void Scheduler::Reopen(Entry& entry) {
  if (entry.host != Form::kNone || entry.recomputable || entry.has_fallback) {
    Change(entry, [&] {
      entry.host = Form::kNone;
      entry.host_size = 0;
      entry.recomputable = entry.has_fallback = false;
    });
  }
  entry.unfinished = true;
  UpdatePolling(entry);
}

void Scheduler::AllowRecompute(Entry& entry, bool certain) {
  assert(entry.unfinished && entry.host == Form::kNone);
  Change(entry, [&] {
    entry.coded_capacity = 0;
    entry.recomputable = certain;
    entry.has_fallback = !certain;
    if (certain) entry.state = Entry::State::kHeld;
  });
}

// A copy that starts only when the trainer lets go has had no compute to hide
// behind by the next call. So its entry stays until as many bytes are queued
// after it, which keeps PCIe busy for less than twice the largest entry.
bool Scheduler::StillOverlapsCompute(const Entry& entry) const {
  if (!entry.may_change) return false;
  size_t later = 0;
  for (const Entry* other : borrowed_) {
    if (other->state == Entry::State::kSaving &&
        other->copy_serial > entry.copy_serial) {
      later += other->device_size;
    }
  }
  return later < entry.device_size;
}

}  // namespace ferry::internal
