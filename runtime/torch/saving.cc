#include "ferry/runtime/torch/saving.h"

#include <ATen/core/TensorBase.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/saved_tensors.h"
#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/torch/handle.h"
#include "ferry/runtime/torch/storage_identities.h"
#include "ferry/runtime/torch/storage_lease.h"
#include "ferry/runtime/torch/torch_runtime.h"

namespace ferry::pytorch {
namespace {

using SavedHandle = Handle<FerrySaved, FerrySavedDestroy>;
using RecipeHandle = Handle<FerryRecipe, FerryRecipeDestroy>;

// A result this small is kept. That costs nothing, and attention saves a seed
// and an offset that it leaves unwritten, which no replay would repeat.
constexpr size_t kMaxKeptResult = 16;

// What a replay threw. It waits here while its error crosses the C ABI, so that
// backward raises the exception itself: a KeyboardInterrupt, say.
thread_local std::exception_ptr replay_failure;

void CheckReplaying(FerryError* error) {
  if (const std::exception_ptr failure = std::exchange(replay_failure, {});
      failure && error != nullptr) {
    FerryErrorDestroy(error);
    std::rethrow_exception(failure);
  }
  Check(error);
}

// Notices in-place changes, which autograd stops doing once it has hooks.
class VersionWatch {
 public:
  explicit VersionWatch(const at::TensorBase& tensor)
      : counter_(CounterOf(tensor)), version_(VersionOf(counter_)) {}

  bool changed() const { return VersionOf(counter_) != version_; }

  // In PyTorch's words, which programs and search engines know.
  [[noreturn]] void Throw(const std::string& tensor) const {
    throw Error(FERRY_FAILED_PRECONDITION,
                c10::str("one of the variables needed for gradient computation "
                         "has been modified by an inplace operation: ",
                         tensor, " is at version ", VersionOf(counter_),
                         "; expected version ", version_,
                         " instead. Hint: enable anomaly detection to find the "
                         "operation that failed to compute its gradient, with "
                         "torch.autograd.set_detect_anomaly(True)."));
  }

  // Makes `restored` count writes together with the original, as it would if it
  // had never left.
  void ShareWith(const at::TensorBase& restored) const {
    if (counter_.enabled() && !restored.is_inference()) {
      restored.unsafeGetTensorImpl()->set_version_counter(counter_);
    }
  }

 private:
  c10::VariableVersion counter_;
  uint32_t version_;
};

// A tensor with a grad_fn cannot be held by its own graph: that makes a cycle.
// A leaf is held itself, so that backward sees an assignment to its `.data`.
at::TensorBase Hold(const at::TensorBase& tensor) {
  return tensor.is_leaf() ? tensor : tensor.tensor_data();
}

class HeldTensor final : public Saved {
 public:
  explicit HeldTensor(const at::TensorBase& tensor)
      : tensor_(Hold(tensor)), watch_(tensor) {}

  at::TensorBase Unpack(Use /*use*/) const override {
    if (watch_.changed()) {
      watch_.Throw(tensor_.is_nested() ? c10::str("[", tensor_.toString(), "]")
                                       : c10::str("[", tensor_.toString(), " ",
                                                  tensor_.sym_sizes(), "]"));
    }
    return tensor_;
  }

  bool placed() const override { return false; }

 private:
  at::TensorBase tensor_;
  VersionWatch watch_;
};

class PlacedTensor final : public Saved {
 public:
  PlacedTensor(std::shared_ptr<TorchRuntime> runtime,
               const at::TensorBase& tensor, uint64_t identity,
               SavedHandle saved)
      : runtime_(std::move(runtime)),
        saved_(std::move(saved)),
        identity_(identity),
        watch_(tensor),
        shape_(tensor.sizes()),
        offset_(tensor.storage_offset()),
        storage_size_(tensor.storage().nbytes()),
        dtype_(tensor.scalar_type()),
        backend_(tensor.options().backend()) {}

