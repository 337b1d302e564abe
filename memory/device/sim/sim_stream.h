#ifndef FERRY_MEMORY_DEVICE_SIM_SIM_STREAM_H_
#define FERRY_MEMORY_DEVICE_SIM_SIM_STREAM_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/graph_capture.h"
#include "ferry/memory/device/sim/machine.h"

namespace ferry::internal::sim {

// The lane and its work belong to the machine, and outlive the stream.
class SimStream final : public CapturableStream {
 public:
  SimStream(std::shared_ptr<Device> device, Machine& machine, Lane& lane,
            void* handle);

  Lane& lane() const { return lane_; }

  void* native_handle() const override { return handle_; }
  absl::StatusOr<Fence> Record() override { return MakeFence(false); }
  absl::StatusOr<Fence> RecordTimed() override { return MakeFence(true); }
  absl::Status Copy(const RawCopy& copy) override;
  absl::Status CopyByKernel(absl::Span<const RawCopy> copies) override;
  absl::Status CopyStrided(const StridedCopy& copy) override;
  absl::Status Fill(void* dst, uint8_t value, size_t size) override;
  absl::Status LaunchHostKernel(absl::string_view name,
                                absl::Span<const Access> accesses,
                                std::function<void()> body) override;
  absl::Status NoteAccess(absl::string_view name,
                          const Access& access) override;
  absl::StatusOr<bool> IsCapturing() const override;
  absl::StatusOr<uint64_t> CaptureId() const override;
  absl::StatusOr<GraphNode> CopyBeside(absl::Span<const RawCopy> copies,
                                       GraphNode after) override;
  absl::Status KeepForGraph(std::shared_ptr<const void> kept) override;

  // Queues a kernel whose body the caller runs as soon as this returns. The
  // accesses then hold the bytes that the kernel would find, though the host
  // has waited for nothing. Not for use under capture.
  absl::Status BeginKernel(absl::string_view name,
                           absl::Span<const Access> accesses);

 private:
  absl::Status Join(GraphNode node) override;
  absl::Status WaitForEvent(Event& event) override;
  absl::StatusOr<Fence> MakeFence(bool timed);
  absl::Status CopyAll(Work::Kind kind, absl::string_view name,
                       absl::Span<const RawCopy> copies);
  absl::Status Queue(Work::Kind kind, absl::string_view name,
                     absl::Span<const Access> accesses,
                     std::function<void()> body);

  Machine& machine_;
  Lane& lane_;
  void* handle_;
};

}  // namespace ferry::internal::sim

#endif  // FERRY_MEMORY_DEVICE_SIM_SIM_STREAM_H_
