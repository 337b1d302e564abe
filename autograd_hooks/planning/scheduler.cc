#include "ferry/autograd_hooks/planning/scheduler.h"

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

using State = Entry::State;

constexpr uint64_t kNever = std::numeric_limits<uint64_t>::max();

// Storages that are saved this often are among the last to move: they are
// needed again and again.
constexpr size_t kOftenSaved = 4;

// A storage that every step saves, and some step always holds, keeps the times
// of only so many saves.
constexpr size_t kMaxSaveTimes = 4096;

constexpr uint32_t kMaxReplays = 2;

enum Rank : uint8_t {
  kPassedOver,
  kLastResort,
  kOrdinary,
  kFallback,
  kLeaving,
  kPlacedLeaving
};

}  // namespace

void Scheduler::SetState(Entry& entry, State state) {
  Change(entry, [&] { entry.state = state; });
}

inline bool Scheduler::MayBeVictim(const Entry& entry) const {
  return entry.placement == Placement::kOffload ||
         (entry.placement == Placement::kAuto &&
          (budget_ != kUnlimited || has_ceiling_));
}

inline Scheduler::VictimKey Scheduler::KeyAsVictim(const Entry& entry) {
  const bool placed = entry.placement == Placement::kOffload && !entry.ahead;
  if (placed || entry.leaving) {
    // Copies finish in the order in which they start.
    return {placed ? kPlacedLeaving : kLeaving, kNever - entry.copy_serial,
            entry.serial};
  }
  if (entry.passed_over) return {kPassedOver, entry.next_use, entry.serial};
  if (entry.has_fallback && !entry.small) {
    return {kFallback, entry.next_use, entry.serial};
  }
  const bool stays =
      entry.small || (entry.save_times.size() >= kOftenSaved &&
                      entry.next_use != kNever && !entry.recomputable);
  return {stays ? kLastResort : kOrdinary, entry.next_use, entry.serial};
}

void Scheduler::RankVictims() {
  for (Entry* entry : entries_) {
    // An entry that was used in place may still be in use.
    if (entry->state == State::kManaged && entry->uses > 0 && !entry->ahead &&
        borrowed_.size() < kMaxBorrowed && HeldByTrainer(*entry)) {
      SetState(*entry, State::kInUse);
    }
    if (entry->state == State::kManaged && MayBeVictim(*entry)) {
      victims_.Set(KeyAsVictim(*entry), *entry, true);
    }
  }
  ranked_ = true;
}

void Scheduler::Account(Entry& entry, bool add) {
  const auto count = [add](size_t& total, size_t size) {
    total = add ? total + size : total - size;
  };
  count(entry.device == Form::kCoded ? ledger_.device_coded
                                     : ledger_.device_plain,
        entry.device_size);
  count(entry.host == Form::kCoded ? ledger_.host_coded : ledger_.host_plain,
        entry.host_size);

  if (entry.state == State::kAway) {
    if (entry.host != Form::kNone) {
      away_.Set({entry.next_use, entry.serial}, entry, add);
    }
  } else if (entry.state == State::kManaged) {
    const bool placed = entry.placement == Placement::kOffload;
    count(managed_bytes_, entry.device_size);
    if (entry.ahead) count(ahead_bytes_, entry.device_size);
    if (placed) {
      count(entry.ahead ? placed_ahead_bytes_ : placed_leaving_bytes_,
            entry.device_size);
    }
    if (ranked_ && MayBeVictim(entry)) {
      victims_.Set(KeyAsVictim(entry), entry, add);
    }
  } else {
    if (entry.state == State::kInUse) count(in_use_bytes_, entry.device_size);
    if (entry.state == State::kLent || entry.state == State::kHeld) {
      count(held_bytes_, entry.device_size);
      count(held_entries_, 1);
    }
    if (entry.state == State::kHeld) return;
    if (add) {
      borrowed_.push_back(&entry);
    } else {
      std::erase(borrowed_, &entry);
    }
  }
}

