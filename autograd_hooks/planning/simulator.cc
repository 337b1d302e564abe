#include "ferry/autograd_hooks/planning/simulator.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "ferry/autograd_hooks/planning/entry.h"
#include "ferry/autograd_hooks/planning/replay_order.h"
#include "ferry/autograd_hooks/planning/sizing.h"

namespace ferry::internal {
namespace {

using Kind = StepProfile::EventKind;

// What a copy or a kernel takes beyond its bytes.
constexpr double kLatencyNanos = 3000;

// The trainer is taken to hold what it unpacked until it next saves or releases
// something, or for this many more uses.
constexpr uint64_t kUsesHeld = 4;

double Nanos(size_t size, double rate) {
  return kLatencyNanos + 1e9 * static_cast<double>(size) / rate;
}

// The simulator's moves never fail, so it ignores the scheduler's statuses.
class Simulator final : public Mover {
 public:
  Simulator(const StepProfile& profile, std::shared_ptr<const Plan> plan,
            const SavedTensorOptions& options)
      : profile_(profile),
        plan_(std::move(plan)),
        options_(options),
        limited_(options.memory_limit.bytes != kUnlimited),
        scheduler_(*this, options.device_budget, limited_),
        entries_(profile.items.size()),
        maker_(profile.items.size(), kNoIndex),
        recipes_(profile.recipes.size()) {
    result_.offloaded.resize(profile.items.size());
    result_.runs.resize(profile.recipes.size());
    next_operation_ = first_open_ = static_cast<uint32_t>(
        std::ranges::find_if(profile.recipes,
                             &StepProfile::Recipe::is_operation) -
        profile.recipes.begin());
    scheduler_.SetPlan(plan_);
  }

  Simulation Run() && {
    for (size_t i = 0; i < profile_.events.size(); ++i) {
      event_ = i;
      while (next_operation_ < recipes_.size() &&
             profile_.recipes[next_operation_].position <= i) {
        Declare(next_operation_++);
      }
      Handle(profile_.events[i], profile_.memory.empty() ? StepProfile::Memory()
                                                         : profile_.memory[i]);
    }
    result_.nanos = now_;
    result_.ledger = scheduler_.ledger();
    return std::move(result_);
  }

 private:
  struct Timed : Entry {
    size_t handles = 0;
    size_t spill = 0;
    double offloaded_at = 0;
    double fetched_at = 0;
    uint64_t held_until = 0;
  };

  struct RecipeState {
    bool active = false;
    int depth = 0;
    size_t holders = 0;
    size_t serial = 0;
  };

  void Handle(const StepProfile::Event& event, StepProfile::Memory memory) {
    const uint32_t index = event.index;
    now_ += static_cast<double>(event.compute_nanos);
    tick_ += event.kind == Kind::kUse ? 1 : kUsesHeld;
    if (event.kind == Kind::kRelease) {
      --entries_[index].saves;
      return Release(index);
    }
    if (event.kind == Kind::kForget) {
      if (recipes_[index].active) ReleaseRecipe(index);
      return;
    }
    memory_ = memory;
    SetCeiling(memory.growth);
    if (event.kind == Kind::kUse) {
      if (std::exchange(unsettled_, false)) scheduler_.Settle().IgnoreError();
      for (; first_open_ < next_operation_; ++first_open_) {
        if (recipes_[first_open_].active) ReleaseRecipe(first_open_);
      }
      scheduler_.CountUse();
      result_.room.push_back(std::numeric_limits<int64_t>::max());
      result_.use_nanos.push_back(now_ - result_.stall_nanos);
      Use(index);
    } else if (event.kind == Kind::kSave) {
      Save(index, /*reader=*/nullptr);
      result_.peak_after_leaving =
          std::max(result_.peak_after_leaving, scheduler_.device_bytes());
    } else {
      Declare(index);
    }
    NotePeaks(0);
  }

  void WaitUntil(double time) {
    result_.stall_nanos += std::max(time - now_, 0.0);
    now_ = std::max(now_, time);
  }

  void SetCeiling(size_t growth) {
    if (!limited_) return;
    ceiling_ = static_cast<int64_t>(options_.memory_limit.bytes) -
               static_cast<int64_t>(memory_.other + growth);
    scheduler_.SetCeiling(ceiling_);
  }

  // `passing` bytes are on the device for a moment, besides the entries.
  void NotePeaks(size_t passing) {
    const Scheduler::Ledger& ledger = scheduler_.ledger();
    result_.peak_pinned = std::max(
        result_.peak_pinned, ledger.host_plain + ledger.host_coded + spills_);
    int64_t room = scheduler_.room();
    if (limited_) {
      const int64_t left =
          ceiling_ - static_cast<int64_t>(scheduler_.device_bytes() + passing);
      room = std::min(room, left);
      result_.overshoot = std::max<int64_t>(result_.overshoot, -left);
    }
    if (result_.room.empty()) return;
    result_.room.back() = std::min(result_.room.back(), room);
  }

