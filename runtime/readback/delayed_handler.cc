#include "ferry/runtime/readback/delayed_handler.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/runtime/readback/future_tensors.h"

namespace ferry {

DelayedDeviceHostHandler::DelayedDeviceHostHandler(TransferEngine& engine,
                                                   const Options& options)
    : engine_(engine.shared_from_this()), options_(options) {}

absl::StatusOr<std::unique_ptr<DelayedDeviceHostHandler>>
DelayedDeviceHostHandler::Create(TransferEngine& engine,
                                 const Options& options) {
  if (options.lag < 0 || options.lag > kMaxLag) {
    return absl::InvalidArgumentError(absl::StrCat(
        "readback.lag is ", options.lag, "; give from 0 to ", kMaxLag));
  }
  if (options.timeout && options.timeout->count() < 0) {
    return absl::InvalidArgumentError(
        "the readback timeout is negative; leave it unset to wait without one");
  }
  return std::unique_ptr<DelayedDeviceHostHandler>(
      new DelayedDeviceHostHandler(engine, options));
}

absl::Status DelayedDeviceHostHandler::Step(Stream& stream, Compute compute,
                                            Postprocess postprocess,
                                            std::optional<int64_t> tag) {
  return RunStep(stream, compute, /*already_queued=*/false, postprocess, tag);
}

absl::Status DelayedDeviceHostHandler::RunStep(Stream& stream, Compute compute,
                                               bool already_queued,
                                               Postprocess postprocess,
                                               std::optional<int64_t> tag) {
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("a readback step"));
  absl::Status first_error;
  absl::Status status = DeliverDue(already_queued, postprocess, first_error);
  if (status.ok()) {
    absl::StatusOr<NamedValues> values = compute();
    status = values.status();
    if (values.ok()) status = Stage(stream, *std::move(values), tag);
  }
  if (status.ok() && options_.lag == 0) {
    status = DeliverDue(/*step_queued=*/false, postprocess, first_error);
  }
  if (status.ok()) return first_error;
  if (first_error.ok()) return status;
  return Annotate(status, absl::StrCat("postprocessing failed (",
                                       first_error.message(), "), and then"));
}

absl::Status DelayedDeviceHostHandler::Step(Stream& stream, NamedValues values,
                                            Postprocess postprocess,
                                            std::optional<int64_t> tag) {
  return RunStep(
      stream,
      [&]() -> absl::StatusOr<NamedValues> { return std::move(values); },
      /*already_queued=*/true, postprocess, tag);
}

absl::Status DelayedDeviceHostHandler::DeliverDue(bool step_queued,
                                                  Postprocess postprocess,
                                                  absl::Status& first_error) {
  // After a failure the rest wait for the next step, so that no error is lost.
  while (first_error.ok() && OldestIsDue()) {
    const bool last_queued =
        !step_queued && pending_.front().step + 1 == steps_.value();
    const uint64_t waits = waits_.value();
    FERRY_ASSIGN_OR_RETURN(StepResult result, TakeOldest(options_.timeout));
    if (last_queued) drains_.Add(waits_.value() - waits);
    first_error = postprocess(result);
  }
  return absl::OkStatus();
}

absl::Status DelayedDeviceHostHandler::Flush(Postprocess postprocess) {
  while (!pending_.empty()) {
    FERRY_ASSIGN_OR_RETURN(StepResult result, TakeOldest(options_.timeout));
    FERRY_RETURN_IF_ERROR(postprocess(result));
  }
  return absl::OkStatus();
}

absl::Status DelayedDeviceHostHandler::Stage(Stream& stream, NamedValues values,
                                             std::optional<int64_t> tag) {
  const uint64_t step = steps_.value();
  if (values.empty()) {
    FERRY_RETURN_IF_ERROR(stream.RefuseCapture("a readback step"));
  } else {
    const TraceRange range(engine_->trace(), "stage a readback");
    FERRY_ASSIGN_OR_RETURN(
        FutureTensors future,
        FutureTensors::DeviceToHost(*engine_, std::move(values), stream));
    staged_.Add();
    staged_bytes_.Add(future.nbytes());
    pending_.push_back(
        {step, tag.value_or(static_cast<int64_t>(step)), std::move(future)});
  }
  steps_.Add();
  return absl::OkStatus();
}

bool DelayedDeviceHostHandler::OldestIsDue() const {
  return !pending_.empty() &&
         pending_.front().step + options_.lag <= steps_.value();
}

absl::StatusOr<std::optional<StepResult>> DelayedDeviceHostHandler::TakeDue() {
  if (!OldestIsDue()) return std::nullopt;
  return TakeOldest(options_.timeout);
}

absl::StatusOr<std::optional<StepResult>> DelayedDeviceHostHandler::Poll() {
  if (pending_.empty()) return std::nullopt;
  FERRY_ASSIGN_OR_RETURN(const bool ready, pending_.front().future.IsReady());
  if (!ready) return std::nullopt;
  return TakeOldest(std::nullopt);
}

absl::StatusOr<std::optional<StepResult>> DelayedDeviceHostHandler::Wait(
    Timeout timeout) {
  if (pending_.empty()) return std::nullopt;
  return TakeOldest(timeout ? timeout : options_.timeout);
}

absl::StatusOr<StepResult> DelayedDeviceHostHandler::TakeOldest(
    Timeout timeout) {
  const internal::HostScope scope(engine_->host_clock(),
                                  internal::HostWork::kReadback);
  Pending& oldest = pending_.front();
  FERRY_ASSIGN_OR_RETURN(const bool ready, oldest.future.IsReady());
  const TraceRange range(ready ? nullptr : engine_->trace(),
                         "wait for a readback");
  const int64_t start_ns = ready ? 0 : MonotonicNanos();
  absl::StatusOr<NamedValues> values = oldest.future.Wait(timeout);
  if (!ready) wait_ns_.Add(MonotonicNanos() - start_ns);
  if (!values.ok()) {
    return Annotate(values.status(),
                    absl::StrCat("reading back step ", oldest.tag));
  }
  if (!ready) waits_.Add();
  StepResult result = {oldest.tag, *std::move(values)};
  pending_.pop_front();
  delivered_.Add();
  return result;
}

DelayedDeviceHostHandler::Stats DelayedDeviceHostHandler::stats() const {
  const uint64_t delivered = delivered_.value();
  const uint64_t staged = std::max(staged_.value(), delivered);
  return {.steps = steps_.value(),
          .staged = staged,
          .delivered = delivered,
          .pending = staged - delivered,
          .staged_bytes = staged_bytes_.value(),
          .waits = waits_.value(),
          .wait_ns = static_cast<int64_t>(wait_ns_.value()),
          .drains = drains_.value()};
}

}  // namespace ferry
