#include "ferry/memory/device/device.h"

#include <atomic>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace ferry {

absl::Status Device::NoteHostAccess(absl::string_view /*name*/,
                                    const Access& /*access*/) {
  return absl::OkStatus();
}

absl::Status Device::health() const {
  if (InForkedChild()) [[unlikely]] {
    return absl::FailedPreconditionError(
        "this process is a fork of the one that opened the device, and cannot "
        "use it; keep Ferry's objects out of forked workers, or spawn them");
  }
  if (!failed_.load(std::memory_order_acquire)) return absl::OkStatus();
  const std::scoped_lock lock(mutex_);
  return error_;
}

void Device::Fail(const absl::Status& error) {
  if (error.ok() || InForkedChild()) return;
  const std::scoped_lock lock(mutex_);
  error_.Update(error);
  failed_.store(true, std::memory_order_release);
}

void Device::Defer(std::function<bool()> attempt) {
  const std::scoped_lock lock(mutex_);
  deferred_.push_back(std::move(attempt));
  has_deferred_.store(true, std::memory_order_release);
}

void Device::RunDeferred() {
  if (!has_deferred_.load(std::memory_order_acquire) || InForkedChild()) return;
  std::vector<std::function<bool()>> attempts;
  {
    const std::scoped_lock lock(mutex_);
    attempts.swap(deferred_);
    has_deferred_.store(false, std::memory_order_release);
  }
  for (std::function<bool()>& attempt : attempts) {
    if (!attempt()) Defer(std::move(attempt));
  }
}

}  // namespace ferry