inline uint64_t Scheduler::NextUse(const Entry& entry) const {
  if (plan_ == nullptr) {
    const size_t saves = entry.save_times.size();
    if (entry.uses >= saves) {
      return entry.unread > 0 ? kNever - entry.save_times.front() : kNever;
    }
    return kNever - entry.save_times[saves - 1 - entry.uses];
  }
  const Plan::Item* advice = Advice(entry);
  if (advice == nullptr) return kNever;
  const auto* next = std::ranges::lower_bound(advice->uses, uses_);
  return next == advice->uses.end() ? kNever : *next;
}

inline void Scheduler::ApplyPlan(Entry& entry) const {
  entry.next_use = NextUse(entry);
  entry.small = entry.size < (plan_ ? plan_->small_size : kSmallSize);
}

inline bool Scheduler::WantsEarlyCopy(const Entry& entry) const {
  const Plan::Item* advice = Advice(entry);
  return advice != nullptr && advice->offload && !entry.unfinished &&
         entry.placement == Placement::kAuto && !entry.recomputable &&
         entry.state == State::kManaged && entry.host == Form::kNone;
}

bool Scheduler::HeldByTrainer(const Entry& entry) const {
  // Two entries with the same bytes would each take the other for the trainer.
  const auto twin = [&](const Entry* other) {
    return other != &entry && other->device == Form::kPlain &&
           other->address != nullptr && other->address == entry.address;
  };
  return mover_.HeldElsewhere(entry) && std::ranges::none_of(borrowed_, twin);
}

void Scheduler::SetPlan(std::shared_ptr<const Plan> plan) {
  if (plan == plan_) return;
  plan_ = std::move(plan);
  // Overdue copies start in the order of their saves.
  std::vector<Entry*> entries = entries_;
  std::ranges::sort(entries, {}, &Entry::serial);
  for (Entry* entry : entries) {
    Change(*entry, [&] { ApplyPlan(*entry); });
    if (WantsEarlyCopy(*entry)) overdue_.push_back(entry);
  }
}

void Scheduler::BeginStep() {
  uses_ = 0;
  if (entries_.empty()) window_ = 0;
  for (Entry* entry : entries_) entry->item = kNoIndex;
  SetPlan(nullptr);
}

absl::Status Scheduler::Add(Entry& entry, size_t coded_capacity) {
  ReclaimBorrowed(Phase::kSaving);
  entry.serial = ++serial_;
  entry.coded_capacity = coded_capacity;
  entry.save_times.push_back(entry.serial);
  ApplyPlan(entry);
  const Plan::Item* advice = Advice(entry);
  const bool held =
      advice != nullptr && advice->held && entry.placement == Placement::kAuto;
  if (!entry.recomputable || entry.unfinished) {
    // An unfinished entry that is waiting to move is outside the budget.
    const bool outside = held || entry.recomputable || coded_capacity > 0 ||
                         entry.placement == Placement::kOffload;
    entry.state = entry.unfinished && outside ? State::kHeld : State::kManaged;
    entry.device = Form::kPlain;
    entry.device_size = entry.size;
  }
  entry.position = entries_.size();
  entries_.push_back(&entry);
  if (!entry.is_intermediate) CountLive(entry);
  Link(entry);

  if (!entry.recomputable && !entry.unfinished) {
    if (held && borrowed_.size() < kMaxBorrowed) {
      SetState(entry, State::kLent);
    } else if (coded_capacity > 0) {
      FERRY_RETURN_IF_ERROR(Encode(entry));
    }
  }
  FERRY_RETURN_IF_ERROR(FinishReleased(Phase::kSaving));
  return Admit(entry);
}

void Scheduler::CountLive(Entry& entry) {
  if (!std::exchange(entry.is_live, true)) ledger_.live += entry.size;
}

