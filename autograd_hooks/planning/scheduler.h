#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_SCHEDULER_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_SCHEDULER_H_

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "ferry/autograd_hooks/planning/entry.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/memory/base/byte_size.h"

namespace ferry::internal {

// Decides, call by call, what leaves the device and what comes back. It knows
// no device: a Mover acts for it. Each call but SetPlan takes amortised
// O(log n) for each entry that it moves, and O(1) while all entries fit.
// Thread-compatible.
//
// Note [What the budget covers]
// After every call the managed entries fit the budget, unless those that may
// not move exceed it by themselves. Beyond it are only the entry just saved,
// and entries whose bytes the trainer holds too, which dropping would not free.
// The finished ones are looked at again in every call, so there are at most
// kMaxBorrowed.
//
// Note [The ceiling]
// Under a memory limit the caller also sets a ceiling before each call: what
// the limit leaves beside the trainer's own memory. It applies to every entry
// on the device, managed or not, and entries leave until they are below it.
//
// Note [Unfinished entries]
// An entry is unfinished while the trainer may write to its bytes without
// saying so. It is neither copied, compressed nor dropped until the trainer has
// let go of it, after which nothing can write to it. The entries that are
// waiting to move are polled, and the first call to find one let go of treats
// it as just saved. The others are looked at only if they are to be evicted.
class Scheduler {
 public:
  static constexpr size_t kMaxBorrowed = 32;

  struct Ledger {
    size_t live = 0;
    size_t device_plain = 0;
    size_t device_coded = 0;
    size_t host_plain = 0;
    size_t host_coded = 0;
    size_t peak_live = 0;
    size_t peak_managed = 0;
    size_t peak_excess = 0;
    size_t peak_held = 0;
    size_t peak_host = 0;
    uint64_t offloads = 0;
    uint64_t offloaded_bytes = 0;
    uint64_t restored_bytes = 0;
    uint64_t prefetches = 0;
    uint64_t demand_fetches = 0;
    uint64_t postponed = 0;
    uint64_t codec_input_bytes = 0;
    uint64_t codec_output_bytes = 0;
    uint64_t recomputed_bytes = 0;
  };

  // The most that the trainer's holds kept beyond the budget, in how many
  // entries, and the most that was saved.
  struct Shortfall {
    size_t held_bytes = 0;
    size_t held_entries = 0;
    size_t live_bytes = 0;
  };

  Scheduler(Mover& mover, size_t budget, bool has_ceiling = false)
      : mover_(mover), budget_(budget), has_ceiling_(has_ceiling) {}

  // See Note [The ceiling]. It may be negative. If pinned memory runs out,
  // entries may exceed it by `guessed`.
  void SetCeiling(int64_t ceiling, int64_t guessed = 0) {
    ceiling_ = ceiling;
    guessed_ = guessed;
  }

  // What may yet be added within both the budget and the ceiling.
  int64_t room() const {
    return std::min(Signed(budget_) - Signed(managed_bytes_),
                    ceiling_ - Signed(device_bytes()));
  }

  size_t device_bytes() const {
    return ledger_.device_plain + ledger_.device_coded;
  }
  size_t managed_bytes() const { return managed_bytes_; }

  // Follows `plan` from now on. With none, entries are expected back in the
  // reverse order of their saves, and leave only when the budget is full.
  void SetPlan(std::shared_ptr<const Plan> plan);

  // Starts the count of uses again. Older entries lose their place in the plan.
  void BeginStep();

  // Counts one call of Unpack, however many entries it takes to serve it.
  void CountUse() { ++uses_; }

  // Takes in a new entry, whose bytes are on the device unless it is
  // recomputable and finished. With a `coded_capacity` it is compressed as soon
  // as it is finished. It must be removed afterwards even if this fails.
  absl::Status Add(Entry& entry, size_t coded_capacity);

  // Notes another save of an entry, perhaps with a new `item`. One that is made
  // for a recorded operation does not foretell a use.
  absl::Status SaveAgain(Entry& entry, bool foretells_use = true);

  // Deals with the entries that the trainer has let go of since the last call,
  // and evicts until `incoming` more bytes fit under the ceiling.
  absl::Status Poll(size_t incoming = 0);

  // Gives an unfinished entry a way to be recomputed: for `certain`, so that it
  // is dropped once it is finished, or else as a fallback.
  void AllowRecompute(Entry& entry, bool certain);

  // Forgets an entry's copies: it is again the whole, uncompressed storage.
  void Restart(Entry& entry);

  // Makes an entry unfinished again. Its bytes are on the device, and from now
  // on they are the only form that it has.
  void Reopen(Entry& entry);

  // Gives an entry another placement.
  void Place(Entry& entry, Placement placement);

  // Notes that a recomputable entry's bytes are on the device again.
  void Recomputed(Entry& entry);

  // Evicts until a recipe's results of `size` bytes fit under the ceiling.
  absl::Status PrepareReplay(size_t size);

  // Drops a recomputed entry if nothing is going to read it.
  absl::Status DropIfSpent(Entry& entry);
  // The same even if something is, so that it is recomputed again.
  absl::Status DropResult(Entry& entry);

  // Using an entry takes two calls, between which the caller can free what was
  // evicted. The first only evicts. The second makes the entry's bytes
  // ready, and fetches others ahead. `entry.busy` is above zero throughout.
  absl::Status PrepareUse(Entry& entry);
  absl::Status Use(Entry& entry);

