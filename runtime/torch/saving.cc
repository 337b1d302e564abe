#include "ferry/runtime/torch/saving.h"

#include <ATen/core/TensorBase.h>
#include <c10/core/GradMode.h>
#include <c10/core/TensorOptions.h>
#include <torch/csrc/autograd/function.h>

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
#include "ferry/runtime/torch/recording/pass.h"
#include "ferry/runtime/torch/storage_identities.h"
#include "ferry/runtime/torch/storage_lease.h"
#include "ferry/runtime/torch/torch_runtime.h"

namespace ferry::pytorch {
namespace {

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

// A tensor with a grad_fn cannot be held by its own graph: that makes a cycle.
// A leaf is held itself, so that backward sees an assignment to its `.data`.
at::TensorBase Hold(const at::TensorBase& tensor) {
  return tensor.is_leaf() ? tensor : tensor.tensor_data();
}

// PyTorch's own backward functions, and only they, are TraceableFunctions. Any
// other code may write to what it unpacks.
bool BackwardOnlyReads() {
  return dynamic_cast<const torch::autograd::TraceableFunction*>(
             torch::autograd::get_current_node().get()) != nullptr;
}

// What the policy gives back, as a tensor. One that never left is on its own
// storage, wherever that has its bytes by now.
at::TensorBase ToTorch(const TorchRuntime& runtime, const FerryTensor* tensor,
                       c10::ScalarType dtype) {
  const c10::Storage* own = StorageLeases::Behind(tensor);
  if (own == nullptr) return runtime.ToTorch(tensor, dtype);
  FerryTensorInfo info;
  FerryTensorDescribe(tensor, &info);
  return ViewOf(*own, dtype, {info.layout.shape, info.layout.rank},
                {info.layout.strides, info.layout.rank},
                static_cast<int64_t>(info.offset / c10::elementSize(dtype)));
}

// On the CPU, the tensors of PyTorch are the device's.
FerryTensorInfo DescribeOnDevice(const at::TensorBase& tensor) {
  FerryTensorInfo info = Describe(tensor);
  info.space = FERRY_DEVICE;
  return info;
}

// The graph holds such a tensor anyway, so moving it would free nothing.
bool IsTrainableLeafOrItsView(const at::TensorBase& tensor) {
  const at::TensorBase& base = BaseOf(tensor);
  if (base.requires_grad()) return base.is_leaf();
  return &base != &tensor && tensor.requires_grad() && tensor.is_leaf();
}

// A recompute function whose results may yet be saved. Holding it holds its
// inputs.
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
                                   " of a recompute function"));
      }
      tensors.push_back(input.held.defined()
                            ? input.held
                            : ToTorch(*runtime, *placed++, input.dtype));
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
          c10::str("a recompute function saved and returned ", named.size(),
                   " tensors at first and ", results.size(),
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

void VersionWatch::Throw(const std::string& tensor) const {
  // In PyTorch's words, which programs and search engines know.
  throw Error(FERRY_FAILED_PRECONDITION,
              c10::str("one of the variables needed for gradient computation "
                       "has been modified by an inplace operation: ",
                       tensor, " is at version ", VersionOf(counter_),
                       "; expected version ", version_,
                       " instead. Hint: enable anomaly detection to find the "
                       "operation that failed to compute its gradient, with "
                       "torch.autograd.set_detect_anomaly(True)."));
}

void VersionWatch::ShareWith(const at::TensorBase& restored) const {
  if (counter_.enabled() && !restored.is_inference()) {
    restored.unsafeGetTensorImpl()->set_version_counter(counter_);
  }
}

at::TensorBase Saved::Unpack() const {
  if (!placed()) {
    if (!watch_.changed()) return held_;
    watch_.Throw(held_.is_nested() ? c10::str("[", held_.toString(), "]")
                                   : c10::str("[", held_.toString(), " ",
                                              held_.sym_sizes(), "]"));
  }
  if (watch_.changed()) {
    const c10::Backend backend =
        c10::TensorOptions().device(runtime_->device()).backend();
    watch_.Throw(c10::str("[", c10::toString(backend), dtype_, "Type ",
                          shape_.sizes_arrayref(), "]"));
  }
  if (pass_ != nullptr) pass_->BeforeUnpack();
  c10::Storage own;
  FerryTensor* unpacked = nullptr;
  CheckReplaying(FerrySavedTakeBack(
      saved_.get(), runtime_->CurrentStream(), !BackwardOnlyReads(),
      [](void* context, void* storage) {
        *static_cast<c10::Storage*>(storage) = StorageLeases::Leased(context);
      },
      &own, &unpacked));
  const TensorHandle handle(unpacked);
  at::TensorBase tensor =
      unpacked != nullptr
          ? ToTorch(*runtime_, unpacked, dtype_)
          : ViewOf(std::move(own), dtype_, shape_.sizes_arrayref(),
                   shape_.strides_arrayref(), offset_);
  // A backward that is itself differentiated saves the tensor again. As two
  // storages, each would take the other for the program's hold, and stay.
  if (unpacked != nullptr && c10::GradMode::is_enabled() &&
      StorageLeases::Behind(unpacked) == nullptr &&
      tensor.storage_offset() == offset_ &&
      tensor.storage().nbytes() == storage_size_) {
    runtime_->identities().Inherit(tensor, identity_);
  }
  watch_.ShareWith(tensor);
  return tensor;
}

Policy::Policy(std::shared_ptr<TorchRuntime> runtime,
               std::optional<size_t> device_budget)
    : runtime_(std::move(runtime)),
      gauge_(std::make_shared<MemoryGauge>(runtime_->device())) {
  FerrySavedTensors* policy = nullptr;
  Check(FerrySavedTensorsCreate(
      runtime_->get(), device_budget ? &*device_budget : nullptr, &policy));
  policy_.reset(policy);
  FerrySavedTensorsExpectWrites(policy);
  MemoryGauge::Install(gauge_, policy);
}

void Policy::CheckRecomputed() const {
  Check(FerrySavedTensorsCheckRecomputed(get()));
}

at::TensorBase ViewOf(c10::Storage storage, c10::ScalarType dtype,
                      c10::IntArrayRef shape, c10::IntArrayRef strides,
                      int64_t offset) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(std::nullopt, c10::kStrided, storage.device()));
  at::TensorBase view = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(storage), keys, caffe2::TypeMeta::fromScalarType(dtype));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
  return view;
}

