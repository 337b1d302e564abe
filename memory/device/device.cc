#include "ferry/memory/device/device.h"

#include <atomic>
#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/mutex.h"

namespace ferry {

absl::Status Device::NoteHostAccess(absl::string_view /*name*/,
                                    const Access& /*access*/) {
  return absl::OkStatus();
}

absl::StatusOr<void*> Device::AllocatePinned(size_t /*size*/) {
  return absl::UnimplementedError(name() + " has no driver; use Pin");
}

absl::Status Device::FreePinned(void* /*data*/) {
  return absl::UnimplementedError(name() + " has no driver; use Unpin");
}

absl::Status Device::CompareGpus(const Device& other,
                                 absl::string_view what) const {
  if (other.kind() == kind() && other.ordinal() == ordinal()) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat(what, " is on ", other.name(), ", not on ", name(),
                   "; use one runtime for each GPU"));
}

absl::Status Device::StickyError() const {
  if (InForkedChild()) {
    return absl::FailedPreconditionError(
        "this process is a fork of the one that opened the device, and cannot "
        "use it; keep Ferry's objects out of forked workers, or spawn them");
  }
  const internal::MutexLock lock(&mutex_);
  return error_;
}

void Device::Fail(const absl::Status& error) {
  if (error.ok() || InForkedChild()) return;
  const internal::MutexLock lock(&mutex_);
  error_.Update(error);
  failed_.store(true, std::memory_order_release);
}

void Device::Defer(std::function<bool()> attempt) {
  const internal::MutexLock lock(&mutex_);
  deferred_.push_back(std::move(attempt));
  has_deferred_.store(true, std::memory_order_release);
}

void Device::RunDeferred() {
  if (!has_deferred_.load(std::memory_order_acquire) || InForkedChild()) return;
  std::vector<std::function<bool()>> attempts;
  {
    const internal::MutexLock lock(&mutex_);
    attempts.swap(deferred_);
    has_deferred_.store(false, std::memory_order_release);
  }
  for (std::function<bool()>& attempt : attempts) {
    if (!attempt()) Defer(std::move(attempt));
  }
}

}  // namespace ferry
