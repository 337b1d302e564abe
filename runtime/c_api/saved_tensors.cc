#include "ferry/runtime/c_api/saved_tensors.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/raw_saves.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/c_api/saved_handles.h"
#include "ferry/runtime/runtime.h"

struct FerryScope {
  ferry::SavedTensors::Scope scope;
};

struct FerryOutputs {
  std::vector<ferry::Tensor> tensors;
};

struct FerryRecipe {
  ferry::Recipe recipe;
};

namespace ferry::c_api {
namespace {

// A FerrySaved is a SavedView, so that a save needs no allocation for a handle.
FerryError* ToSaved(absl::StatusOr<SavedTensor> saved, FerrySaved** out) {
  if (!saved.ok()) return ToError(saved.status());
  *out = reinterpret_cast<FerrySaved*>(
      internal::RawSaves::Detach(*std::move(saved)));
  return nullptr;
}

std::unique_ptr<StorageOwner> ToOwner(internal::Loan& loan) {
  const auto release = loan.context.get_deleter().release;
  return std::make_unique<ForeignOwner>(
      FerryOwner{loan.context.release(), release, loan.held_elsewhere});
}

Savable ToSavable(FerrySavable savable, bool may_change = false) {
  Savable result(savable.tensor->tensor, savable.identity);
  result.may_change = may_change;
  return result;
}

}  // namespace

internal::Loan ToLoan(const FerryOwner& owner, void* data, size_t size) {
  return {{owner.context, {owner.release}},
          data,
          size,
          owner.held_elsewhere,
          ToOwner};
}

RecomputeFunction ToFunction(FerryRecomputeFunction function,
                             const FerryOwner& state) {
  return [function, state = std::make_shared<ForeignOwner>(state)](
             absl::Span<const Tensor> inputs,
             Stream& stream) -> absl::StatusOr<std::vector<Tensor>> {
    std::vector<FerryTensor> handles;
    std::vector<const FerryTensor*> pointers;
    handles.reserve(inputs.size());
    for (const Tensor& input : inputs) {
      handles.push_back({input});
      pointers.push_back(&handles.back());
    }
    FerryStream lent = {stream.shared_from_this()};
    FerryOutputs outputs;
    FERRY_RETURN_IF_ERROR(
        ToStatus(function(state->get().context, pointers.data(),
                          pointers.size(), &lent, &outputs)));
    return std::move(outputs.tensors);
  };
}

}  // namespace ferry::c_api

using ferry::c_api::ToError;
using ferry::c_api::ToHandle;
using ferry::c_api::ToSavable;
using ferry::c_api::ToSaved;
using ferry::internal::RawSaves;
using ferry::internal::SavedView;

FerryError* FerrySavedTensorsCreate(FerryRuntime* runtime,
                                    const size_t* device_budget,
                                    FerrySavedTensors** out) {
  const std::shared_ptr<ferry::Runtime>& owner = runtime->runtime;
  if (device_budget == nullptr) {
    *out = new FerrySavedTensors{{owner, &owner->saved_tensors()}};
    return nullptr;
  }
  ferry::SavedTensors::Options options = owner->options().saved_tensors;
  options.device_budget = *device_budget;
  return ToHandle(owner->NewSavedTensors(options), out);
}

void FerrySavedTensorsDestroy(FerrySavedTensors* policy) { delete policy; }

void FerrySavedTensorsExpectWrites(FerrySavedTensors* policy) {
  policy->expects_writes = true;
}

FerryError* FerrySavedTensorsPack(FerrySavedTensors* policy,
                                  FerrySavable tensor, FerryStream* stream,
                                  FerrySaved** out) {
  return ToSaved(policy->policy->Pack(ToSavable(tensor, policy->expects_writes),
                                      *stream->stream),
                 out);
}

FerryError* FerrySavedTensorsLend(FerrySavedTensors* policy,
                                  const FerryTensorInfo* info,
                                  const FerryOwner* owner, uint64_t identity,
                                  FerryStream* stream, FerrySaved** out) {
  ferry::internal::Loan loan =
      ferry::c_api::ToLoan(*owner, info->base, info->size);
  if (!loan || owner->held_elsewhere == nullptr || identity == 0 ||
      info->space != FERRY_DEVICE || info->base == nullptr) {
    return ToError(absl::InvalidArgumentError(
        "a lent tensor must be in device memory, with an identity, and with an "
        "owner that has a context and held_elsewhere"));
  }
  const absl::StatusOr<ferry::Layout> layout =
      ferry::c_api::ToLayout(info->layout);
  if (!layout.ok()) return ToError(layout.status());
  if (info->offset > info->size ||
      layout->span_bytes() > info->size - info->offset) {
    // Tensor::View words the error.
    return ToError(
        ferry::Tensor::View(loan.Wrap(*stream->stream), *layout, info->offset)
            .status());
  }
  return ToSaved(RawSaves::Pack(*policy->policy, loan, *layout, info->offset,
                                identity, *stream->stream),
                 out);
}

