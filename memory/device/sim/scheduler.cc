#include "ferry/memory/device/sim/scheduler.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "ferry/memory/device/sim/vector_clock.h"

namespace ferry::internal::sim {
namespace {

// Above this, work runs to keep the queues and the memory they hold bounded.
constexpr size_t kMaxPending = 8192;

constexpr std::array<uint64_t, 4> kEagerness = {0, 1, 4, 12};

}  // namespace

Scheduler::Scheduler(uint64_t seed)
    : random_(seed), eagerness_(kEagerness[seed % kEagerness.size()]) {}

size_t Scheduler::AddLane() {
  lanes_.emplace_back();
  return lanes_.size() - 1;
}

Epoch Scheduler::Push(size_t lane, Body body, Epoch after) {
  Queue& queue = lanes_[lane];
  queue.pending.push_back({.body = std::move(body), .after = after});
  busy_.insert(lane);
  const Epoch epoch{.lane = lane, .position = queue.run + queue.pending.size()};
  if (++pending_ > kMaxPending) RunSome(2);
  if (Draw(16) < eagerness_) RunSome(1 + Draw(4));
  return epoch;
}

void Scheduler::Hold(size_t lane, bool delay) {
  Queue& queue = lanes_[lane];
  const uint64_t tail = queue.run + queue.pending.size();
  if (delay) {
    queue.delayed_after.push_back(tail);
  } else {
    queue.stalled_after = std::min(queue.stalled_after, tail);
  }
}

void Scheduler::Release(size_t lane) {
  lanes_[lane].stalled_after = kNever;
  lanes_[lane].delayed_after.clear();
}

void Scheduler::EndDelays(const VectorClock& needed) {
  for (const size_t index : busy_) {
    auto& delays = lanes_[index].delayed_after;
    while (!delays.empty() && delays.front() < needed.at(index)) {
      delays.pop_front();
    }
  }
}

uint64_t Scheduler::Limit(size_t index) const {
  const Queue& lane = lanes_[index];
  const uint64_t delay =
      lane.delayed_after.empty() ? kNever : lane.delayed_after.front();
  return std::max(lane.run, std::min(lane.stalled_after, delay));
}

bool Scheduler::IsHeld(const VectorClock& needed) const {
  return std::ranges::any_of(
      busy_, [&](size_t index) { return needed.at(index) > Limit(index); });
}

bool Scheduler::IsStalled(const VectorClock& needed) const {
  return std::ranges::any_of(busy_, [&](size_t index) {
    const Queue& lane = lanes_[index];
    return needed.at(index) > std::max(lane.run, lane.stalled_after);
  });
}

void Scheduler::Run(const VectorClock& needed) {
  EndDelays(needed);
  while (Step(&needed)) {
  }
}

void Scheduler::RunSome(size_t count) {
  while (count-- > 0 && Step(nullptr)) {
  }
}

bool Scheduler::Step(const VectorClock* needed) {
  size_t candidates = 0;
  size_t chosen = 0;
  for (const size_t index : busy_) {
    const Queue& lane = lanes_[index];
    const uint64_t limit = needed != nullptr ? needed->at(index) : Limit(index);
    if (lane.run < limit && HasRun(lane.pending.front().after) &&
        Draw(++candidates) == 0) {
      chosen = index;
    }
  }
  if (candidates == 0) return false;
  Queue& lane = lanes_[chosen];
  if (Body& body = lane.pending.front().body) {
    body();
    spent_.push_back(std::move(body));
  }
  lane.pending.pop_front();
  ++lane.run;
  --pending_;
  if (lane.pending.empty()) busy_.erase(chosen);
  return true;
}

void Scheduler::Abandon() {
  for (const size_t index : busy_) {
    for (Operation& operation : lanes_[index].pending) {
      spent_.push_back(std::move(operation.body));
    }
    lanes_[index].pending.clear();
  }
  busy_.clear();
  pending_ = 0;
}

std::vector<Scheduler::Body> Scheduler::TakeSpent() {
  return std::exchange(spent_, {});
}

uint64_t Scheduler::Draw(uint64_t bound) {
  // SplitMix64.
  uint64_t z = random_ += 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return (z ^ (z >> 31)) % bound;
}

}  // namespace ferry::internal::sim
