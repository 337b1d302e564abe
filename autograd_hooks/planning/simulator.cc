#include "ferry/autograd_hooks/planning/simulator.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "ferry/autograd_hooks/planning/entry.h"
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
        min_size_(options.min_size),
        scheduler_(*this, options.device_budget),
        entries_(profile.items.size()),
        maker_(profile.items.size(), kNoIndex),
        recipes_(profile.recipes.size()) {
    result_.offloaded.resize(profile.items.size());
    scheduler_.SetPlan(plan_);
  }

  Simulation Run() && {
    for (const auto [kind, index, nanos] : profile_.events) {
      now_ += static_cast<double>(nanos);
      tick_ += kind == Kind::kUse ? 1 : kUsesHeld;
      switch (kind) {
        case Kind::kSave:
          Save(index);
          break;
        case Kind::kUse:
          scheduler_.CountUse();
          Use(index);
          break;
        case Kind::kRelease:
          Release(index);
          break;
        case Kind::kDeclare:
          Declare(index);
          break;
        case Kind::kForget:
          if (recipes_[index].active) ReleaseRecipe(index);
          break;
      }
      if (kind == Kind::kSave) {
        const Scheduler::Ledger& ledger = scheduler_.ledger();
        result_.peak_after_leaving =
            std::max(result_.peak_after_leaving,
                     ledger.device_plain + ledger.device_coded);
      }
    }
    result_.nanos = now_;
    result_.ledger = scheduler_.ledger();
    return std::move(result_);
  }

 private:
  struct Timed : Entry {
    size_t handles = 0;
    double offloaded_at = 0;
    double fetched_at = 0;
    uint64_t held_until = 0;
  };

  struct RecipeState {
    bool active = false;
    int depth = 0;
    size_t holders = 0;
  };

  void Save(uint32_t index) {
    Timed& entry = entries_[index];
    if (entry.handles > 0) {
      ++entry.handles;
      scheduler_.SaveAgain(entry).IgnoreError();
      return;
    }
    const StepProfile::Item& item = profile_.items[index];
    std::destroy_at(&entry);
    std::construct_at(&entry);
    entry.handles = 1;
    entry.item = index;
    entry.size = item.size;
    entry.span_size = item.span_size;
    entry.dtype = item.dtype;
    entry.placement = PlacementForSize(item.placement, item.size, min_size_);
    const uint32_t maker = maker_[index];
    entry.recomputable = maker != kNoIndex && recipes_[maker].holders > 0 &&
                         entry.placement != Placement::kKeep;
    size_t capacity = 0;
    if (entry.recomputable) {
      ++recipes_[maker].holders;
    } else if (plan_ != nullptr) {
      capacity = CodedCapacity(item.dtype, item.span_size,
                               plan_->items[index].coded_fraction);
    }
    scheduler_.Add(entry, capacity).IgnoreError();
  }

  void Use(uint32_t index) {
    Timed& entry = entries_[index];
    ++entry.busy;
    if (entry.recomputable && entry.device == Form::kNone) {
      const StepProfile::Recipe& recipe = profile_.recipes[maker_[index]];
      for (const uint32_t input : recipe.inputs) Use(input);
      now_ += RecipeNanos(profile_, recipe);
      for (const uint32_t input : recipe.inputs) entries_[input].held_until = 0;
      for (const uint32_t output : recipe.outputs) {
        Timed& made = entries_[output];
        if (made.handles == 0 || made.device != Form::kNone ||
            !made.recomputable) {
          continue;
        }
        scheduler_.Recomputed(made);
      }
    }
    scheduler_.PrepareUse(entry).IgnoreError();
    scheduler_.Use(entry).IgnoreError();
    entry.held_until = tick_ + kUsesHeld;
    --entry.busy;
  }

  void Release(uint32_t index) {
    Timed& entry = entries_[index];
    if (--entry.handles > 0) return;
    scheduler_.Remove(entry);
    if (entry.recomputable) ReleaseRecipe(maker_[index]);
  }

  void Declare(uint32_t index) {
    if (plan_ != nullptr && !plan_->active_recipes[index]) return;
    const StepProfile::Recipe& recipe = profile_.recipes[index];
    int depth = 1;
    for (const uint32_t input : recipe.inputs) {
      if (maker_[input] == kNoIndex) continue;
      depth = std::max(depth, recipes_[maker_[input]].depth + 1);
    }
    if (depth > kMaxRecipeDepth) return;
    recipes_[index] = {.active = true, .depth = depth, .holders = 1};
    for (const uint32_t input : recipe.inputs) Save(input);
    for (const uint32_t output : recipe.outputs) maker_[output] = index;
  }

  void ReleaseRecipe(uint32_t index) {
    if (--recipes_[index].holders > 0) return;
    for (const uint32_t input : profile_.recipes[index].inputs) Release(input);
  }

  absl::Status Encode(Entry& entry, size_t /*capacity*/) override {
    now_ += Nanos(entry.span_size, profile_.rates.encode);
    ++result_.codings;
    return absl::OkStatus();
  }

  absl::Status Decode(Entry& entry) override {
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
    now_ = std::max({now_, timed.offloaded_at, timed.fetched_at});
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
    now_ = std::max(now_, entries_[entry.item].fetched_at);
    return absl::OkStatus();
  }

  bool HeldElsewhere(const Entry& entry) const override {
    if (entry.device != Form::kPlain) return false;
    return profile_.items[entry.item].held ||
           tick_ < entries_[entry.item].held_until;
  }

  const StepProfile& profile_;
  const std::shared_ptr<const Plan> plan_;
  const size_t min_size_;
  Scheduler scheduler_;
  std::vector<Timed> entries_;
  std::vector<uint32_t> maker_;  // Each item's recompute function.
  std::vector<RecipeState> recipes_;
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