absl::Status Scheduler::Encode(Entry& entry) {
  const size_t capacity = std::exchange(entry.coded_capacity, 0);
  if (capacity == 0) return absl::OkStatus();
  const absl::Status status = mover_.Encode(entry, capacity);
  if (!status.ok()) return Optional(status);
  ledger_.codec_input_bytes += entry.span_size;
  ledger_.codec_output_bytes += capacity;
  Change(entry, [&] {
    entry.device = Form::kCoded;
    entry.device_size = capacity;
  });
  return absl::OkStatus();
}

absl::Status Scheduler::SaveAgain(Entry& entry, bool foretells_use) {
  ReclaimBorrowed(Phase::kSaving);
  if (foretells_use) CountLive(entry);
  Change(entry, [&] {
    auto& times = entry.save_times;
    if (times.size() == kMaxSaveTimes) {
      times.erase(times.begin(), times.begin() + kMaxSaveTimes / 2);
      entry.uses -= std::min<uint32_t>(entry.uses, kMaxSaveTimes / 2);
    }
    if (foretells_use) times.push_back(++serial_);
    entry.next_use = NextUse(entry);
  });
  FERRY_RETURN_IF_ERROR(FinishReleased(Phase::kSaving));
  return Admit(entry);
}

absl::Status Scheduler::Poll(size_t incoming) {
  FERRY_RETURN_IF_ERROR(FinishReleased(Phase::kSaving));
  return Enforce(window_, nullptr, incoming);
}

// Starts the copies that are due, and evicts until the budget holds again.
absl::Status Scheduler::Admit(Entry& entry) {
  if (WantsEarlyCopy(entry)) overdue_.push_back(&entry);
  absl::Status status;
  for (Entry* due : overdue_) {
    if (status.ok() && WantsEarlyCopy(*due)) status = Optional(StartCopy(*due));
  }
  overdue_.clear();
  FERRY_RETURN_IF_ERROR(status);

  const bool placed = entry.placement == Placement::kOffload;
  if (placed) window_ = std::max(window_, 2 * entry.size);
  if (entry.state == State::kManaged) {
    if (placed && !entry.unfinished) FERRY_RETURN_IF_ERROR(StartCopy(entry));
    if (entry.device_size > budget_ && entry.placement != Placement::kKeep) {
      FERRY_RETURN_IF_ERROR(Evict(entry, true));
    }
  }
  return Enforce(window_, &entry);
}

void Scheduler::Restart(Entry& entry) {
  entry.coded_capacity = 0;
  Change(entry, [&] {
    entry.state = State::kManaged;
    entry.device = Form::kPlain;
    entry.device_size = entry.size;
    entry.host = Form::kNone;
    entry.host_size = 0;
    entry.leaving = entry.ahead = false;
    entry.recomputable = entry.has_fallback = false;
  });
}

void Scheduler::Place(Entry& entry, Placement placement) {
  Change(entry, [&] { entry.placement = placement; });
}

void Scheduler::Recomputed(Entry& entry) {
  assert(entry.recomputable && entry.state == State::kAway);
  ledger_.recomputed_bytes += entry.size;
  ++entry.replays;
  Change(entry, [&] {
    entry.state = State::kManaged;
    entry.device = Form::kPlain;
    entry.device_size = entry.size;
    entry.next_use = NextUse(entry);
  });
}

absl::Status Scheduler::PrepareReplay(size_t size) {
  ReclaimBorrowed(Phase::kUsing);
  return Enforce(window_, nullptr, size);
}

absl::Status Scheduler::DropIfSpent(Entry& entry) {
  const bool spent = entry.saves == 0 && entry.unread == 0;
  return spent ? DropResult(entry) : absl::OkStatus();
}

absl::Status Scheduler::DropResult(Entry& entry) {
  const bool is_idle = entry.recomputable && entry.device != Form::kNone &&
                       !entry.unfinished && entry.busy == 0;
  return is_idle ? Drop(entry) : absl::OkStatus();
}