const at::TensorBase& BaseOf(const at::TensorBase& tensor) {
  // A copy would cost a reference count on every save.
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter)
  return tensor.is_view() ? tensor._base() : tensor;
}

struct Saver::State {
  static constexpr size_t kRecentRecipes = 8;

  // Most results die soon after they are made, so it looks at the latest
  // ones each time and at all of them when their number has doubled.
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

  StorageLeases::Share Lease(const at::TensorBase& tensor, Role role,
                             FerryStream* stream) const {
    // Ferry orders its copies before the release on `stream`, but PyTorch may
    // have allocated the storage on another. A stream recorded on a CUDA
    // graph's memory would keep its pool from freeing it where the graph does.
    const bool movable = role != Role::kUnmovable;
    if (movable) RecordAllocation(tensor, FerryStreamNativeHandle(stream));
    return policy->runtime()->identities().Lease(tensor, movable, host.holds);
  }

  std::shared_ptr<Policy> policy;
  Host host = {};
  bool rests = false;
  std::vector<WeakStorage> resident;  // In the order of their addresses.

  std::atomic<bool> has_recipes = false;
  std::mutex mutex;
  std::vector<OpenRecipe> recipes;
  size_t sweep_size = kRecentRecipes;
};

Saver::Saver(std::shared_ptr<Policy> policy,
             const std::vector<const at::TensorBase*>& resident, Host host)
    : state_(std::make_unique<State>()) {
  state_->host = host;
  state_->policy = std::move(policy);
  state_->resident.reserve(resident.size());
  for (const at::TensorBase* tensor : resident) {
    if (IsPlain(*tensor)) state_->resident.push_back(WeakStorageOf(*tensor));
  }
  std::ranges::sort(state_->resident, {}, &WeakStorage::_unsafe_get_target);
}

Saver::~Saver() = default;

const std::shared_ptr<Policy>& Saver::policy() const { return state_->policy; }

void Saver::Rest() { state_->rests = true; }

bool Saver::rests() const { return state_->rests; }

void Saver::Begin() {
  if (!rests()) Pass::Open(shared_from_this());
}

