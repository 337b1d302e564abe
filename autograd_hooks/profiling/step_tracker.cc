#include "ferry/autograd_hooks/profiling/step_tracker.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace ferry::internal {
namespace {

using Kind = StepProfile::EventKind;

bool Alike(const StepProfile::Item& a, const StepProfile::Item& b) {
  return a.dtype == b.dtype;
}

// The first call among `events` from `cursor` on.
size_t SkipToCall(const std::vector<StepProfile::Event>& events,
                  size_t cursor) {
  while (cursor < events.size() && !IsCall(events[cursor].kind)) ++cursor;
  return cursor;
}

}  // namespace

bool StepTracker::WouldStartStep(const StepProfile::Item* item) const {
  // See Note [Where a step ends].
  if (!last_call_was_use_) return false;
  const bool endless = later_passes_ + 1 >= kMaxMicroBatches &&
                       first_pass_unused_ <= first_pass_items_ / 8;
  return (endless || unused_bytes_ <= peak_unused_bytes_ / 8) &&
         (item == nullptr || Alike(*item, seen_.items.front()));
}

double StepTracker::steepest_scale() const {
  if (candidates_.empty()) return 1;
  const size_t expected = candidates_.front().expected_largest;
  return std::max(scale_, expected == 0 ? 1.0
                                        : static_cast<double>(largest_) /
                                              static_cast<double>(expected));
}

bool StepTracker::IsOver() const {
  // Half the limit, since each save may yet add a release.
  return (handles_ == 0 && !seen_.events.empty() &&
          seen_.events.back().kind == Kind::kRelease) ||
         std::max(seen_.events.size(), seen_.items.size()) >=
             StepProfile::kMaxEvents / 2;
}

void StepTracker::Begin() {
  in_step_ = true;
  ++step_;
  const std::shared_ptr<KnownStep> likeliest =
      known_.empty() ? nullptr : known_.front()->successor.lock();
  for (const std::shared_ptr<KnownStep>& kind : known_) {
    candidates_.insert(
        kind == likeliest ? candidates_.begin() : candidates_.end(), {kind});
  }
}

std::shared_ptr<KnownStep> StepTracker::End(bool timed) {
  std::shared_ptr<KnownStep> kind;
  if (used_any_) {
    ++steps_ended_;
    const auto match = std::ranges::find_if(
        candidates_, [&](const auto& c) { return Fits(*c.kind, c.cursor); });
    if (match != candidates_.end()) {
      ++steps_recognised_;
      kind = match->kind;
      kind->Repeat(seen_, timed);
    } else {
      kind = std::make_shared<KnownStep>(seen_);
    }
    if (!known_.empty()) known_.front()->successor = kind;
    kind->last_seen = step_;
    std::erase(known_, kind);
    known_.insert(known_.begin(), kind);
    if (known_.size() > kMaxKinds) known_.pop_back();
  }

  in_step_ = used_any_ = last_call_was_use_ = false;
  // All of these keep their capacity, which clear() would cost the hash map.
  seen_.items.clear();
  seen_.recipes.clear();
  seen_.events.clear();
  items_.erase(items_.begin(), items_.end());
  states_.clear();
  candidates_.clear();
  calls_ = later_passes_ = first_pass_items_ = first_pass_unused_ = 0;
  largest_ = 0;
  handles_ = seen_bytes_ = unused_bytes_ = peak_unused_bytes_ = 0;
  scale_ = 1;
  bytes_at_rescale_ = 0;
  return kind;
}

// Whether a candidate that has matched every call so far ends here too.
bool StepTracker::Fits(const KnownStep& kind, size_t cursor) const {
  const StepProfile& outline = kind.outline();
  const auto same_recipe = [](const auto& a, const auto& b) {
    return a.inputs == b.inputs && a.outputs == b.outputs;
  };
  return SkipToCall(outline.events, cursor) == outline.events.size() &&
         outline.items.size() == seen_.items.size() &&
         std::ranges::equal(outline.recipes, seen_.recipes, same_recipe);
}

