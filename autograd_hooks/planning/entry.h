#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_ENTRY_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_ENTRY_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/dtype.h"

namespace ferry::internal {

// How an entry is stored in one place. kCoded is compressed.
enum class Form : uint8_t { kNone, kPlain, kCoded };

// One saved storage, as the scheduler sees it.
struct Entry {
  enum class State : uint8_t {
    kAway,     // Not on the device.
    kManaged,  // On the device, within the budget.
    kSaving,   // On its way out, and beyond the budget while it is copied.
    kLent,     // It would have left, but the trainer holds it too.
    kHeld,     // The same for an unfinished one, which has no copy.
    kInUse,    // Unpacked, and perhaps still held by the trainer.
  };

  // A span starts at a multiple of this, so that it keeps its alignment.
  static constexpr size_t kSpanAlignment = 256;

  bool Covers(size_t offset, size_t length) const {
    return offset >= span_offset && offset + length <= span_offset + span_size;
  }

  // Widens the span to take in a range, before anything has been copied. A span
  // of half the storage or more becomes the whole: other views tend to follow.
  void Cover(size_t offset, size_t length) {
    size_t begin = RoundDown(offset, kSpanAlignment);
    size_t end = std::min(RoundUp(offset + length, 16), size);
    if (span_size > 0) {
      begin = std::min(begin, span_offset);
      end = std::max(end, span_offset + span_size);
    }
    const bool whole = end - begin >= size / 2;
    span_offset = whole ? 0 : begin;
    span_size = whole ? size : end - begin;
  }

  // The size of the span once it is back on the device.
  size_t restored_size() const { return skew + span_size; }

  // The size that the host's copy takes on the device.
  size_t fetched_size() const {
    return host == Form::kCoded ? host_size : restored_size();
  }

  // Set by whoever makes the entry.
  size_t size = 0;
  // The span is the part of the storage that has to move.
  size_t span_offset = 0;
  size_t span_size = 0;
  size_t skew = 0;  // Padding that gives a restored span its alignment.
  DType dtype = DType::kBytes;
  Placement placement = Placement::kAuto;
  bool recomputable = false;
  // If it is recomputable: whether its recomputed bytes may be offloaded.
  bool may_offload = false;
  // It keeps its bytes, but may become recomputable instead of being offloaded.
  bool has_fallback = false;
  // It was made for recorded operations to read, and not saved for backward.
  bool is_intermediate = false;
  // Whoever holds it may write to it at any time, even after a use.
  bool may_change = false;
  // See Note [Unfinished entries].
  bool unfinished = false;
  size_t coded_capacity = 0;  // For compressing it once it is finished.
  // Of the uncompressed bytes. Entries of different identities may share them.
  const void* address = nullptr;
  uint32_t item = kNoIndex;  // Its place in the plan.
  int busy = 0;              // Calls of Unpack in progress.
  uint32_t saves = 0;        // The trainer's handles on it.
  uint32_t unread = 0;       // Recipes that have yet to read it.

  // The scheduler's.
  State state = State::kAway;
  Form device = Form::kNone;
  Form host = Form::kNone;
  bool leaving = false;  // Being copied out, and not needed since.
  bool small = false;
  bool passed_over = false;
  bool deferred = false;  // Its compression has waited a call for room.
  bool is_live = false;   // Counted in Ledger::live.
  bool ahead = false;     // Fetched, and not yet used.
  bool polled = false;    // Unfinished, with something to do once it is not.
  size_t position = 0;    // In the scheduler's list of entries.
  size_t device_size = 0;
  size_t host_size = 0;
  uint64_t serial = 0;
  uint64_t copy_serial = 0;
  uint64_t next_use = 0;
  uint32_t uses = 0;
  uint32_t replays = 0;
  absl::InlinedVector<uint64_t, 2> save_times;
};

// Carries out the scheduler's decisions, on a device or in the simulator. Each
// call sees the entry as it was before, and one that fails changes nothing.
class Mover {
 public:
  virtual ~Mover() = default;

  // Compresses the bytes on the device into `capacity` bytes, and back.
  virtual absl::Status Encode(Entry& entry, size_t capacity) = 0;
  virtual absl::Status Decode(Entry& entry) = 0;

  // Starts copying what is on the device to the host.
  virtual absl::Status Offload(Entry& entry) = 0;

  // Frees what is on the device, once its copy has finished.
  virtual absl::Status Drop(Entry& entry) = 0;

  // Starts copying what is on the host to the device.
  virtual absl::Status Fetch(Entry& entry, bool urgent) = 0;

  // Makes compute wait until what is on the device can be read.
  virtual absl::Status Acquire(Entry& entry) = 0;

  // Whether the memory that has been freed so far leaves room for `size`.
  virtual bool HasRoom(size_t /*size*/) const { return true; }

  // Whether the fallback of an entry that has to leave can be relied on.
  virtual bool MayRecompute(Entry& /*entry*/) { return false; }

  // Whether the trainer holds the uncompressed bytes too.
  virtual bool HeldElsewhere(const Entry& entry) const = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_ENTRY_H_