inline bool Scheduler::StaysInPlace(const Entry& entry) const {
  return !ranked_ && !AboveCeiling(0) && entry.state == State::kManaged &&
         entry.device == Form::kPlain && entry.host == Form::kNone &&
         !entry.recomputable && entry.placement != Placement::kOffload &&
         borrowed_.empty() && away_.map.empty() && polled_.map.empty();
}

absl::Status Scheduler::PrepareUse(Entry& entry) {
  assert(entry.busy > 0);
  overdue_.clear();
  if (StaysInPlace(entry)) return absl::OkStatus();
  if (entry.state != State::kAway) {
    Change(entry, [&] {
      entry.state = State::kInUse;
      entry.leaving = entry.ahead = false;
    });
  }
  ReclaimBorrowed(Phase::kUsing);
  FERRY_RETURN_IF_ERROR(FinishReleased(Phase::kUsing));
  const bool away = entry.state == State::kAway;
  const bool coded = (away ? entry.host : entry.device) == Form::kCoded;
  return Enforce(
      window_, nullptr,
      (away ? entry.fetched_size() : 0) + (coded ? entry.restored_size() : 0));
}

absl::Status Scheduler::Use(Entry& entry) {
  assert(entry.busy > 0);
  if (StaysInPlace(entry)) {
    ++entry.uses;
    entry.next_use = NextUse(entry);  // It is in no index.
    return mover_.Acquire(entry);
  }
  const uint64_t now = plan_ != nullptr ? uses_ - 1 : entry.next_use;
  if (entry.state == State::kAway) FERRY_RETURN_IF_ERROR(Fetch(entry, true));
  FERRY_RETURN_IF_ERROR(mover_.Acquire(entry));
  if (entry.device == Form::kCoded) {
    FERRY_RETURN_IF_ERROR(mover_.Decode(entry));
  }
  Change(entry, [&] {
    if (entry.device == Form::kCoded) entry.device_size = entry.restored_size();
    entry.device = Form::kPlain;
    entry.state = State::kInUse;
    entry.leaving = entry.ahead = false;
    ++entry.uses;
    entry.next_use = NextUse(entry);
  });
  FERRY_RETURN_IF_ERROR(Prefetch(now));
  NotePeaks();
  return absl::OkStatus();
}

absl::Status Scheduler::Settle() {
  FERRY_RETURN_IF_ERROR(FinishReleased(Phase::kSettling));
  ReclaimBorrowed(Phase::kSettling);
  return Enforce(0, nullptr);
}

void Scheduler::Remove(Entry& entry) {
  assert(entries_[entry.position] == &entry && entry.busy == 0);
  entries_.back()->position = entry.position;
  entries_[entry.position] = entries_.back();
  entries_.pop_back();
  Unlink(entry);
  if (entries_.empty()) ranked_ = false;
  MarkFinished(entry);
  std::erase(overdue_, &entry);
  if (entry.is_live) ledger_.live -= entry.size;
}

void Scheduler::ReclaimBorrowed(Phase phase) {
  for (size_t i = 0; i < borrowed_.size();) {
    Entry& entry = *borrowed_[i];
    const bool wanted =
        entry.state == State::kSaving
            ? phase == Phase::kSaving && StillOverlapsCompute(entry)
            : HeldByTrainer(entry);
    if (entry.busy > 0 || (wanted && borrowed_.size() <= kMaxBorrowed)) {
      ++i;
    } else {
      SetState(entry, State::kManaged);
    }
  }
}

