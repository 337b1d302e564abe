#include "ferry/runtime/c_api/readback.h"

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/readback/delayed_handler.h"
#include "ferry/runtime/readback/future_tensors.h"
#include "ferry/runtime/readback/named_values.h"
#include "ferry/runtime/runtime.h"

namespace ferry::c_api {
namespace {

using Payload = std::shared_ptr<ForeignOwner>;
constexpr char kPayloadName[] = "payload";

}  // namespace
}  // namespace ferry::c_api

struct FerryResult {
  int64_t tag = 0;
  std::vector<FerryTensor> tensors;
  ferry::c_api::Payload payload;
};

struct FerryFuture {
  ferry::FutureTensors future;
};

struct FerryReadback {
  std::shared_ptr<ferry::DelayedDeviceHostHandler> handler;
};

namespace ferry::c_api {
namespace {

NamedValues ToValues(const FerryValues& values) {
  NamedValues named;
  named.Reserve(values.count + 1);
  for (size_t i = 0; i < values.count; ++i) {
    named.Add("", values.tensors[i]->tensor);
  }
  if (values.payload.context != nullptr || values.payload.release != nullptr) {
    named.AddValue(kPayloadName,
                   std::make_shared<ForeignOwner>(values.payload));
  }
  return named;
}

FerryResult* NewResult(int64_t tag, const NamedValues& values) {
  auto* result = new FerryResult{tag};
  result->tensors.reserve(values.size());
  for (const NamedValues::Entry& entry : values.entries()) {
    if (entry.is_tensor()) result->tensors.push_back({entry.tensor});
  }
  if (const auto* payload = values.FindValue<Payload>(kPayloadName)) {
    result->payload = *payload;
  }
  return result;
}

FerryError* ToResult(absl::StatusOr<std::optional<StepResult>> taken,
                     FerryResult** out) {
  FERRY_C_ASSIGN_OR_RETURN(const std::optional<StepResult> step,
                           std::move(taken));
  *out = step ? NewResult(step->tag, step->values) : nullptr;
  return nullptr;
}

FutureTensors::Timeout ToTimeout(int64_t nanos) {
  if (nanos < 0) return std::nullopt;
  return std::chrono::nanoseconds(nanos);
}

}  // namespace
}  // namespace ferry::c_api

using ferry::c_api::ToError;
using ferry::c_api::ToHandle;
using ferry::c_api::ToResult;
using ferry::c_api::ToTimeout;
using ferry::c_api::ToValues;

size_t FerryResultTensorCount(const FerryResult* result) {
  return result->tensors.size();
}

const FerryTensor* FerryResultTensor(const FerryResult* result, size_t index) {
  return index < result->tensors.size() ? &result->tensors[index] : nullptr;
}

void* FerryResultPayload(const FerryResult* result) {
  return result->payload == nullptr ? nullptr : result->payload->get().context;
}

int64_t FerryResultTag(const FerryResult* result) { return result->tag; }

void FerryResultDestroy(FerryResult* result) { delete result; }

FerryError* FerryFutureCreate(FerryRuntime* runtime, const FerryValues* values,
                              FerryStream* stream, FerryFuture** out) {
  return ToHandle(
      ferry::FutureTensors::DeviceToHost(runtime->runtime->engine(),
                                         ToValues(*values), *stream->stream),
      out);
}

FerryError* FerryFutureIsReady(const FerryFuture* future, bool* out) {
  FERRY_C_ASSIGN_OR_RETURN(*out, future->future.IsReady());
  return nullptr;
}

FerryError* FerryFutureWait(FerryFuture* future, int64_t timeout,
                            FerryResult** out) {
  FERRY_C_ASSIGN_OR_RETURN(const ferry::NamedValues values,
                           future->future.Wait(ToTimeout(timeout)));
  *out = ferry::c_api::NewResult(0, values);
  return nullptr;
}

void FerryFutureDestroy(FerryFuture* future) { delete future; }

FerryError* FerryReadbackCreate(FerryRuntime* runtime, int lag,
                                FerryReadback** out) {
  auto options = runtime->runtime->options().readback;
  if (lag >= 0) options.lag = lag;
  return ToHandle(runtime->runtime->NewReadback(options), out);
}

void FerryReadbackDestroy(FerryReadback* readback) { delete readback; }

int FerryReadbackLag(const FerryReadback* readback) {
  return readback->handler->lag();
}

FerryError* FerryReadbackStage(FerryReadback* readback,
                               const FerryValues* values, FerryStream* stream,
                               const int64_t* tag) {
  return ToError(readback->handler->Stage(
      *stream->stream, ToValues(*values),
      tag == nullptr ? std::nullopt : std::optional(*tag)));
}

FerryError* FerryReadbackTakeDue(FerryReadback* readback, FerryResult** out) {
  return ToResult(readback->handler->TakeDue(), out);
}

FerryError* FerryReadbackPoll(FerryReadback* readback, FerryResult** out) {
  return ToResult(readback->handler->Poll(), out);
}

FerryError* FerryReadbackWait(FerryReadback* readback, int64_t timeout,
                              FerryResult** out) {
  return ToResult(readback->handler->Wait(ToTimeout(timeout)), out);
}