  at::TensorBase Unpack(Use use) const override {
    if (watch_.changed()) {
      watch_.Throw(c10::str("[", c10::toString(backend_), dtype_, "Type ",
                            c10::IntArrayRef(shape_), "]"));
    }
    const HostScope host = CountHostTime(runtime_->get(), FERRY_HOST_UNPACK);
    FerryTensor* unpacked = nullptr;
    CheckReplaying(
        (use == Use::kRead ? FerrySavedUnpack : FerrySavedUnpackForWriting)(
            saved_.get(), runtime_->CurrentStream(), &unpacked));
    const TensorHandle handle(unpacked);
    at::TensorBase tensor = StorageLease::Unwrap(*runtime_, unpacked, dtype_);
    // A backward that is itself differentiated saves the tensor again. As two
    // storages, each would take the other for the program's hold, and stay.
    if (c10::GradMode::is_enabled() && !StorageLease::IsLeased(unpacked) &&
        tensor.storage_offset() == offset_ &&
        tensor.storage().nbytes() == storage_size_) {
      runtime_->identities().Inherit(tensor, identity_);
    }
    watch_.ShareWith(tensor);
    return tensor;
  }

  bool placed() const override { return true; }

 private:
  std::shared_ptr<TorchRuntime> runtime_;
  SavedHandle saved_;
  uint64_t identity_;
  VersionWatch watch_;
  c10::SmallVector<int64_t, 5> shape_;
  int64_t offset_;
  size_t storage_size_;
  c10::ScalarType dtype_;
  c10::Backend backend_;
};

// The graph holds such a tensor anyway, so moving it would free nothing.
bool IsTrainableLeafOrItsView(const at::TensorBase& tensor) {
  const at::TensorBase& base = BaseOf(tensor);
  if (base.requires_grad()) return base.is_leaf();
  return &base != &tensor && tensor.requires_grad() && tensor.is_leaf();
}

// A recipe whose results may yet be saved. Holding it holds its inputs.
struct OpenRecipe {
  bool IsSpent() const {
    return std::ranges::all_of(results, &WeakStorage::expired);
  }

  RecipeHandle recipe;
  std::vector<WeakStorage> results;
};

// The context of a FerryRecomputeFunction.
struct Replayer {
  struct Input {
    VersionWatch watch;
    c10::ScalarType dtype;
    at::TensorBase held;  // Undefined if the policy has it.
  };

  static FerryError* Run(void* context, const FerryTensor* const* placed,
                         size_t /*count*/, FerryStream* stream,
                         FerryOutputs* outputs) {
    try {
      static_cast<Replayer*>(context)->Compute(placed, stream, outputs);
      return nullptr;
    } catch (...) {
      replay_failure = std::current_exception();
      return FerryErrorCreate(FERRY_ABORTED, "a recomputed function threw");
    }
  }

  std::vector<at::TensorBase> Gather(const FerryTensor* const* placed) const {
    std::vector<at::TensorBase> tensors;
    tensors.reserve(inputs.size());
    for (const Input& input : inputs) {
      if (input.watch.changed()) {
        input.watch.Throw(c10::str("tensor argument ", tensors.size(),
                                   " of a function marked for recomputation"));
      }
      tensors.push_back(
          input.held.defined()
              ? input.held
              : StorageLease::Unwrap(*runtime, *placed++, input.dtype));
    }
    return tensors;
  }

  void Compute(const FerryTensor* const* placed, FerryStream* stream,
               FerryOutputs* outputs) const {
    const std::vector<at::TensorBase> results = replay(Gather(placed));
    // A call that was cut short has fewer results than its replay.
    if (results.size() < named.size() ||
        (finished && results.size() != named.size())) {
      throw Error(
          FERRY_FAILED_PRECONDITION,
          c10::str("a function marked for recomputation saved and "
                   "returned ",
                   named.size(), " tensors at first and ", results.size(),
                   " now; it must depend on its arguments and "
                   "parameters alone"));
    }
    for (size_t i = 0; i < named.size(); ++i) {
      FerryOutputsAdd(
          outputs,
          named[i] ? runtime->WrapDevice(results[i], stream).get() : nullptr);
    }
  }

  std::shared_ptr<TorchRuntime> runtime;
  Recording::Replay replay;
  std::vector<Input> inputs;
  std::vector<bool> named;  // For each result, whether the policy knows of it.
  bool finished = false;
};

}  // namespace

Policy::Policy(std::shared_ptr<TorchRuntime> runtime,
               std::optional<size_t> device_budget)
    : runtime_(std::move(runtime)) {
  FerrySavedTensors* policy = nullptr;
  Check(FerrySavedTensorsCreate(
      runtime_->get(), device_budget ? &*device_budget : nullptr, &policy));
  policy_.reset(policy);
  FerrySavedTensorsExpectWrites(policy);
}

void Policy::CheckRecomputed() const {
  Check(FerrySavedTensorsCheckRecomputed(get()));
}

const at::TensorBase& BaseOf(const at::TensorBase& tensor) {
  // A copy would cost a reference count on every save.
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter)
  return tensor.is_view() ? tensor._base() : tensor;
}