absl::Status Scheduler::Enforce(size_t window, Entry* just_saved,
                                size_t incoming) {
  const auto over = [&] {
    return managed_bytes_ > budget_ || placed_leaving_bytes_ > window ||
           AboveCeiling(incoming);
  };
  if (AboveCeiling(incoming)) {
    // There is no room in which a copy could overlap compute.
    ReclaimBorrowed(Phase::kSettling);
    just_saved = nullptr;
  }
  if (!ranked_ && over()) RankVictims();
  while (over() && !victims_.map.empty()) {
    Entry& victim = *victims_.map.rbegin()->second;
    const absl::Status status = Evict(victim, &victim == just_saved);
    if (absl::IsResourceExhausted(status)) {
      if (PassOver(victim)) continue;
      if (managed_bytes_ <= budget_ && placed_leaving_bytes_ <= window &&
          Signed(device_bytes() + incoming) - guessed_ <= ceiling_) {
        break;
      }
    }
    FERRY_RETURN_IF_ERROR(status);
  }
  NotePeaks();
  return absl::OkStatus();
}

// Puts a victim that found no pinned memory last, if another needs none.
bool Scheduler::PassOver(Entry& victim) {
  const auto needs_none = [&](const auto& ranked) {
    const Entry& other = *ranked.second;
    return &other != &victim && !other.passed_over &&
           (other.recomputable || other.has_fallback);
  };
  if (victim.passed_over || std::ranges::none_of(victims_.map, needs_none)) {
    return false;
  }
  Change(victim, [&] { victim.passed_over = true; });
  return true;
}

absl::Status Scheduler::Evict(Entry& entry, bool just_saved) {
  if (entry.busy > 0) {
    SetState(entry, State::kInUse);
    return absl::OkStatus();
  }
  if (entry.unfinished && mover_.HeldElsewhere(entry)) {
    SetState(entry, State::kHeld);
    return absl::OkStatus();
  }
  MarkFinished(entry);
  // With no plan and no room, each use would replay its whole chain again.
  if (plan_ == nullptr && entry.recomputable && entry.may_offload &&
      entry.replays >= kMaxReplays && entry.saves + entry.unread > 0) {
    Change(entry, [&] { entry.recomputable = false; });
    const absl::Status status = StartCopy(entry);
    if (!status.ok()) Change(entry, [&] { entry.recomputable = true; });
    FERRY_RETURN_IF_ERROR(Optional(status));
  }
  if (entry.has_fallback && entry.host == Form::kNone &&
      mover_.MayRecompute(entry)) {
    Change(entry, [&] {
      entry.has_fallback = false;
      entry.recomputable = true;
    });
    return Drop(entry);
  }
  if (!just_saved && borrowed_.size() < kMaxBorrowed && HeldByTrainer(entry)) {
    // The trainer mostly lets go soon, so the copy starts all the same.
    FERRY_RETURN_IF_ERROR(Optional(StartCopy(entry)));
    SetState(entry, State::kLent);
    return absl::OkStatus();
  }
  FERRY_RETURN_IF_ERROR(StartCopy(entry));
  if (!just_saved) return Drop(entry);
  SetState(entry, State::kSaving);
  return absl::OkStatus();
}

absl::Status Scheduler::Drop(Entry& entry) {
  assert(entry.host != Form::kNone || entry.recomputable);
  FERRY_RETURN_IF_ERROR(mover_.Drop(entry));
  Change(entry, [&] {
    entry.state = State::kAway;
    entry.device = Form::kNone;
    entry.device_size = 0;
    entry.leaving = entry.ahead = false;
  });
  return absl::OkStatus();
}

absl::Status Scheduler::StartCopy(Entry& entry) {
  if (entry.host != Form::kNone || entry.recomputable) return absl::OkStatus();
  FERRY_RETURN_IF_ERROR(mover_.Offload(entry));
  Change(entry, [&] {
    entry.host = entry.device;
    entry.host_size =
        entry.device == Form::kCoded ? entry.device_size : entry.span_size;
    entry.leaving = true;
    entry.copy_serial = ++serial_;
  });
  ++ledger_.offloads;
  ledger_.offloaded_bytes += entry.host_size;
  return absl::OkStatus();
}