  void Save(uint32_t index, const StepProfile::Recipe* reader) {
    Timed& entry = entries_[index];
    const bool is_new = entry.handles == 0;
    if (is_new) {
      std::destroy_at(&entry);
      std::construct_at(&entry);
    }
    ++entry.handles;
    ++(reader != nullptr ? entry.unread : entry.saves);
    const StepProfile::Item& item = profile_.items[index];
    const bool is_intermediate = reader != nullptr && reader->is_operation;
    const bool still_held = event_ < item.let_go;
    unsettled_ |= still_held;
    if (!is_new) {
      if (still_held && !is_intermediate && IsMissing(entry)) {
        scheduler_.Restart(entry);
        scheduler_.Reopen(entry);
        scheduler_.AllowRecompute(entry, /*certain=*/true);
      }
      scheduler_.SaveAgain(entry, !is_intermediate).IgnoreError();
      return;
    }
    entry.item = index;
    entry.is_intermediate = is_intermediate;
    entry.size = item.size;
    entry.span_size = item.span_size;
    entry.dtype = item.dtype;
    entry.placement =
        PlacementForSize(item.placement, item.size, options_.min_size);
    const uint32_t maker = maker_[index];
    entry.recomputable = maker != kNoIndex && recipes_[maker].holders > 0 &&
                         entry.placement != Placement::kKeep;
    entry.unfinished = entry.may_change =
        still_held && !(is_intermediate && entry.recomputable);
    size_t capacity = 0;
    if (entry.recomputable) {
      ++recipes_[maker].holders;
    } else if (plan_ != nullptr) {
      capacity = CodedCapacity(item.dtype, item.span_size,
                               plan_->items[index].coded_fraction);
    }
    scheduler_.Add(entry, capacity).IgnoreError();
  }

  static bool IsMissing(const Timed& entry) {
    return entry.handles > 0 && entry.recomputable &&
           entry.device == Form::kNone;
  }

  void Use(uint32_t index) {
    Timed& entry = entries_[index];
    ++entry.busy;
    if (IsMissing(entry)) Recompute(maker_[index]);
    const bool away = entry.state == Entry::State::kAway;
    result_.reads.push_back({index,
                             static_cast<uint32_t>(result_.room.size() - 1),
                             away ? entry.fetched_size() : 0});
    scheduler_.PrepareUse(entry).IgnoreError();
    const size_t coded = entry.device == Form::kCoded ? entry.device_size
                         : away && entry.host == Form::kCoded ? entry.host_size
                                                              : 0;
    scheduler_.Use(entry).IgnoreError();
    NotePeaks(coded);
    entry.held_until = tick_ + kUsesHeld;
    --entry.busy;
  }

  // As Store::Recompute does.
  void Recompute(uint32_t last) {
    const auto missing = [&](uint32_t recipe, auto add) {
      for (const uint32_t input : profile_.recipes[recipe].inputs) {
        ++entries_[input].busy;
        if (IsMissing(entries_[input])) add(maker_[input]);
      }
    };
    const auto serial = [&](uint32_t recipe) {
      return recipes_[recipe].serial;
    };
    SetCeiling(0);
    for (const uint32_t recipe : ReplayOrder(last, missing, serial)) {
      Replay(recipe);
    }
    SetCeiling(memory_.growth);
  }

  void Replay(uint32_t index) {
    const StepProfile::Recipe& recipe = profile_.recipes[index];
    for (const uint32_t input : recipe.inputs) Use(input);
    size_t size = 0;
    for (const uint32_t output : recipe.outputs) {
      if (!recipe.in_place) size += profile_.items[output].size;
    }
    scheduler_.PrepareReplay(size).IgnoreError();
    NotePeaks(size);
    now_ += RecipeNanos(profile_, recipe);
    const bool first = result_.runs[index]++ == 0;
    for (const uint32_t input : recipe.inputs) {
      Timed& read = entries_[input];
      read.held_until = 0;
      read.unread -= first ? 1 : 0;
      --read.busy;
      scheduler_.DropIfSpent(read).IgnoreError();
    }
    for (const uint32_t output : recipe.outputs) {
      if (IsMissing(entries_[output])) scheduler_.Recomputed(entries_[output]);
    }
  }

  void Release(uint32_t index) {
    Timed& entry = entries_[index];
    if (--entry.handles > 0) {
      scheduler_.DropIfSpent(entry).IgnoreError();
      return;
    }
    scheduler_.Remove(entry);
    spills_ -= entry.spill;
    if (entry.recomputable) ReleaseRecipe(maker_[index]);
  }

