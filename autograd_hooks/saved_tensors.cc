#include "ferry/autograd_hooks/saved_tensors.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/raw_saves.h"
#include "ferry/autograd_hooks/store.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry {

// What the copies of a Recipe share.
struct internal::RecipeHandle {
  ~RecipeHandle() { store->Forget(*recipe); }

  std::shared_ptr<Store> store;
  std::shared_ptr<StoredRecipe> recipe = std::make_shared<StoredRecipe>();
};

namespace {

using internal::HostScope;
using internal::HostWork;
using internal::RawSaves;
using internal::Source;
using internal::Store;

absl::Status CheckStream(const Store& store, const Stream& stream) {
  const Device& device = store.device();
  if (&stream.device() == &device) return device.health();
  return absl::InvalidArgumentError(
      absl::StrCat("the stream belongs to another Device object (",
                   stream.device().name(), ") than the policy (", device.name(),
                   "); borrow it from the policy's own device"));
}

absl::StatusOr<SavedTensor> PackSource(Store& store, const Source& source,
                                       Stream& stream) {
  FERRY_RETURN_IF_ERROR(CheckStream(store, stream));
  const HostScope host(store.engine().host_clock(), HostWork::kPack);
  const TraceRange range(store.engine().trace(), "pack");
  return store.Pack(source, stream);
}

}  // namespace

absl::StatusOr<SavedTensor> internal::RawSaves::Pack(
    SavedTensors& policy, Loan& loan, const Layout& layout, size_t offset,
    uint64_t identity, Stream& stream) {
  return PackSource(*policy.store_, Source::Of(loan, layout, offset, identity),
                    stream);
}

absl::StatusOr<size_t> internal::RawSaves::Room(SavedTensors& policy) {
  FERRY_RETURN_IF_ERROR(policy.store_->device().health());
  return policy.store_->Room();
}

void internal::RawSaves::EndBackward(SavedTensors& policy) {
  policy.store_->EndBackward();
}

absl::StatusOr<Tensor> internal::RawSaves::Unpack(
    const SavedView* view, Stream& stream, const UnpackRequest& request) {
  if (view == nullptr) {
    return absl::FailedPreconditionError(
        "this SavedTensor is empty: it was never packed, or has been reset");
  }
  Store& store = view->store;
  FERRY_RETURN_IF_ERROR(CheckStream(store, stream));
  const HostScope host(store.engine().host_clock(), HostWork::kUnpack);
  const TraceRange range(store.engine().trace(), "unpack");
  return store.Unpack(*view, stream, request);
}

SavedTensor::SavedTensor(const SavedTensor& other) : view_(other.view_) {
  if (view_ != nullptr) ++view_->copies;
}

void SavedTensor::Reset() {
  internal::SavedView* view = std::exchange(view_, nullptr);
  if (view == nullptr) return;
  // The only copy needs no atomic write.
  if (view->copies == 1 || view->copies.fetch_sub(1) == 1) {
    view->store.Release(*view);
  }
}

absl::Status Recipe::Produces(size_t index, Savable output) const {
  if (handle_ == nullptr) {
    return absl::FailedPreconditionError(
        "this Recipe is empty; get one from SavedTensors::Declare");
  }
  FERRY_RETURN_IF_ERROR(handle_->store->device().health());
  const Tensor& tensor = *output.tensor;
  if (tensor.space() != MemorySpace::kDevice || tensor.numel() == 0) {
    return absl::OkStatus();
  }
  return handle_->store->Produces(handle_->recipe, index, output);
}

SavedTensors::Scope::Scope(SavedTensors& policy, absl::string_view tag,
                           Placement placement)
    : store_(policy.store_), id_(store_->OpenScope(tag, placement)) {}

SavedTensors::Scope::~Scope() { store_->CloseScope(id_); }

absl::StatusOr<std::unique_ptr<SavedTensors>> SavedTensors::Create(
    TransferEngine& engine, const Options& options) {
  for (size_t i = 0; i < options.rules.size(); ++i) {
    if (options.rules[i].tag.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "saved_tensors.rules[", i,
          "] has no tag; give a pattern such as \"attention\" or \"*\""));
    }
  }
  const double share = options.memory_limit.share;
  if (const bool possible = share >= 0 && share <= 1; !possible) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the memory limit's share is ", share, "; it must be from 0 to 1"));
  }
  return std::unique_ptr<SavedTensors>(
      new SavedTensors(std::make_shared<Store>(engine, options)));
}

SavedTensors::SavedTensors(std::shared_ptr<Store> store)
    : store_(std::move(store)) {}

absl::StatusOr<SavedTensor> SavedTensors::Pack(Savable tensor, Stream& stream) {
  return PackSource(*store_, Source::Of(tensor), stream);
}

absl::StatusOr<Tensor> SavedTensors::Unpack(const SavedTensor& saved,
                                            Stream& stream) {
  return RawSaves::Unpack(saved.view_, stream, {});
}

absl::StatusOr<Tensor> SavedTensors::UnpackForWriting(const SavedTensor& saved,
                                                      Stream& stream) {
  return RawSaves::Unpack(saved.view_, stream, {.writable = true});
}

absl::Status SavedTensors::Settle(Stream& stream) {
  FERRY_RETURN_IF_ERROR(CheckStream(*store_, stream));
  const HostScope host(store_->engine().host_clock(), HostWork::kPack);
  return store_->Settle(stream);
}

absl::StatusOr<Recipe> SavedTensors::Declare(absl::Span<const Savable> inputs,
                                             RecomputeFunction function,
                                             Stream& stream) {
  FERRY_RETURN_IF_ERROR(CheckStream(*store_, stream));
  const HostScope host(store_->engine().host_clock(), HostWork::kPack);
  if (!function) return absl::InvalidArgumentError("a Recipe needs a function");
  Recipe declared;
  declared.handle_ = std::make_shared<internal::RecipeHandle>();
  declared.handle_->store = store_;
  internal::StoredRecipe& recipe = *declared.handle_->recipe;
  recipe.function = std::move(function);
  recipe.stream = stream.shared_from_this();
  FERRY_RETURN_IF_ERROR(store_->Declare(recipe, inputs));
  return declared;
}

absl::Status SavedTensors::CheckRecomputed() {
  FERRY_RETURN_IF_ERROR(store_->device().health());
  const HostScope host(store_->engine().host_clock(), HostWork::kUnpack);
  return store_->CheckRecomputed();
}

void SavedTensors::RegisterResident(const Storage& storage) {
  store_->SetResident(storage, true);
}

void SavedTensors::UnregisterResident(const Storage& storage) {
  store_->SetResident(storage, false);
}

void SavedTensors::SetGauge(MemoryGauge gauge) {
  store_->SetGauge(std::move(gauge));
}

void SavedTensors::CountResidentHit() { store_->counts().resident.Add(); }

void SavedTensors::CountPassedThrough() {
  store_->counts().passed_through.Add();
}

absl::StatusOr<StepProfile> SavedTensors::Profile() {
  FERRY_RETURN_IF_ERROR(store_->device().health());
  return store_->Profile();
}

const SavedTensors::Options& SavedTensors::options() const {
  return store_->options();
}

SavedTensors::Stats SavedTensors::stats() const { return store_->stats(); }

void SavedTensors::ResetPeaks() { store_->ResetPeaks(); }

std::string SavedTensors::TakeWarning() { return store_->TakeWarning(); }

}  // namespace ferry