struct Saver::State {
  static constexpr size_t kRecentRecipes = 8;

  // Most results die soon after they are made, so it looks at the latest
  // recipes each time and at all of them when their number has doubled.
  void DropSpentRecipes() {
    if (!has_recipes.load(std::memory_order_relaxed)) return;
    std::vector<OpenRecipe> spent;  // Destroyed after the lock is released.
    const std::lock_guard lock(mutex);
    const bool all = recipes.size() >= sweep_size;
    const auto first =
        all ? recipes.begin()
            : recipes.end() - std::min(recipes.size(), kRecentRecipes);
    auto kept = first;
    for (auto recipe = first; recipe != recipes.end(); ++recipe) {
      if (recipe->IsSpent()) {
        spent.push_back(std::move(*recipe));
      } else {
        std::swap(*kept++, *recipe);
      }
    }
    recipes.erase(kept, recipes.end());
    if (all) sweep_size = std::max(kRecentRecipes, 2 * recipes.size());
  }

  StorageLease::Wrapped Wrap(const at::TensorBase& tensor, Role role,
                             FerryStream* stream) const {
    return StorageLease::Wrap(*policy->runtime(), tensor, role, held_by_host,
                              stream);
  }

  std::shared_ptr<Policy> policy;
  HeldByHost held_by_host = nullptr;
  std::vector<WeakStorage> resident;  // In the order of their addresses.

  std::atomic<bool> has_recipes = false;
  std::mutex mutex;
  std::vector<OpenRecipe> recipes;
  size_t sweep_size = kRecentRecipes;
};

Saver::Saver(std::shared_ptr<Policy> policy,
             const std::vector<const at::TensorBase*>& resident,
             HeldByHost held_by_host)
    : state_(std::make_unique<State>()) {
  state_->held_by_host = held_by_host;
  state_->policy = std::move(policy);
  state_->resident.reserve(resident.size());
  for (const at::TensorBase* tensor : resident) {
    if (IsPlain(*tensor)) state_->resident.push_back(WeakStorageOf(*tensor));
  }
  std::ranges::sort(state_->resident, {}, &WeakStorage::_unsafe_get_target);
}

Saver::~Saver() = default;

const std::shared_ptr<Policy>& Saver::policy() const { return state_->policy; }

Role Saver::RoleOf(const at::TensorBase& tensor) const {
  // Streamed weights and their views carry this key.
  if (tensor.key_set().has(c10::DispatchKey::DeferredInit)) {
    return Role::kResident;
  }
  if (!IsPlain(tensor) || !state_->policy->runtime()->IsOnDevice(tensor) ||
      tensor.numel() == 0) {
    return Role::kForeign;
  }
  if (std::ranges::binary_search(state_->resident, StorageOf(tensor), {},
                                 &WeakStorage::_unsafe_get_target) ||
      IsTrainableLeafOrItsView(tensor)) {
    return Role::kResident;
  }
  // FSDP and its kin empty a storage and fill it again before backward.
  if (tensor.storage().nbytes() == 0) return Role::kForeign;
  return tensor.storage().allocator() == nullptr ? Role::kUnmovable
                                                 : Role::kActivation;
}

std::unique_ptr<Saved> Saver::Pack(const at::TensorBase& tensor, Role role) {
  const Policy& policy = *state_->policy;
  if (role == Role::kResident || role == Role::kForeign) {
    (role == Role::kResident
         ? FerrySavedTensorsCountResidentHit
         : FerrySavedTensorsCountPassedThrough)(policy.get());
    return std::make_unique<HeldTensor>(tensor);
  }
  const HostScope host =
      CountHostTime(policy.runtime()->get(), FERRY_HOST_PACK);
  state_->DropSpentRecipes();
  FerryStream* stream = policy.runtime()->CurrentStream();
  const StorageLease::Wrapped wrapped = state_->Wrap(tensor, role, stream);
  FerrySaved* saved = nullptr;
  Check(FerrySavedTensorsPack(policy.get(), wrapped.savable(), stream, &saved));
  return std::make_unique<PlacedTensor>(policy.runtime(), tensor,
                                        wrapped.identity, SavedHandle(saved));
}