FerryError* FerrySavedTakeBack(const FerrySaved* saved, FerryStream* stream,
                               bool writable,
                               void (*take)(void* context, void* argument),
                               void* argument, FerryTensor** out) {
  absl::StatusOr<ferry::Tensor> tensor =
      RawSaves::Unpack(reinterpret_cast<const SavedView*>(saved),
                       *stream->stream, {writable, take, argument});
  if (tensor.ok() && take != nullptr && !tensor->storage()) {
    *out = nullptr;
    return nullptr;
  }
  return ToHandle(std::move(tensor), out);
}

FerryError* FerrySavedUnpack(const FerrySaved* saved, FerryStream* stream,
                             FerryTensor** out) {
  return FerrySavedTakeBack(saved, stream, false, nullptr, nullptr, out);
}

FerryError* FerrySavedUnpackForWriting(const FerrySaved* saved,
                                       FerryStream* stream, FerryTensor** out) {
  return FerrySavedTakeBack(saved, stream, true, nullptr, nullptr, out);
}

void FerrySavedDestroy(FerrySaved* saved) {
  RawSaves::Drop(reinterpret_cast<SavedView*>(saved));
}

FerryError* FerrySavedTensorsSettle(FerrySavedTensors* policy,
                                    FerryStream* stream) {
  return ToError(policy->policy->Settle(*stream->stream));
}

FerryString* FerrySavedTensorsTakeWarning(FerrySavedTensors* policy) {
  return new FerryString{policy->policy->TakeWarning()};
}

void FerrySavedTensorsSetResident(FerrySavedTensors* policy,
                                  const FerryTensor* tensor, bool resident) {
  if (resident) {
    policy->policy->RegisterResident(tensor->tensor.storage());
  } else {
    policy->policy->UnregisterResident(tensor->tensor.storage());
  }
}

void FerrySavedTensorsCountResidentHit(FerrySavedTensors* policy) {
  policy->policy->CountResidentHit();
}

void FerrySavedTensorsCountPassedThrough(FerrySavedTensors* policy) {
  policy->policy->CountPassedThrough();
}

FerrySavedCounts FerrySavedTensorsCounts(const FerrySavedTensors* policy) {
  const ferry::SavedTensors::Stats stats = policy->policy->stats();
  return {stats.resident_hits, stats.cpu_copies, stats.retained_bytes,
          stats.live_bytes};
}

FerryError* FerryScopeCreate(FerrySavedTensors* policy, const char* tag,
                             FerryPlacement placement, FerryScope** out) {
  if (static_cast<unsigned>(placement) > FERRY_PLACE_EXCLUDE) {
    return ToError(
        absl::InvalidArgumentError("the placement is not a FerryPlacement"));
  }
  *out = new FerryScope{
      {*policy->policy, tag, static_cast<ferry::Placement>(placement)}};
  return nullptr;
}

void FerryScopeDestroy(FerryScope* scope) { delete scope; }

void FerryOutputsAdd(FerryOutputs* outputs, const FerryTensor* tensor) {
  outputs->tensors.push_back(tensor == nullptr ? ferry::Tensor()
                                               : tensor->tensor);
}

FerryError* FerryRecipeCreate(FerrySavedTensors* policy,
                              const FerrySavable* inputs, size_t input_count,
                              FerryRecomputeFunction function, FerryOwner state,
                              FerryStream* stream, FerryRecipe** out) {
  std::vector<ferry::Savable> savables;
  savables.reserve(input_count);
  for (size_t i = 0; i < input_count; ++i) {
    savables.push_back(ToSavable(inputs[i], policy->expects_writes));
  }
  return ToHandle(
      policy->policy->Declare(
          savables, ferry::c_api::ToFunction(function, state), *stream->stream),
      out);
}

FerryError* FerryRecipeProduces(FerryRecipe* recipe, size_t index,
                                FerrySavable output) {
  return ToError(recipe->recipe.Produces(index, ToSavable(output)));
}

void FerryRecipeDestroy(FerryRecipe* recipe) { delete recipe; }

FerryError* FerrySavedTensorsCheckRecomputed(FerrySavedTensors* policy) {
  return ToError(policy->policy->CheckRecomputed());
}
