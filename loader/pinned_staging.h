#ifndef FERRY_LOADER_PINNED_STAGING_H_
#define FERRY_LOADER_PINNED_STAGING_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/loader/batch.h"  // IWYU pragma: export
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

// A dense, row-major field in any host memory, which it only refers to.
struct HostField {
  // All of a vector, array or span, in one dimension.
  template <typename Range>
  static HostField Of(absl::string_view name, const Range& values) {
    return {name,
            DTypeOf<std::remove_pointer_t<decltype(std::data(values))>>(),
            std::data(values),
            {static_cast<int64_t>(std::size(values))}};
  }

  absl::string_view name;
  DType dtype = DType::kInt32;
  const void* data = nullptr;
  Dims shape;
};

// A ring of pinned slots through which batches reach the device. Thread-safe.
// A slot is rewritten only after its last upload has retired, and no reader
// ever sees its batch change. Slots, batches and loaders may outlive it.
class PinnedStaging : public std::enable_shared_from_this<PinnedStaging> {
 public:
  static constexpr int kMaxSlots = 4096;

  struct Options {
    // How many uploads the host may queue before it waits for the oldest.
    int slots = 16;
    // At least one.
    std::vector<FieldSpec> fields;
  };

  struct Stats {
    uint64_t batches = 0;
    uint64_t uploaded_bytes = 0;
    uint64_t pinned_bytes = 0;  // The ring's size.
    // Times that the host was a whole ring ahead and waited, and for how long.
    uint64_t slot_waits = 0;
    int64_t slot_wait_ns = 0;
    // Slots that got new memory because their host copy was still held.
    uint64_t slots_replaced = 0;
    // Times that a trainer waited for one of this ring's loaders to read a
    // batch, and for how long.
    uint64_t starvations = 0;
    int64_t starved_ns = 0;
  };

  class Slot;

  // Blocks while it pins the ring.
  static absl::StatusOr<std::unique_ptr<PinnedStaging>> Create(
      TransferEngine& engine, const Options& options);
  ~PinnedStaging();

  // Lends the next slot, to be filled in place. Blocks while its last upload is
  // in flight, or while other threads hold every slot; fails if only the
  // caller could give one back. Never disturbs a graph capture.
  absl::StatusOr<Slot> Acquire();

  // The same, but gives up with kDeadlineExceeded after `timeout`.
  absl::StatusOr<Slot> Acquire(std::chrono::nanoseconds timeout);

  // Queues the slot's upload, all fields at once. Work queued on `consumer`
  // afterwards sees the batch. Does not block. Fails under graph capture. On
  // failure the caller still holds the slot.
  //
  // Fields land in fresh device memory, except those named in `into`. These are
  // overwritten after the work already queued on `consumer`, on the stream that
  // owns them, and on any stream recorded on their storage.
  absl::StatusOr<Batch> Submit(Slot&& slot, Stream& consumer,
                               absl::Span<const Destination> into = {});

  // Acquires a slot, copies `fields` into it and submits it. `fields` may be
  // overwritten as soon as it returns.
  absl::StatusOr<Batch> Upload(absl::Span<const HostField> fields,
                               Stream& consumer,
                               absl::Span<const Destination> into = {});

  const BatchSchema& schema() const;
  TransferEngine& engine() const;
  Stats stats() const;

 private:
  friend class TokenLoader;
  struct State;

  explicit PinnedStaging(std::shared_ptr<State> state);

  // Keeps the ring alive: through this object if it is shared, so that its
  // runtime goes on counting it, and otherwise through another.
  std::shared_ptr<PinnedStaging> Share();
  void AddStarvation(uint64_t count, int64_t nanos);

  absl::StatusOr<Slot> Lend(std::optional<std::chrono::nanoseconds> timeout);

  std::shared_ptr<State> state_;
};

// A slot on loan. Thread-compatible. Dropping it gives it back unsent.
class PinnedStaging::Slot {
 public:
  Slot(Slot&& other) noexcept = default;
  Slot& operator=(Slot&& other) noexcept;
  ~Slot();

  // Gives a field its shape for this batch, and returns the pinned memory to
  // write it to before Submit. Calling it again keeps what was written, so a
  // field can be filled first and cut to length afterwards.
  absl::StatusOr<void*> Resize(absl::string_view field, DType dtype,
                               absl::Span<const int64_t> shape);

  template <typename T>
  absl::StatusOr<absl::Span<T>> Resize(absl::string_view field,
                                       absl::Span<const int64_t> shape) {
    const absl::StatusOr<void*> data = Resize(field, DTypeOf<T>(), shape);
    if (!data.ok()) return data.status();
    size_t count = 1;
    for (const int64_t extent : shape) count *= static_cast<size_t>(extent);
    return absl::Span<T>(static_cast<T*>(*data), count);
  }

  // The host copy, as the fields are shaped now. It stays readable for as long
  // as any of its tensors is held: the ring takes other memory meanwhile.
  Batch host() const;

 private:
  friend class PinnedStaging;

  Slot(std::shared_ptr<State> state, size_t index);
  void GiveBack(const Fence& upload = {});
  absl::Status Place(size_t field, DType dtype, absl::Span<const int64_t> shape,
                     size_t offset);

  std::shared_ptr<State> state_;  // Null once submitted or moved from.
  size_t index_;
  Storage storage_;
  Batch::Tensors fields_;
};

}  // namespace ferry

#endif  // FERRY_LOADER_PINNED_STAGING_H_
