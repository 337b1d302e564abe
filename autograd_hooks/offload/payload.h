#ifndef FERRY_AUTOGRAD_HOOKS_OFFLOAD_PAYLOAD_H_
#define FERRY_AUTOGRAD_HOOKS_OFFLOAD_PAYLOAD_H_

#include <cassert>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "ferry/autograd_hooks/offload/host_copy.h"
#include "ferry/autograd_hooks/offload/loan.h"
#include "ferry/autograd_hooks/planning/entry.h"
#include "ferry/autograd_hooks/recompute/recipe_checks.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/graph_capture.h"
#include "ferry/memory/storage.h"

namespace ferry::internal {

class CopyBatch;

// An entry with its bytes.
//
// Note [Reusing a saved buffer]
// A trainer that keeps its buffers overwrites each one once it has used or
// released the save, and never frees it. A device-to-host copy may still be
// reading the buffer then. So the use waits for that copy, and at the release
// so does the stream that wrote the buffer.
struct Payload : Entry {
  // Makes `storage`, ready in `stream`'s order, the uncompressed device form.
  void Hold(Storage storage, Stream& stream) {
    assert(batch == nullptr && !loan);
    bytes = std::move(storage);
    address = bytes.data();
    span_at = span_offset;
    fetched = Fence();
    writer = stream.shared_from_this();
  }

  // The same for a new entry whose bytes are on loan.
  void Hold(Loan lent, Stream& stream) {
    assert(!bytes && !loan);
    address = lent.data;
    loan = std::move(lent);
    span_at = span_offset;
    writer = stream.shared_from_this();
  }

  // Call it before anything that needs `bytes`, and before changing `writer`.
  void WrapLoan() {
    if (loan) bytes = loan.Wrap(*writer);
  }

  // Makes the bytes on the device its only form.
  void ForgetCopies() {
    assert(batch == nullptr);
    host_copy = HostCopy();
    offloaded = Fence();
    offload_awaited_by = 0;
    spill.Reset();
    reuser = nullptr;
  }

  // The device form, compressed or not. For the uncompressed one, `span_at` is
  // where in it the span starts.
  Storage bytes;
  Loan loan;  // Stands for `bytes` until they are needed.
  size_t span_at = 0;
  // It can be read after `fetched`, or if that is empty in `writer`'s order.
  Fence fetched;
  std::shared_ptr<Stream> writer;
  FenceSet other_writes;  // From saves on other streams.

  // Holds a copy to or from the host that has yet to be launched, or is null.
  CopyBatch* batch = nullptr;
  HostCopy host_copy;
  Fence offloaded;  // Empty if the copy was in `writer`'s order.
  uint64_t offload_awaited_by = 0;  // The id of a stream that is past it.
  Storage spill;                    // See Note [Primary and spill].

  // The stream that may overwrite what `offloaded` reads, and an empty storage
  // of that stream whose release makes it wait.
  std::shared_ptr<Stream> reuser;
  Storage reuse_guard;

  // The capture whose graph moves it, or 0. See Note [A frozen plan].
  uint64_t capture = 0;
  GraphNode graph_copy;  // Its latest copy, until `writer` has waited for that.
  bool moved_in_graph = false;

  CheckedViews views;  // If it is recomputable.
  std::string name;    // Only while tracing.
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_OFFLOAD_PAYLOAD_H_
