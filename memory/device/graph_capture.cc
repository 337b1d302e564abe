#include "ferry/memory/device/graph_capture.h"

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"

namespace ferry::internal {
namespace {

struct Ticket {
  std::shared_ptr<const void> kept;
  Ticket* next = nullptr;
};

// A list without a lock, because a graph may outlive its device and end while
// the process exits.
constinit std::atomic<Ticket*> returned_tickets = nullptr;

}  // namespace

absl::Status CapturableStream::WaitFor(GraphNode node, CallSite site) {
  if (node.capture == 0) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const uint64_t capture, CaptureId());
  if (capture != node.capture || device().OmitsWaitAt(site)) {
    return absl::OkStatus();
  }
  return Join(node);
}

absl::StatusOr<uint64_t> CaptureIdOf(Stream& stream) {
  if (stream.device().kind() == DeviceKind::kHost) return 0;
  return CapturableStream::Of(stream).CaptureId();
}

void* TicketFor(std::shared_ptr<const void> kept) {
  return new Ticket{std::move(kept)};
}

void OnGraphGone(void* ticket) {
  auto* returned = static_cast<Ticket*>(ticket);
  returned->next = returned_tickets.load();
  while (!returned_tickets.compare_exchange_weak(returned->next, returned)) {
  }
}

void ReleaseWhatGraphsKept() {
  if (returned_tickets.load(std::memory_order_relaxed) == nullptr) return;
  for (Ticket* ticket = returned_tickets.exchange(nullptr);
       ticket != nullptr;) {
    delete std::exchange(ticket, ticket->next);
  }
}

}  // namespace ferry::internal