void Saver::SetName(const std::string& name, bool starts_block) const {
  Pass* pass = Pass::Current();
  if (pass != nullptr && pass->saver() == this) {
    pass->SetName(name, starts_block);
  }
}

bool Saver::IsInnermost() const { return state_->host.is_innermost(*this); }

FerryOwner Saver::Lend(const at::TensorBase& tensor) const {
  FerryStream* stream = state_->policy->runtime()->CurrentStream();
  return state_->Lease(tensor, Role::kActivation, stream).owner;
}

Role Saver::RoleOf(const at::TensorBase& tensor) const {
  if (rests()) return Role::kForeign;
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
  const Role role = tensor.storage().allocator() == nullptr ? Role::kUnmovable
                                                            : Role::kActivation;
  return state_->host.refine != nullptr ? state_->host.refine(role, tensor)
                                        : role;
}

Saved Saver::Pack(const at::TensorBase& tensor, Role role) {
  const Policy& policy = *state_->policy;
  Saved saved(tensor);
  if (role == Role::kResident || role == Role::kForeign) {
    if (role == Role::kResident) {
      FerrySavedTensorsCountResidentHit(policy.get());
    } else if (!rests()) {
      FerrySavedTensorsCountPassedThrough(policy.get());
    }
    saved.held_ = Hold(tensor);
    return saved;
  }
  state_->DropSpentRecipes();
  if (Pass* pass = Pass::Current(); pass != nullptr && pass->saver() == this) {
    pass->ThrowIfFailed();
    saved.pass_ = pass->shared_from_this();
  }
  FerryStream* stream = policy.runtime()->CurrentStream();
  const FerryTensorInfo info = DescribeOnDevice(tensor);
  const StorageLeases::Share share = state_->Lease(tensor, role, stream);
  FerrySaved* handle = nullptr;
  Check(FerrySavedTensorsLend(policy.get(), &info, &share.owner, share.identity,
                              stream, &handle));
  saved.runtime_ = policy.runtime();
  saved.saved_.reset(handle);
  if (saved.pass_ != nullptr) saved.pass_->UpdateInterests();
  saved.identity_ = share.identity;
  saved.storage_size_ = info.size;
  saved.offset_ = tensor.storage_offset();
  saved.dtype_ = tensor.scalar_type();
  saved.shape_.set_sizes(tensor.sizes());
  saved.shape_.set_strides(tensor.strides());
  return saved;
}

std::string Saver::Finish(bool failed) {
  if (rests()) return {};
  std::vector<OpenRecipe> recipes;
  {
    const std::lock_guard lock(state_->mutex);
    recipes.swap(state_->recipes);
  }
  recipes.clear();
  const std::shared_ptr<Saver> self = shared_from_this();
  const std::shared_ptr<Pass> pass = Pass::Close(*this);
  const Policy& policy = *state_->policy;
  Check(
      FerrySavedTensorsSettle(policy.get(), policy.runtime()->CurrentStream()));
  if (pass != nullptr && !failed) pass->ThrowIfFailed();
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
  std::vector<TensorHandle> handles;
  std::vector<FerrySavable> placed;
  for (const auto& [tensor, role] : inputs) {
    const bool place = role == Role::kActivation;
    replayer->inputs.push_back({VersionWatch(*tensor), tensor->scalar_type(),
                                place ? at::TensorBase() : Hold(*tensor)});
    if (tensor->has_storage()) {
      state_->input_storages.push_back(WeakStorageOf(*tensor));
    }
    if (!place) continue;
    policy.runtime()->identities().Remember(*tensor);
    const FerryTensorInfo info = DescribeOnDevice(*tensor);
    const StorageLeases::Share share =
        state_->saver->state_->Lease(*tensor, role, stream);
    FerryTensor* wrapped = nullptr;
    Check(FerryTensorWrap(policy.runtime()->get(), &info, stream, &share.owner,
                          &wrapped));
    handles.emplace_back(wrapped);
    placed.push_back({wrapped, share.identity});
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
                "a recompute function modified one of its arguments in place, "
                "so it cannot be run again; give ferry.recompute an "
                "out-of-place form, as with inplace=False");
  }
  Saver::State& saver = *state_->saver->state_;
  const std::lock_guard lock(saver.mutex);
  saver.recipes.push_back(std::move(state_->open));
  saver.has_recipes = true;
}

}  // namespace ferry::pytorch