  // Sends away what is beyond the budget, and all that is placed kOffload.
  absl::Status Settle();

  void Remove(Entry& entry);

  const Ledger& ledger() const { return ledger_; }
  void ResetPeaks();

  // The peaks since the last call.
  Shortfall TakeShortfall() { return std::exchange(shortfall_, {}); }

 private:
  // Victims leave in descending order.
  using VictimKey = std::tuple<int, uint64_t, uint64_t>;
  using AwayKey = std::pair<uint64_t, uint64_t>;

  static int64_t Signed(size_t size) {
    return static_cast<int64_t>(std::min(size, 1024 * kMaxBytes));
  }

  enum class Phase : uint8_t { kSaving, kSettling, kUsing };

  // Entries in the order of a key. It reuses its nodes.
  template <typename Key>
  struct Index {
    using Map = std::map<Key, Entry*>;

    void Set(const Key& key, Entry& entry, bool present) {
      if (!present) {
        spare.push_back(map.extract(key));
        assert(!spare.back().empty());
      } else if (spare.empty()) {
        map.emplace(key, &entry);
      } else {
        spare.back().key() = key;
        spare.back().mapped() = &entry;
        map.insert(map.end(), std::move(spare.back()));
        spare.pop_back();
      }
    }

    Map map;
    std::vector<typename Map::node_type> spare;
  };

  // Unlink takes an entry out of every index and total; Link puts it back. Its
  // fields change only between the two, which Change arranges.
  void Link(Entry& entry) {
    Account(entry, true);
    if (entry.unfinished) UpdatePolling(entry);
  }
  void Unlink(Entry& entry) { Account(entry, false); }
  void Account(Entry& entry, bool add);
  template <typename Edit>
  void Change(Entry& entry, Edit edit) {
    Unlink(entry);
    edit();
    Link(entry);
  }
  void SetState(Entry& entry, Entry::State state);

  bool MayBeVictim(const Entry& entry) const;
  static VictimKey KeyAsVictim(const Entry& entry);
  void RankVictims();

  // Whether a use of `entry` has nothing to evict, fetch or poll.
  bool StaysInPlace(const Entry& entry) const;

  const Plan::Item* Advice(const Entry& entry) const {
    if (plan_ == nullptr || entry.item >= plan_->items.size()) return nullptr;
    return &plan_->items[entry.item];
  }
  uint64_t NextUse(const Entry& entry) const;
  void ApplyPlan(Entry& entry) const;
  bool WantsEarlyCopy(const Entry& entry) const;
  bool HeldByTrainer(const Entry& entry) const;

  // Deals with the unfinished entries that the trainer has let go of.
  absl::Status FinishReleased(Phase phase);
  absl::Status Finish(Entry& entry, Phase phase);
  void MarkFinished(Entry& entry);
  void UpdatePolling(Entry& entry);
  bool StillOverlapsCompute(const Entry& entry) const;

  void CountLive(Entry& entry);
  absl::Status Encode(Entry& entry);
  absl::Status Admit(Entry& entry);
  void ReclaimBorrowed(Phase phase);
  absl::Status Drop(Entry& entry);
  bool AboveCeiling(size_t incoming) const {
    return Signed(device_bytes() + incoming) > ceiling_;
  }
  absl::Status Enforce(size_t window, Entry* just_saved, size_t incoming = 0);
  bool PassOver(Entry& victim);
  absl::Status Evict(Entry& entry, bool just_saved);
  absl::Status StartCopy(Entry& entry);
  absl::Status Fetch(Entry& entry, bool urgent);
  absl::Status Prefetch(uint64_t from);
  uint32_t PlannedFetch(const Entry& entry) const;
  absl::Status Optional(absl::Status status);
  void NotePeaks();

  Mover& mover_;
  const size_t budget_;
  const bool has_ceiling_;
  int64_t ceiling_ = Signed(kUnlimited);
  int64_t guessed_ = 0;
  std::shared_ptr<const Plan> plan_;
  uint32_t uses_ = 0;
  uint64_t serial_ = 0;

  std::vector<Entry*> entries_;
  // Victims are ranked only once one is needed, which in a step that fits its
  // budget is never.
  bool ranked_ = false;
  Index<VictimKey> victims_;
  Index<AwayKey> away_;
  std::vector<Entry*> borrowed_;  // On the device, neither managed nor kHeld.
  Index<uint64_t> polled_;        // By serial.
  uint64_t next_to_poll_ = 0;
  // Entries whose copies a new plan would have started, for the next save.
  std::vector<Entry*> overdue_;

  size_t managed_bytes_ = 0;
  size_t in_use_bytes_ = 0;
  size_t held_bytes_ = 0;  // Of the entries that are kLent or kHeld.
  size_t held_entries_ = 0;
  size_t ahead_bytes_ = 0;
  // Entries placed kOffload are on the device only on their way out or back, up
  // to `window_` bytes each way: enough to overlap one copy with compute.
  size_t window_ = 0;
  size_t placed_leaving_bytes_ = 0;
  size_t placed_ahead_bytes_ = 0;
  Ledger ledger_;
  Shortfall shortfall_;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_SCHEDULER_H_
