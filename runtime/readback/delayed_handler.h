#ifndef FERRY_RUNTIME_READBACK_DELAYED_HANDLER_H_
#define FERRY_RUNTIME_READBACK_DELAYED_HANDLER_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/counters.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/runtime/readback/future_tensors.h"  // IWYU pragma: export

namespace ferry {

// One step's values, on the host.
struct StepResult {
  int64_t tag = 0;
  NamedValues values;
};

// Reads values back some steps after they were computed. Their D2H copy has
// finished by then, so the host never synchronizes with the device to look at a
// loss. Results are delivered once each, in the order they were staged.
//
// One thread at a time may call it; stats() is safe from any. Only Step and
// Stage are refused under graph capture; no call disturbs one. Destroying the
// handler drops what is pending: call Flush first.
class DelayedDeviceHostHandler {
 public:
  static constexpr int kMaxLag = 1 << 16;

  using Timeout = FutureTensors::Timeout;
  // Queues a step's work and names what to read back; may name nothing.
  using Compute = absl::FunctionRef<absl::StatusOr<NamedValues>()>;
  using Postprocess = absl::FunctionRef<absl::Status(StepResult& result)>;

  struct Options {
    // What step T stages is delivered at the start of step T + lag. With 0 it
    // is delivered at the end of step T, which synchronizes the stream.
    int lag = 1;
    // The longest wait for one result. After kDeadlineExceeded the result is
    // still pending.
    Timeout timeout;
  };

  struct Stats {
    uint64_t steps = 0;
    uint64_t staged = 0;  // Steps that had something to read back.
    uint64_t delivered = 0;
    uint64_t pending = 0;
    uint64_t staged_bytes = 0;
    // Times that the host needed a result before it had arrived, and how long
    // it waited.
    uint64_t waits = 0;
    int64_t wait_ns = 0;
    // Waits in Step with no later step's work queued, after which the device
    // idles. A larger lag removes them.
    uint64_t drains = 0;
  };

  static absl::StatusOr<std::unique_ptr<DelayedDeviceHostHandler>> Create(
      TransferEngine& engine, const Options& options);

  // One step: passes the results that are due to `postprocess`, blocking if
  // they have not arrived; then calls `compute` and stages its values in
  // `stream`'s order. The tag defaults to the number of earlier steps.
  //
  // If `postprocess` fails, its result counts as delivered, the step still
  // runs, and that error is returned. If a due result cannot be read, `compute`
  // is not called.
  absl::Status Step(Stream& stream, Compute compute, Postprocess postprocess,
                    std::optional<int64_t> tag = std::nullopt);

  // The same, for values whose work is already queued.
  absl::Status Step(Stream& stream, NamedValues values, Postprocess postprocess,
                    std::optional<int64_t> tag = std::nullopt);

  // Blocks, and delivers all that is pending. It stops at the first error;
  // calling it again delivers the rest.
  absl::Status Flush(Postprocess postprocess);

  // The parts of Step, for trainers that want no callbacks.

  // Ends a step and stages `values`, which may be empty. Does not block.
  absl::Status Stage(Stream& stream, NamedValues values,
                     std::optional<int64_t> tag = std::nullopt);

  // The oldest result if the lag makes it due before the next Stage, blocking
  // until it arrives.
  absl::StatusOr<std::optional<StepResult>> TakeDue();

  // The oldest result, due or not, if it has arrived. Never blocks.
  absl::StatusOr<std::optional<StepResult>> Poll();

  // The oldest result, due or not, blocking until it arrives. Nothing if none
  // is pending. `timeout` overrides the one in the options.
  absl::StatusOr<std::optional<StepResult>> Wait(
      Timeout timeout = std::nullopt);

  int lag() const { return options_.lag; }
  Stats stats() const;

 private:
  struct Pending {
    uint64_t step;
    int64_t tag;
    FutureTensors future;
  };

  DelayedDeviceHostHandler(TransferEngine& engine, const Options& options);

  absl::Status RunStep(Stream& stream, Compute compute, bool already_queued,
                       Postprocess postprocess, std::optional<int64_t> tag);
  bool OldestIsDue() const;
  absl::StatusOr<StepResult> TakeOldest(Timeout timeout);
  absl::Status DeliverDue(bool step_queued, Postprocess postprocess,
                          absl::Status& first_error);

  std::shared_ptr<TransferEngine> engine_;
  Options options_;
  std::deque<Pending> pending_;

  Counter steps_;
  Counter staged_;
  Counter delivered_;
  Counter staged_bytes_;
  Counter waits_;
  Counter wait_ns_;
  Counter drains_;
};

}  // namespace ferry

#endif  // FERRY_RUNTIME_READBACK_DELAYED_HANDLER_H_