absl::Status Scheduler::Fetch(Entry& entry, bool urgent) {
  FERRY_RETURN_IF_ERROR(mover_.Fetch(entry, urgent));
  Change(entry, [&] {
    entry.state = urgent ? State::kInUse : State::kManaged;
    entry.device = entry.host;
    entry.device_size = entry.fetched_size();
    entry.ahead = !urgent;
  });
  ++(urgent ? ledger_.demand_fetches : ledger_.prefetches);
  ledger_.restored_bytes += entry.host_size;
  return absl::OkStatus();
}

// Fetches the entries that are needed next, from use `from` on, while they fit.
absl::Status Scheduler::Prefetch(uint64_t from) {
  if (plan_ != nullptr && !plan_->prefetches) return absl::OkStatus();
  Plan::ComingSaves coming;
  size_t headroom = 0;
  if (plan_ != nullptr && from < plan_->coming_saves.size()) {
    coming = plan_->coming_saves[from];
    headroom = plan_->headroom;
  }
  while (true) {
    const auto next = away_.map.lower_bound({from, 0});
    if (next == away_.map.end() || next->first.first == kNever) break;
    Entry& entry = *next->second;
    const size_t size = entry.fetched_size();
    if (entry.placement == Placement::kOffload &&
        placed_ahead_bytes_ + size > std::max(window_ / 2, size)) {
      break;
    }
    size_t needed = size;
    size_t in_use = 0;
    if (const uint32_t planned = PlannedFetch(entry); planned != kNoIndex) {
      if (from < planned) break;
    } else {
      if (plan_ != nullptr && entry.next_use >= coming.before_use) {
        needed += coming.growth;
      }
      // A fetch leaves room in the budget for what the trainer is using, unless
      // compute would soon have to wait for it.
      const bool pressing = ahead_bytes_ == 0 && entry.next_use - from <= 4;
      if (!pressing) {
        needed += headroom;
        in_use = in_use_bytes_;
      }
    }
    if (managed_bytes_ + in_use + needed > budget_ || AboveCeiling(needed)) {
      break;
    }
    if (const absl::Status status = Fetch(entry, false); !status.ok()) {
      return Optional(status);
    }
  }
  return absl::OkStatus();
}

// The use from which the plan would fetch `entry`, or kNoIndex.
uint32_t Scheduler::PlannedFetch(const Entry& entry) const {
  const Plan::Item* advice = Advice(entry);
  if (advice == nullptr) return kNoIndex;
  const size_t next = std::ranges::lower_bound(advice->uses, entry.next_use) -
                      advice->uses.begin();
  return next < advice->fetch_from.size() ? advice->fetch_from[next] : kNoIndex;
}

// Lets a move that only saves time fail for want of memory.
absl::Status Scheduler::Optional(absl::Status status) {
  if (!absl::IsResourceExhausted(status)) return status;
  ++ledger_.postponed;
  return absl::OkStatus();
}

void Scheduler::NotePeaks() {
  const auto raise = [](size_t& peak, size_t now) {
    peak = std::max(peak, now);
  };
  const size_t on_device = device_bytes();
  const size_t allowed =
      std::min(budget_, static_cast<size_t>(std::max<int64_t>(ceiling_, 0)));
  const size_t covered = std::max(allowed, managed_bytes_);
  raise(ledger_.peak_live, ledger_.live);
  raise(ledger_.peak_managed, managed_bytes_);
  const size_t excess = on_device - std::min(on_device, covered);
  raise(ledger_.peak_excess, excess);
  const size_t held = std::min(excess, held_bytes_);
  raise(ledger_.peak_held, held);
  raise(shortfall_.live_bytes, ledger_.live);
  if (held > shortfall_.held_bytes) {
    shortfall_.held_bytes = held;
    shortfall_.held_entries = held_entries_;
  }
  raise(ledger_.peak_host, ledger_.host_plain + ledger_.host_coded);
}

void Scheduler::ResetPeaks() {
  ledger_.peak_live = ledger_.peak_managed = 0;
  ledger_.peak_excess = ledger_.peak_held = ledger_.peak_host = 0;
  NotePeaks();
}

}  // namespace ferry::internal
