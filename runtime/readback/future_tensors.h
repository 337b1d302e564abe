#ifndef FERRY_RUNTIME_READBACK_FUTURE_TENSORS_H_
#define FERRY_RUNTIME_READBACK_FUTURE_TENSORS_H_

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/runtime/readback/named_values.h"  // IWYU pragma: export

namespace ferry {

// Tensors on their way to the host. Thread-compatible. It may be dropped unread
// at any time, and may outlive its engine.
class FutureTensors {
 public:
  // How long to wait. Unset: until the device is done or has failed.
  using Timeout = std::optional<std::chrono::nanoseconds>;

  // Takes a snapshot of the tensors at this point of `stream`; work queued
  // afterwards may overwrite them. Contiguous tensors, up to the engine's
  // express limit in all, are snapshotted and delivered by one launch. Larger
  // ones are cloned on the device and leave by a copy engine. Does not block.
  // Fails under graph capture.
  static absl::StatusOr<FutureTensors> DeviceToHost(TransferEngine& engine,
                                                    NamedValues values,
                                                    Stream& stream);

  FutureTensors(FutureTensors&&) noexcept = default;
  FutureTensors& operator=(FutureTensors&&) noexcept = default;

  // Whether Wait would return at once. Never blocks.
  absl::StatusOr<bool> IsReady() const;

  // Blocks, then gives the values, with each tensor dense and in pinned memory
  // that lives as long as the tensor. It succeeds once. After kDeadlineExceeded
  // it may be called again. Never disturbs a graph capture.
  absl::StatusOr<NamedValues> Wait(Timeout timeout = std::nullopt);

  // The size of the tensors.
  size_t nbytes() const { return nbytes_; }

 private:
  FutureTensors() = default;

  absl::Status CheckUnread() const;

  std::shared_ptr<Device> device_;  // Null once read or moved from.
  NamedValues values_;
  Storage pinned_;
  Storage clones_;
  Fence arrived_;
  size_t nbytes_ = 0;
};

}  // namespace ferry

#endif  // FERRY_RUNTIME_READBACK_FUTURE_TENSORS_H_
