#include "ferry/memory/device/stream.h"

#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/process.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/fence.h"
#include "ferry/memory/device/operations.h"

namespace ferry {

Stream::Stream(std::shared_ptr<Device> device)
    : device_(std::move(device)), id_(NextUniqueId()) {}

absl::Status Stream::WaitFor(const Fence& fence, CallSite site) {
  Event* event = fence.event();
  if (event == nullptr || event->stream_id() == id_ ||
      device_->OmitsWaitAt(site)) {
    return absl::OkStatus();
  }
  if (event->device().kind() != device_->kind()) {
    return absl::InvalidArgumentError(
        absl::StrCat("a stream of ", device_->name(),
                     " cannot wait for a fence of ", event->device().name()));
  }
  return WaitForEvent(*event);
}

absl::Status Stream::WaitFor(const FenceSet& fences, CallSite site) {
  for (const Fence& fence : fences) FERRY_RETURN_IF_ERROR(WaitFor(fence, site));
  return absl::OkStatus();
}

absl::Status Stream::WaitFor(Stream& other, CallSite site) {
  if (&other == this) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const Fence fence, other.Record());
  return WaitFor(fence, site);
}

absl::Status Stream::Synchronize(CallSite site) {
  FERRY_ASSIGN_OR_RETURN(const Fence fence, Record());
  return fence.Synchronize(site);
}

absl::Status Stream::NoteAccess(absl::string_view /*name*/,
                                const Access& /*access*/) {
  return absl::OkStatus();
}

absl::Status Stream::RefuseCapture(absl::string_view what) const {
  FERRY_ASSIGN_OR_RETURN(const bool capturing, IsCapturing());
  if (!capturing) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(what,
                   " cannot be captured in a CUDA graph; call it before the "
                   "capture begins or after it ends"));
}

}  // namespace ferry
