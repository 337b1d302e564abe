#ifndef FERRY_AUTOGRAD_HOOKS_OFFLOAD_COPY_BATCH_H_
#define FERRY_AUTOGRAD_HOOKS_OFFLOAD_COPY_BATCH_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "ferry/autograd_hooks/offload/payload.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// Copies between the device and the host that wait to be launched together. The
// CUDA calls around a small copy take the host longer than the copy takes the
// device, and a batch makes them once for all. Thread-compatible.
//
// A batch is launched when it is full, before a large copy, and when one of its
// copies is needed. All of its payloads have the same `writer`.
class CopyBatch {
 public:
  enum class Route : uint8_t {
    kInStream,  // Either way, on the writer's own stream.
    kDownload,  // Device to host, by a copy engine.
    kUpload,    // Host to device, by a copy engine.
  };

  struct Copy {
    Payload* payload = nullptr;
    size_t device_offset = 0;
    size_t size = 0;
    bool to_device = false;
  };

  CopyBatch(TransferEngine& engine, Route route)
      : engine_(engine), route_(route) {}

  // Takes a copy between a payload's `bytes` and its `host_copy`, which has to
  // follow `after` and the work queued on its writer. An `urgent` upload is
  // launched at once, and overtakes others. If this fails, it was not taken.
  absl::Status Add(const Copy& copy, const FenceSet& after, bool urgent);

  // Sets the payloads' `offloaded` or `fetched`. If it fails they stay queued.
  absl::Status Launch(bool urgent);

  void Cancel(Payload& payload);

 private:
  absl::Status LaunchInStream(Stream& stream);
  absl::Status LaunchOnCopyEngine(Stream& stream, bool urgent);

  TransferEngine& engine_;
  const Route route_;
  std::vector<Copy> copies_;
  size_t size_ = 0;
  FenceSet after_;
  std::vector<CopyRegion> regions_;  // A member only to keep its capacity.
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_OFFLOAD_COPY_BATCH_H_