  void Declare(uint32_t index) {
    const StepProfile::Recipe& recipe = profile_.recipes[index];
    if (plan_ != nullptr ? !plan_->active_recipes[index]
                         : recipe.is_operation) {
      return;
    }
    int depth = 1;
    for (const uint32_t input : recipe.inputs) {
      if (maker_[input] == kNoIndex) continue;
      depth = std::max(depth, recipes_[maker_[input]].depth + 1);
    }
    if (depth > MaxRecipeDepth(options_.recompute)) return;
    recipes_[index] = {
        .active = true, .depth = depth, .holders = 1, .serial = ++declared_};
    for (const uint32_t input : recipe.inputs) Save(input, &recipe);
    for (const uint32_t output : recipe.outputs) maker_[output] = index;
  }

  void ReleaseRecipe(uint32_t index) {
    if (--recipes_[index].holders > 0) return;
    for (const uint32_t input : profile_.recipes[index].inputs) {
      entries_[input].unread -= result_.runs[index] == 0 ? 1 : 0;
      Release(input);
    }
  }

  absl::Status Encode(Entry& entry, size_t capacity) override {
    spills_ += entries_[entry.item].spill =
        entry.span_size - std::min(entry.span_size, capacity);
    now_ += Nanos(entry.span_size, profile_.rates.encode);
    ++result_.codings;
    return absl::OkStatus();
  }

  absl::Status Decode(Entry& entry) override {
    if (entry.host != Form::kCoded) {
      spills_ -= std::exchange(entries_[entry.item].spill, 0);
    }
    now_ += Nanos(entry.span_size, profile_.rates.decode);
    return absl::OkStatus();
  }

  absl::Status Offload(Entry& entry) override {
    const size_t size =
        entry.device == Form::kCoded ? entry.device_size : entry.span_size;
    download_free_ =
        std::max(download_free_, now_) + Nanos(size, profile_.rates.download);
    entries_[entry.item].offloaded_at = download_free_;
    result_.offloaded[entry.item] = entry.device_size;
    return absl::OkStatus();
  }

  absl::Status Drop(Entry& entry) override {
    const Timed& timed = entries_[entry.item];
    WaitUntil(std::max(timed.offloaded_at, timed.fetched_at));
    result_.peak_after_leaving = 0;
    return absl::OkStatus();
  }

  absl::Status Fetch(Entry& entry, bool urgent) override {
    const double nanos = Nanos(entry.host_size, profile_.rates.upload);
    upload_free_ = std::max(upload_free_, now_) + nanos;
    entries_[entry.item].fetched_at = urgent ? now_ + nanos : upload_free_;
    return absl::OkStatus();
  }

  absl::Status Acquire(Entry& entry) override {
    WaitUntil(entries_[entry.item].fetched_at);
    return absl::OkStatus();
  }

  bool HeldElsewhere(const Entry& entry) const override {
    if (entry.device != Form::kPlain) return false;
    return profile_.items[entry.item].held ||
           event_ < profile_.items[entry.item].let_go ||
           tick_ < entries_[entry.item].held_until;
  }

  const StepProfile& profile_;
  const std::shared_ptr<const Plan> plan_;
  const SavedTensorOptions& options_;
  const bool limited_;
  Scheduler scheduler_;
  std::vector<Timed> entries_;
  std::vector<uint32_t> maker_;  // Each item's recompute function.
  std::vector<RecipeState> recipes_;
  size_t declared_ = 0;
  // Operations hold their inputs for the rest of their forward pass.
  uint32_t first_open_ = 0;
  uint32_t next_operation_ = 0;
  StepProfile::Memory memory_;  // At the latest call.
  size_t event_ = 0;
  bool unsettled_ = false;
  int64_t ceiling_ = 0;
  size_t spills_ = 0;
  double now_ = 0;
  double download_free_ = 0;
  double upload_free_ = 0;
  uint64_t tick_ = 0;
  Simulation result_;
};

}  // namespace

Simulation Simulate(const StepProfile& profile,
                    std::shared_ptr<const Plan> plan,
                    const SavedTensorOptions& options) {
  return Simulator(profile, std::move(plan), options).Run();
}

double CodecNanos(const StepProfile::Rates& rates, size_t size) {
  return Nanos(size, rates.encode) + Nanos(size, rates.decode);
}

double RecipeNanos(const StepProfile& profile,
                   const StepProfile::Recipe& recipe) {
  if (recipe.nanos > 0) return static_cast<double>(recipe.nanos);
  size_t size = 0;
  for (const uint32_t output : recipe.outputs)
    size += profile.items[output].size;
  return CodecNanos(profile.rates, size);
}

}  // namespace ferry::internal
