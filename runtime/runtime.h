#ifndef FERRY_RUNTIME_RUNTIME_H_
#define FERRY_RUNTIME_RUNTIME_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/device/device.h"     // IWYU pragma: export
#include "ferry/memory/device_allocator.h"  // IWYU pragma: export
#include "ferry/runtime/config.h"           // IWYU pragma: export

namespace ferry {

class RuntimeStats;  // In ferry/runtime/proto/stats.pb.h.

namespace internal {
class BatchUploader;
}  // namespace internal

// What the trainer brings to a runtime.
struct RuntimeEnvironment {
  // Null: the first GPU, or the `host` back end on a machine without one.
  std::shared_ptr<Device> device;
  // Null: the device's own pool.
  std::shared_ptr<DeviceAllocator> allocator;
  // Names this runtime's trace and profile. Unset: the rank that torchrun, MPI
  // or Slurm gave the process, if it has peers.
  std::optional<int> rank;
};

// Ferry's components, built from one config over one device, pinned pool and
// transfer engine. Make one for each GPU. Thread-safe; each component has its
// own rules. Tensors, and whatever the New calls return, may outlive it.
class Runtime {
 public:
  // `config` is a ferry.RuntimeConfig as text, JSON or binary, and may be
  // empty. These calls block while they pin what the config asks for.
  static absl::StatusOr<std::unique_ptr<Runtime>> Create(
      absl::string_view config, const RuntimeEnvironment& environment = {});
  static absl::StatusOr<std::unique_ptr<Runtime>> Create(
      const RuntimeConfig& config, const RuntimeEnvironment& environment = {});
  static absl::StatusOr<std::unique_ptr<Runtime>> CreateFromFile(
      const std::string& path, const RuntimeEnvironment& environment = {});

  // For a trainer that adjusts what LoadConfig gave it.
  static absl::StatusOr<std::unique_ptr<Runtime>> Create(
      const RuntimeOptions& options,
      const RuntimeEnvironment& environment = {});

  // Writes the trace and the profile if the config names paths for them, and
  // reports a failure to do so on standard error. It blocks only for these
  // writes.
  ~Runtime();

  Device& device() const;
  TransferEngine& engine() const;
  DelayedDeviceHostHandler& readback() const;
  SavedTensors& saved_tensors() const;
  BufferRegistry& buffers() const;
  Residency& residency() const;

  // The staging for the config's `loader.fields`. Fails if it has none; a
  // trainer that knows its own fields calls NewStaging.
  absl::StatusOr<PinnedStaging*> staging() const;

  // The config in effect. Copy from it to make further components.
  const RuntimeOptions& options() const;

  // Further components on the same engine, which count in the statistics.
  // Making a staging blocks while it pins the ring.
  absl::StatusOr<std::shared_ptr<PinnedStaging>> NewStaging(
      const PinnedStaging::Options& options);
  absl::StatusOr<std::shared_ptr<DelayedDeviceHostHandler>> NewReadback(
      const DelayedDeviceHostHandler::Options& options);
  absl::StatusOr<std::shared_ptr<SavedTensors>> NewSavedTensors(
      const SavedTensors::Options& options);

  // For the C ABI's batches.h.
  std::shared_ptr<internal::BatchUploader> NewUploader();

  // A staging for `fields` with the config's `loader.slots`.
  absl::StatusOr<std::shared_ptr<PinnedStaging>> NewStagingFor(
      std::vector<FieldSpec> fields);

  // None of these four blocks. Device times cover the work that has finished.
  RuntimeStats stats() const;
  // An object with the proto's field names, zeros included, and numbers
  // unquoted.
  std::string StatsJson() const;
  // One line for a training log, with no line break.
  std::string Summary() const;
  // What to change, the most valuable first: one sentence or two each.
  std::vector<std::string> Advice() const;

  // Resets every peak in the statistics to the current level.
  void ResetPeaks();

  // Writes the timeline of the work that has finished, in a form that Perfetto
  // opens, to `path` or else to `trace.path`. Fails if `trace.path` is not set.
  // The file is replaced in one step. Blocks on the disk, never on the device.
  // Here and below, `path` gets the rank as those of TraceOptions do.
  absl::Status WriteTrace(const std::string& path = "") const;

  // Writes the last complete step of saved_tensors(), for `ferryctl plan`, to
  // `path` or else to `trace.profile_path`. Fails if there is no such step.
  // Blocks until the device has run it.
  absl::Status WriteProfile(const std::string& path = "") const;

 private:
  struct State;

  explicit Runtime(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace ferry

#endif  // FERRY_RUNTIME_RUNTIME_H_