StepTracker::Found StepTracker::FindOrAdd(const Identity& identity,
                                          const StepProfile::Item& item) {
  const auto [it, is_new] = items_.try_emplace(identity, seen_.items.size());
  const uint32_t index = it->second;
  if (!is_new) return {index, false};
  seen_.items.push_back(item);
  states_.emplace_back();
  seen_bytes_ += item.size;
  largest_ = std::max(largest_, item.size);
  if (!used_any_) first_pass_items_ = index + 1;
  std::erase_if(candidates_, [&](const Candidate& candidate) {
    const auto& items = candidate.kind->outline().items;
    return index >= items.size() || !Alike(items[index], item);
  });
  for (Candidate& candidate : candidates_) {
    const size_t size = candidate.kind->outline().items[index].size;
    candidate.expected_bytes += size;
    candidate.expected_largest = std::max(candidate.expected_largest, size);
  }
  UpdateScale();
  return {index, true};
}

void StepTracker::UpdateScale() {
  if (candidates_.empty() || seen_bytes_ < 2 * bytes_at_rescale_) return;
  const Candidate& best = candidates_.front();
  // The first few small tensors say little about the rest.
  if (best.expected_bytes <= best.kind->total_bytes() / 256) return;
  if (best.expected_bytes == seen_bytes_ && scale_ == 1) return;
  const double scale = static_cast<double>(seen_bytes_) /
                       static_cast<double>(best.expected_bytes);
  if (std::abs(scale - scale_) <= 0.01 * scale_) return;
  scale_ = scale;
  bytes_at_rescale_ = seen_bytes_;
}

void StepTracker::AddCall(Kind kind, uint32_t index) {
  seen_.events.push_back({.kind = kind, .index = index});
  ++calls_;
  later_passes_ += last_call_was_use_ && kind != Kind::kUse ? 1 : 0;
  last_call_was_use_ = kind == Kind::kUse;
  for (auto it = candidates_.begin(); it != candidates_.end();) {
    const auto& events = it->kind->outline().events;
    const size_t next = SkipToCall(events, it->cursor);
    it->cursor = next + 1;
    const bool same = next < events.size() && events[next].kind == kind &&
                      events[next].index == index;
    it = same ? it + 1 : candidates_.erase(it);
  }
}

void StepTracker::Save(uint32_t item) {
  ++handles_;
  if (states_[item].handles++ == 0) {
    states_[item].used = false;
    first_pass_unused_ += item < first_pass_items_ ? 1 : 0;
    unused_bytes_ += seen_.items[item].size;
    peak_unused_bytes_ = std::max(peak_unused_bytes_, unused_bytes_);
  }
  AddCall(Kind::kSave, item);
}

void StepTracker::NoteUsed(uint32_t item) {
  if (std::exchange(states_[item].used, true)) return;
  unused_bytes_ -= seen_.items[item].size;
  first_pass_unused_ -= item < first_pass_items_ ? 1 : 0;
}

void StepTracker::Use(uint32_t item) {
  used_any_ = true;
  NoteUsed(item);
  AddCall(Kind::kUse, item);
}

void StepTracker::Release(uint32_t item) {
  --handles_;
  if (--states_[item].handles == 0) NoteUsed(item);
  seen_.events.push_back({.kind = Kind::kRelease, .index = item});
}

uint32_t StepTracker::Declare(std::vector<uint32_t> inputs) {
  const auto index = static_cast<uint32_t>(seen_.recipes.size());
  seen_.recipes.emplace_back().inputs = std::move(inputs);
  AddCall(Kind::kDeclare, index);
  return index;
}

void StepTracker::AddOutput(uint32_t recipe, uint32_t item) {
  seen_.recipes[recipe].outputs.push_back(item);
}

void StepTracker::Forget(uint32_t recipe) {
  seen_.events.push_back({.kind = Kind::kForget, .index = recipe});
}

}  // namespace ferry::internal
