#ifndef FERRY_MEMORY_RESIDENCY_OPTIMIZER_STATE_H_
#define FERRY_MEMORY_RESIDENCY_OPTIMIZER_STATE_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

// Keeps an optimizer's state in pinned memory, and passes it through a window
// of device memory for each update, up and down at once. The state is a number
// of groups, each a range of bytes that is updated by itself.
// Thread-compatible. No call can be captured in a graph.
//
// An update ends with the window full, and those groups are written back beside
// whatever the stream does next. The next update begins with them. So compute
// waits only for the bytes that do not fit the window to cross PCIe once.
class OptimizerState {
 public:
  struct Options {
    // About what all groups will add up to.
    size_t expected_bytes = 0;
    // For the window, which still grows to hold the largest group. Unset: 40%
    // of `expected_bytes`, and at most 3 GiB.
    std::optional<size_t> device_budget = std::nullopt;
  };

  // Queues the update of one group, whose bytes are `state`, on the stream that
  // Update was given. It makes no call on this object.
  using Kernel =
      absl::FunctionRef<absl::Status(size_t group, const Tensor& state)>;

  // Fails with kResourceExhausted if the pinned pool could not take
  // `expected_bytes` with 1% to spare.
  static absl::StatusOr<std::unique_ptr<OptimizerState>> Create(
      TransferEngine& engine, const Options& options);
  ~OptimizerState();

  // Adds a group of `size` > 0 zeros, and returns its number. Blocks to pin.
  // For copies to overlap updates, a group should be a small part of the
  // window. Given the `dtype` of most of its bytes, a group of up to a quarter
  // of the window crosses PCIe losslessly compressed, for as long as it
  // shrinks. That costs each update two passes over its bytes on the device.
  absl::StatusOr<size_t> Add(size_t size, DType dtype = DType::kBytes);
  absl::Status Remove(size_t group);

  // Calls `kernel` once for each of `groups`, in an order of its own choosing.
  // If anything fails, the groups that `kernel` was called for keep what it
  // did.
  absl::Status Update(absl::Span<const size_t> groups, Stream& stream,
                      Kernel kernel);

  // The same for a kernel that only reads, so that nothing is written back.
  absl::Status Read(absl::Span<const size_t> groups, Stream& stream,
                    Kernel kernel);

  // Starts bringing as many of `groups` as fit into the window, from the first
  // on. It is for a trainer that updates them one by one, in that order.
  absl::Status Prefetch(absl::Span<const size_t> groups, Stream& stream);

  // The groups that are in the window, from the next to be displaced. Updating
  // them first saves their uploads.
  std::vector<size_t> InWindow() const;

  // Makes a group zeros again, which saves its next upload.
  absl::Status Clear(size_t group);

  // The group's pinned bytes, to read or write, as for a checkpoint. Blocks
  // until they are current. They stay so for as long as the result is held, but
  // Update then blocks too.
  absl::StatusOr<Tensor> Host(size_t group);

  // The size of the window, which the first update allocates.
  size_t device_bytes() const;

 private:
  struct State;

  explicit OptimizerState(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_RESIDENCY_OPTIMIZER_STATE_H_
