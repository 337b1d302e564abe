#include "ferry/runtime/c_api/optimizer_state.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/residency/optimizer_state.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/runtime.h"

using ferry::c_api::ToError;

namespace {

auto Bind(FerryOptimizerKernel kernel, void* context) {
  return [=](size_t group, const ferry::Tensor& bytes) {
    const FerryTensor handle = {bytes};
    return ferry::c_api::ToStatus(kernel(context, group, &handle));
  };
}

}  // namespace

struct FerryOptimizerState {
  std::unique_ptr<ferry::OptimizerState> state;
};

FerryError* FerryOptimizerStateCreate(FerryRuntime* runtime,
                                      size_t expected_bytes,
                                      const char* device_budget,
                                      FerryOptimizerState** out) {
  ferry::OptimizerState::Options options = {.expected_bytes = expected_bytes};
  if (device_budget != nullptr) {
    const absl::StatusOr<size_t> parsed = ferry::ParseByteSize(device_budget);
    if (!parsed.ok())
      return ToError(ferry::Annotate(parsed.status(), "device_budget"));
    options.device_budget = *parsed;
  }
  return ferry::c_api::ToHandle(
      ferry::OptimizerState::Create(runtime->runtime->engine(), options), out);
}

void FerryOptimizerStateDestroy(FerryOptimizerState* state) { delete state; }

size_t FerryOptimizerStateDeviceBytes(const FerryOptimizerState* state) {
  return state->state->device_bytes();
}

FerryError* FerryOptimizerStateAdd(FerryOptimizerState* state, size_t size,
                                   FerryDType dtype, size_t* group) {
  FERRY_C_ASSIGN_OR_RETURN(const ferry::DType own,
                           ferry::c_api::ToDType(dtype));
  FERRY_C_ASSIGN_OR_RETURN(*group, state->state->Add(size, own));
  return nullptr;
}

FerryError* FerryOptimizerStateRemove(FerryOptimizerState* state,
                                      size_t group) {
  return ToError(state->state->Remove(group));
}

FerryError* FerryOptimizerStateUpdate(FerryOptimizerState* state,
                                      const size_t* groups, size_t count,
                                      FerryStream* stream,
                                      FerryOptimizerKernel kernel,
                                      void* context) {
  return ToError(state->state->Update(absl::MakeConstSpan(groups, count),
                                      *stream->stream, Bind(kernel, context)));
}

FerryError* FerryOptimizerStateRead(FerryOptimizerState* state,
                                    const size_t* groups, size_t count,
                                    FerryStream* stream,
                                    FerryOptimizerKernel kernel,
                                    void* context) {
  return ToError(state->state->Read(absl::MakeConstSpan(groups, count),
                                    *stream->stream, Bind(kernel, context)));
}

FerryError* FerryOptimizerStatePrefetch(FerryOptimizerState* state,
                                        const size_t* groups, size_t count,
                                        FerryStream* stream) {
  return ToError(state->state->Prefetch(absl::MakeConstSpan(groups, count),
                                        *stream->stream));
}

size_t FerryOptimizerStateInWindow(const FerryOptimizerState* state,
                                   size_t* groups, size_t capacity) {
  const std::vector<size_t> all = state->state->InWindow();
  std::copy_n(all.begin(), std::min(all.size(), capacity), groups);
  return all.size();
}

FerryError* FerryOptimizerStateClear(FerryOptimizerState* state, size_t group) {
  return ToError(state->state->Clear(group));
}

FerryError* FerryOptimizerStateHost(FerryOptimizerState* state, size_t group,
                                    FerryTensor** out) {
  FERRY_C_ASSIGN_OR_RETURN(ferry::Tensor home, state->state->Host(group));
  *out = new FerryTensor{std::move(home)};
  return nullptr;
}
