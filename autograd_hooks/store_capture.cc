// The store under the capture of a CUDA graph.
//
// Note [A frozen plan]
// A capture that begins between two steps gets a plan of its own, made at once
// from the earlier steps. The scheduler follows it as in any step, but what the
// capture's first stream saves is moved by GraphMover, as nodes of the graph.
// Nothing is timed, measured or proven meanwhile.
//
// The host does not see replays. Bytes that it brought back outside the graph
// would be stale after the next one, so an entry that the graph moves can be
// used only in that graph. All others that it saves stay where they are. For
// the same reason, what a declared recipe recomputes outside any graph serves
// one use.

#include <cstdint>

#include "absl/status/status.h"
#include "ferry/autograd_hooks/store.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/graph_capture.h"

namespace ferry::internal {

absl::Status Store::CheckCapture(Call& call) {
  uint64_t id = 0;
  if (call.may_be_capturing) {
    FERRY_ASSIGN_OR_RETURN(id, CaptureIdOf(call.stream));
    call.may_be_capturing = id != 0;
  }
  if (id == capture_.id) return absl::OkStatus();
  if (capture_.stream != nullptr) {
    learner_.Thaw();
    for (const auto& [identity, stored] : stored_) {
      if (stored->capture != 0) scheduler_.Place(*stored, Placement::kKeep);
    }
  }
  capture_ = {.id = id, .offloads_before = scheduler_.ledger().offloads};
  if (id == 0 || !learner_.MayFreeze()) return absl::OkStatus();
  capture_.stream = &call.stream;
  FERRY_RETURN_IF_ERROR(learner_.Freeze());
  for (bool more = true; more;) {
    FERRY_ASSIGN_OR_RETURN(more, recomputer_.prover().Await());
  }
  return absl::OkStatus();
}

void Store::AfterCapturedSave(Stored& stored) {
  if (stored.capture != capture_.id) {
    // Each replay of the graph writes these bytes anew, at the same address.
    scheduler_.Place(stored, Placement::kKeep);
  } else if (learner_.is_bounded() && !learner_.has_plan() &&
             scheduler_.ledger().offloads > capture_.offloads_before) {
    reporter_.NoteCapture(Reporter::Capture::kUnplanned);
  }
}

absl::Status Store::BeforeCapturedUse(Call& call, const SavedView& view) {
  FERRY_RETURN_IF_ERROR(FollowCapture(call));
  const Stored& stored = *view.stored;
  const bool left =
      stored.moved_in_graph || (stored.recomputable && stored.may_change);
  if (left && stored.capture != GraphOf(call)) {
    return absl::FailedPreconditionError(
        "this saved tensor is offloaded, compressed or recomputed by the CUDA "
        "graph that saved it, and cannot be used outside that graph or on "
        "another stream; capture forward and backward in one graph");
  }
  const bool may_be_stale =
      stored.is_replayed && stored.recomputable &&
      view.purpose == SavedView::For::kBackward &&
      (stored.capture == 0 || stored.capture != capture_.id);
  return may_be_stale ? DropStaleResults() : absl::OkStatus();
}

absl::Status Store::DropStaleResults() {
  for (const auto& [identity, stored] : stored_) {
    if (stored->may_be_stale) {
      FERRY_RETURN_IF_ERROR(scheduler_.DropResult(*stored));
    }
  }
  return absl::OkStatus();
}

}  // namespace ferry::internal
