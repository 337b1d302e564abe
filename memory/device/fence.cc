#include "ferry/memory/device/fence.h"

#include <algorithm>
#include <atomic>
#include <cassert>
#include <chrono>
#include <cstdint>
#include <memory>
#include <thread>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"

namespace ferry {

Fence::Fence(std::unique_ptr<Event> event, const Stream& stream,
             uint64_t sequence)
    : event_(event.release()) {
  assert(event_->fences_ == 0);
  event_->fences_.store(1, std::memory_order_relaxed);
  event_->device_ = stream.device_;
  event_->stream_id_ = stream.id();
  event_->sequence_ = sequence;
}

void Fence::Release() {
  if (event_->fences_.fetch_sub(1, std::memory_order_acq_rel) > 1) return;
  // The device owns the pool that the event returns to.
  const std::shared_ptr<Device> device = std::move(event_->device_);
  event_->Recycle(*device);
}

absl::StatusOr<bool> Fence::IsDone() const {
  return empty() ? true : event_->IsDone();
}

absl::Status Fence::Synchronize(CallSite site) const {
  if (empty() || event_->device().OmitsWaitAt(site)) return absl::OkStatus();
  const internal::HostScope scope{internal::HostScope::WaitingForDevice()};
  return event_->BlockUntilDone();
}

absl::Status Fence::Synchronize(std::chrono::nanoseconds timeout,
                                CallSite site) const {
  if (empty() || event_->device().OmitsWaitAt(site)) return absl::OkStatus();
  const internal::HostScope scope{internal::HostScope::WaitingForDevice()};
  // CUDA has no timed wait. Sleeping for a share of the time waited so far
  // keeps short waits sharp and long ones cheap.
  constexpr std::chrono::nanoseconds kSpin = std::chrono::microseconds(200);
  constexpr std::chrono::nanoseconds kLongestNap = std::chrono::milliseconds(1);
  const auto start = std::chrono::steady_clock::now();
  while (true) {
    FERRY_ASSIGN_OR_RETURN(const bool done, event_->IsDone());
    if (done) return absl::OkStatus();
    const std::chrono::nanoseconds waited =
        std::chrono::steady_clock::now() - start;
    if (waited >= timeout) {
      return absl::DeadlineExceededError(
          absl::StrCat("the device had not finished after ",
                       std::chrono::duration<double>(timeout).count(), " s"));
    }
    if (waited > kSpin) {
      std::this_thread::sleep_for(
          std::min({waited / 16, kLongestNap, timeout - waited}));
    }
  }
}

absl::StatusOr<int64_t> Fence::NanosSince(const Fence& start) const {
  if (empty() || start.empty() ||
      &event_->device() != &start.event_->device()) {
    return absl::InvalidArgumentError(
        "only two fences from Stream::RecordTimed on one device can be timed");
  }
  return event_->NanosSince(*start.event_);
}

void FenceSet::Add(const Fence& fence) {
  if (fence.empty()) return;
  for (Fence& held : fences_) {
    if (held.Covers(fence)) return;
    if (fence.Covers(held)) {
      held = fence;
      return;
    }
  }
  fences_.push_back(fence);
}

absl::StatusOr<bool> FenceSet::DropDone() {
  for (auto* it = fences_.begin(); it != fences_.end();) {
    FERRY_ASSIGN_OR_RETURN(const bool done, it->IsDone());
    it = done ? fences_.erase(it) : it + 1;
  }
  return fences_.empty();
}

absl::Status FenceSet::Synchronize(CallSite site) const {
  for (const Fence& fence : fences_) {
    FERRY_RETURN_IF_ERROR(fence.Synchronize(site));
  }
  return absl::OkStatus();
}

}  // namespace ferry
