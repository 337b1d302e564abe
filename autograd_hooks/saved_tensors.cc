#include "ferry/autograd_hooks/saved_tensors.h"

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/policy.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry {
namespace {

absl::Status EmptySave() {
  return absl::FailedPreconditionError(
      "this SavedTensor is empty: it was never packed, or has been reset");
}

}  // namespace

absl::Status Recipe::Produces(size_t index, Savable output) const {
  if (handle_ == nullptr) {
    return absl::FailedPreconditionError(
        "this Recipe is empty; get one from SavedTensors::Declare");
  }
  return handle_->policy->Produces(handle_->state, index, output);
}

SavedTensors::Scope::Scope(SavedTensors& policy, absl::string_view tag,
                           Placement placement)
    : policy_(policy.policy_), id_(policy_->OpenScope(tag, placement)) {}

SavedTensors::Scope::~Scope() { policy_->CloseScope(id_); }

absl::StatusOr<std::unique_ptr<SavedTensors>> SavedTensors::Create(
    TransferEngine& engine, const Options& options) {
  for (size_t i = 0; i < options.rules.size(); ++i) {
    if (options.rules[i].tag.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "saved_tensors.rules[", i,
          "] has no tag; give a pattern such as \"attention\" or \"*\""));
    }
  }
  return std::unique_ptr<SavedTensors>(
      new SavedTensors(std::make_shared<internal::Policy>(engine, options)));
}

SavedTensors::SavedTensors(std::shared_ptr<internal::Policy> policy)
    : policy_(std::move(policy)) {}

absl::StatusOr<SavedTensor> SavedTensors::Pack(Savable tensor, Stream& stream) {
  SavedTensor saved;
  FERRY_ASSIGN_OR_RETURN(saved.view_, policy_->Pack(tensor, stream));
  return saved;
}

absl::StatusOr<Tensor> SavedTensors::Unpack(const SavedTensor& saved,
                                            Stream& stream) {
  if (!saved) return EmptySave();
  return saved.view_->policy->Unpack(*saved.view_, stream, /*writable=*/false);
}

absl::StatusOr<Tensor> SavedTensors::UnpackForWriting(const SavedTensor& saved,
                                                      Stream& stream) {
  if (!saved) return EmptySave();
  return saved.view_->policy->Unpack(*saved.view_, stream, /*writable=*/true);
}

absl::Status SavedTensors::Settle(Stream& stream) {
  return policy_->Settle(stream);
}

absl::StatusOr<Recipe> SavedTensors::Declare(absl::Span<const Savable> inputs,
                                             RecomputeFunction function,
                                             Stream& stream) {
  Recipe recipe;
  FERRY_ASSIGN_OR_RETURN(recipe.handle_,
                         policy_->Declare(inputs, std::move(function), stream));
  return recipe;
}

absl::Status SavedTensors::CheckRecomputed() {
  return policy_->CheckRecomputed();
}

void SavedTensors::RegisterResident(const Storage& storage) {
  policy_->SetResident(storage, true);
}

void SavedTensors::UnregisterResident(const Storage& storage) {
  policy_->SetResident(storage, false);
}

void SavedTensors::CountResidentHit() { policy_->CountUnmanaged(true); }

void SavedTensors::CountPassedThrough() { policy_->CountUnmanaged(false); }

absl::StatusOr<StepProfile> SavedTensors::Profile() {
  return policy_->Profile();
}

const SavedTensors::Options& SavedTensors::options() const {
  return policy_->options();
}

SavedTensors::Stats SavedTensors::stats() const { return policy_->stats(); }

void SavedTensors::ResetPeaks() { policy_->ResetPeaks(); }

std::string SavedTensors::TakeWarning() { return policy_->TakeWarning(); }

}  // namespace ferry