std::string Saver::Finish() {
  std::vector<OpenRecipe> recipes;
  {
    const std::lock_guard lock(state_->mutex);
    recipes.swap(state_->recipes);
  }
  recipes.clear();
  const Policy& policy = *state_->policy;
  Check(
      FerrySavedTensorsSettle(policy.get(), policy.runtime()->CurrentStream()));
  return Take(FerrySavedTensorsTakeWarning(policy.get()));
}

struct Recording::State {
  std::shared_ptr<Saver> saver;
  Replayer* replayer = nullptr;  // Lives as long as `open.recipe`.
  OpenRecipe open;
  std::vector<WeakStorage> input_storages;
  std::vector<uint64_t> result_identities;
};

Recording::Recording(std::shared_ptr<Saver> saver,
                     const std::vector<Input>& inputs, Replay replay)
    : state_(std::make_unique<State>()) {
  state_->saver = std::move(saver);
  const Policy& policy = *state_->saver->state_->policy;
  auto replayer = std::make_unique<Replayer>();
  replayer->runtime = policy.runtime();
  replayer->replay = std::move(replay);

  FerryStream* stream = policy.runtime()->CurrentStream();
  std::vector<StorageLease::Wrapped> handles;
  std::vector<FerrySavable> placed;
  for (const auto& [tensor, role] : inputs) {
    const bool place = role == Role::kActivation;
    replayer->inputs.push_back({VersionWatch(*tensor), tensor->scalar_type(),
                                place ? at::TensorBase() : Hold(*tensor)});
    if (tensor->has_storage()) {
      state_->input_storages.push_back(WeakStorageOf(*tensor));
    }
    if (!place) continue;
    handles.push_back(state_->saver->state_->Wrap(*tensor, role, stream));
    placed.push_back(handles.back().savable());
  }

  state_->replayer = replayer.get();
  const FerryOwner owner = {replayer.release(), [](void* context) {
                              delete static_cast<Replayer*>(context);
                            }};
  FerryRecipe* recipe = nullptr;
  Check(FerryRecipeCreate(policy.get(), placed.data(), placed.size(),
                          Replayer::Run, owner, stream, &recipe));
  state_->open.recipe.reset(recipe);
}

Recording::~Recording() = default;

void Recording::AddResult(const at::TensorBase& tensor, Role role) {
  if (state_->open.recipe == nullptr) return;
  std::vector<bool>& named = state_->replayer->named;
  named.push_back(false);
  const auto holds_it = [&](const WeakStorage& input) {
    return input._unsafe_get_target() == StorageOf(tensor);
  };
  if (role != Role::kActivation ||
      tensor.storage().nbytes() <= kMaxKeptResult ||
      std::ranges::any_of(state_->input_storages, holds_it)) {
    return;
  }
  TorchRuntime& runtime = *state_->replayer->runtime;
  const uint64_t identity = runtime.identities().OfResult(tensor);
  if (std::ranges::count(state_->result_identities, identity) != 0) return;

  const TensorHandle result = runtime.WrapDevice(
      tensor, runtime.CurrentStream(), TorchRuntime::Use::kOnThisStream);
  Check(FerryRecipeProduces(state_->open.recipe.get(), named.size() - 1,
                            {result.get(), identity}));
  named.back() = true;
  state_->result_identities.push_back(identity);
  state_->open.results.push_back(WeakStorageOf(tensor));
}

void Recording::Finish() {
  if (state_->open.recipe == nullptr) return;
  state_->replayer->finished = true;
  for (const Replayer::Input& input : state_->replayer->inputs) {
    if (!input.watch.changed()) continue;
    throw Error(FERRY_INVALID_ARGUMENT,
                "a function marked for recomputation modified one of its "
                "arguments in place, so it cannot be run again; mark an "
                "out-of-place form, as with inplace=False");
  }
  Saver::State& saver = *state_->saver->state_;
  const std::lock_guard lock(saver.mutex);
  saver.recipes.push_back(std::move(state_->open));
  saver.has_recipes = true;
}

}  // namespace ferry::pytorch
