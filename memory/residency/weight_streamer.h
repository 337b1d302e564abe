#ifndef FERRY_MEMORY_RESIDENCY_WEIGHT_STREAMER_H_
#define FERRY_MEMORY_RESIDENCY_WEIGHT_STREAMER_H_

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/residency/streaming_schedule.h"  // IWYU pragma: export
#include "ferry/memory/residency/weight_tree.h"         // IWYU pragma: export
#include "ferry/memory/tensor.h"

namespace ferry {

// Weights that are used together, such as one layer's.
struct WeightGroup {
  std::vector<std::string> paths;  // In a WeightTree.
};

// Passes groups of weights from pinned memory through a fixed set of device
// slots, fetching ahead of the forward and the backward pass. Thread-safe. No
// call blocks unless it says so, and none can be captured in a graph.
//
// A slot is as large as the largest group. With two or more, fetching overlaps
// compute. Weights that several groups share stay on the device, once, and
// count against the budget. Each weight has one device address for good, so a
// view of it is valid whenever its group is held.
class WeightStreamer {
 public:
  struct Options {
    // For the slots and the shared weights.
    size_t device_budget = kUnlimited;
  };

  // `groups` are in forward order. Moves their weights to pinned memory, which
  // blocks, and allocates on `stream`. Until Close the tree refuses calls on
  // these weights' storages. The tree may be destroyed first.
  static absl::StatusOr<std::unique_ptr<WeightStreamer>> Create(
      WeightTree& tree, absl::Span<const WeightGroup> groups,
      const Options& options, Stream& stream);

  // Closes. An error in doing so fails the device.
  ~WeightStreamer();

  // Holds `group` for the work queued on `stream` until Release. Holds nest.
  // Fails if another group is held in its slot.
  absl::Status Acquire(size_t group, Pass pass, Stream& stream);

  // The weight, or a composite's part, on the device. Fails unless a group with
  // that weight is held.
  absl::StatusOr<Tensor> Get(absl::string_view name,
                             absl::string_view part = {}) const;

  // Declares that the work under the current hold changes this weight. Changed
  // weights are written back on Release; all others are simply dropped.
  absl::Status MarkChanged(absl::string_view name);

  // Ends a hold of `stream`, after the work queued on it, and fetches ahead. An
  // error in fetching ahead is left for the next Acquire to return.
  absl::Status Release(size_t group, Stream& stream);

  // Declares that the weight is about to be read, or written too, in its pinned
  // home: by the work that `stream` is given before the next call that is no
  // UseHome on a stream, or with no stream by the host, which blocks. That use
  // sees every change released before it, and what it writes reaches the holds
  // after it and none before. Fails while a group with the weight is held,
  // unless the weight is unchanged and only read.
  absl::Status UseHome(absl::string_view name, bool write, Stream* stream);

  // Keeps a losslessly compressed copy of a weight in pinned memory, and from
  // now on sends that, until the weight is changed or Evict is called. It does
  // nothing for a weight that does not shrink. Blocks. All such weights share
  // up to 56 MiB of device memory beyond the budget. Fails while it is held.
  absl::Status Compress(absl::string_view name);

  // Blocks until every released change has reached pinned memory.
  absl::Status Flush();

  // The weight's two homes, whatever they hold now: for bindings, which make
  // their views once. `host` may be read after Flush.
  struct Homes {
    Tensor host;
    Tensor device;
    bool shared = false;  // By several groups, and so always on the device.
  };
  absl::StatusOr<Homes> Locate(absl::string_view name,
                               absl::string_view part = {}) const;

  // Forgets all device copies, and blocks until no transfer is in flight. The
  // host may then write pinned weights until the next Acquire. Fails while a
  // group is held.
  absl::Status Evict();

  // Evicts, frees the slots and gives the weights back to the tree, in pinned
  // memory. Groups that are still held are released. Closing twice is allowed.
  absl::Status Close();

  // The slots and the shared weights' block. Register them as resident with a
  // saved-tensor policy, which then leaves saved views of weights alone.
  std::vector<Storage> device_storages() const;

  size_t num_groups() const;
  size_t num_slots() const;
  size_t device_bytes() const;

 private:
  struct State;

  explicit WeightStreamer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_RESIDENCY_WEIGHT_STREAMER_H_
