#include "ferry/memory/device/sim/backlog.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ferry/memory/device/operations.h"

namespace ferry::internal::sim {
namespace {

bool Conflict(const Touch& a, const Touch& b) {
  return (a.write || b.write) && a.region->data == b.region->data &&
         a.begin < b.end && b.begin < a.end;
}

// Nothing unless pinned memory is read, and none is written.
std::optional<size_t> DigestOfPinnedReads(const std::vector<Touch>& touches) {
  std::optional<size_t> digest;
  for (const Touch& touch : touches) {
    if (touch.region->space != MemorySpace::kPinned) continue;
    if (touch.write) return std::nullopt;
    const std::string_view bytes(
        reinterpret_cast<const char*>(touch.region->data + touch.begin),
        touch.end - touch.begin);
    digest = 31 * digest.value_or(0) + std::hash<std::string_view>()(bytes);
  }
  return digest;
}

}  // namespace

std::function<void()> Backlog::Add(const std::string* name,
                                   std::vector<Touch> touches,
                                   std::function<void()> body) {
  auto job = std::make_shared<Job>(Job{.number = next_++,
                                       .name = name,
                                       .touches = std::move(touches),
                                       .body = std::move(body)});
  for (const Touch& touch : job->touches) {
    jobs_[touch.region->data].emplace(job->number, job.get());
  }
  return [this, job = std::move(job)] {
    if (!std::exchange(job->has_run, true)) job->body();
    Retire(*job);
  };
}

void Backlog::CatchUp(const std::vector<Touch>& touches, uint64_t before) {
  for (const Touch& touch : touches) {
    const auto block = jobs_.find(touch.region->data);
    if (block == jobs_.end()) continue;
    std::vector<Job*> earlier;
    for (const auto& [number, job] : block->second) {
      if (number >= before) break;
      if (std::ranges::any_of(job->touches, std::bind_front(Conflict, touch))) {
        earlier.push_back(job);
      }
    }
    for (Job* job : earlier) {
      if (!job->has_run) RunAhead(*job);
      // From here on a stream, and not the host, may change what it read.
      if (touch.write && touch.region->space == MemorySpace::kPinned) {
        Retire(*job);
      }
    }
  }
}

void Backlog::RunAhead(Job& job) {
  CatchUp(job.touches, job.number);
  job.has_run = true;
  job.body();
  job.digest = DigestOfPinnedReads(job.touches);
  if (!job.digest) Retire(job);
}

void Backlog::Retire(Job& job) {
  if (job.digest && job.digest != DigestOfPinnedReads(job.touches)) {
    races_.push_back(
        "race: the host changed pinned memory without waiting for \"" +
        *job.name + "\", which reads it");
  }
  job.digest.reset();
  for (const Touch& touch : job.touches) {
    const auto block = jobs_.find(touch.region->data);
    if (block == jobs_.end()) continue;
    block->second.erase(job.number);
    if (block->second.empty()) jobs_.erase(block);
  }
}

}  // namespace ferry::internal::sim
