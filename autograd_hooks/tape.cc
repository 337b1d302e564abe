#include "ferry/autograd_hooks/tape.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/autograd_hooks/lineage.h"
#include "ferry/autograd_hooks/raw_saves.h"
#include "ferry/autograd_hooks/store.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/graph_capture.h"

namespace ferry::internal {
namespace {

using Role = OperationLog::Role;

// With no plan and no blocks, a result is kept every so many operations, as the
// input of a checkpoint would be.
constexpr int kMaxStandbyDepth = 96;

Layout WholeLayout(const Operand& operand) {
  const bool even = operand.size % SizeOf(operand.dtype) == 0;
  const DType dtype = even ? operand.dtype : DType::kBytes;
  return *Layout::Contiguous(
      dtype, {static_cast<int64_t>(operand.size / SizeOf(dtype))});
}

size_t TotalSize(absl::Span<const Operand> operands) {
  size_t size = 0;
  for (const Operand& operand : operands) size += operand.size;
  return size;
}

}  // namespace

// Turns each operation into a recipe of the store's, a node of the step's graph
// and a proof, as far as the OperationLog asks for them.
class Recorder {
 public:
  Recorder(std::shared_ptr<Store> store, Tape::Lender lender)
      : store_(std::move(store)), lender_(std::move(lender)) {}

  Store& store() const { return *store_; }

  void SetName(absl::string_view name, bool starts_block) {
    name_ = std::string(name);
    if (!starts_block) return;
    block_name_ = name_;
    in_block_ = false;
  }

  absl::StatusOr<uint64_t> Begin(uint64_t signature, bool replayable,
                                 Stream& stream) {
    begun_ = {};
    FERRY_ASSIGN_OR_RETURN(const bool capturing, IsCaptured(stream));
    Call call(stream);
    call.may_be_capturing = capturing;
    {
      const MutexLock lock(&store_->mutex_);
      FERRY_RETURN_IF_ERROR(store_->FollowCapture(call));
      if (capturing && store_->GraphOf(call) == 0) return 0;
      FERRY_RETURN_IF_ERROR(Advance(call, signature, replayable));
    }
    FERRY_RETURN_IF_ERROR(store_->EndCall(call));
    return begun_.site;
  }

  absl::Status Overwrite(const Operand& operand, bool as_input,
                         Stream& stream) {
    Call call(stream);
    {
      const MutexLock lock(&store_->mutex_);
      FERRY_RETURN_IF_ERROR(store_->BeginAside(call));
      FERRY_RETURN_IF_ERROR(
          Retire(call, operand, as_input && begun_.site != 0));
    }
    return store_->EndCall(call);
  }

  absl::Status Report(Operation operation, Stream& stream) {
    Call call(stream);
    // This outlives the lock, as it may come to be the recipe's only holder.
    const auto recipe = std::make_shared<StoredRecipe>();
    recipe->function = std::move(operation.function);
    Begun begun = std::exchange(begun_, {});
    Prover::ProofPtr proof;
    {
      const MutexLock lock(&store_->mutex_);
      if (begun.site == 0 || !store_->learner_.IsCurrent(step_) ||
          begun.block != store_->lineage_.block) {
        return absl::OkStatus();
      }
      call.may_be_capturing = store_->learner_.frozen();
      FERRY_RETURN_IF_ERROR(store_->BeginAside(call));
      FERRY_RETURN_IF_ERROR(Record(call, begun, operation, recipe));
      if (begun.advice.prove && (!operation.in_place || begun.old_bytes)) {
        FERRY_ASSIGN_OR_RETURN(proof, BeginProof(call, begun, operation));
      }
    }
    if (proof != nullptr) {
      FERRY_RETURN_IF_ERROR(Prove(call, proof, operation, recipe->function,
                                  std::move(begun.old_bytes)));
    }
    return store_->EndCall(call);
  }

  void EndChains() {
    const MutexLock lock(&store_->mutex_);
    ++store_->lineage_.block;
  }

  void Refute(uint64_t site, absl::string_view reason) {
    const MutexLock lock(&store_->mutex_);
    store_->learner_.operations().sites().Refute(site, reason);
  }

  void Sample() {
    const MutexLock lock(&store_->mutex_);
    store_->learner_.meter().Sample();
  }

 private:
  using Call = Store::Call;

  // The operation between Begin and Report.
  struct Begun {
    uint64_t site = 0;
    uint64_t block = 0;
    uint32_t call = 0;
    OperationLog::Advice advice;
    std::shared_ptr<const OperationGraph> planned_graph;
    // What it overwrites: its new identity, and for a proof a copy.
    std::optional<Identity> old;
    Storage old_bytes;
  };

  absl::Status Advance(Call& call, uint64_t signature, bool replayable)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(store_->mutex_) {
    Learner& learner = store_->learner_;
    Lineage& lineage = store_->lineage_;
    FERRY_RETURN_IF_ERROR(store_->EnterStep(call, nullptr));
    learner.FollowPlan();
    FERRY_RETURN_IF_ERROR(store_->BeginAside(call));
    if (!in_block_ || step_ != learner.tracker().step()) {
      step_ = learner.tracker().step();
      in_block_ = true;
      relied_on_proofs_ &= lineage.has_recipes;
      ++lineage.block;
      hash_ = absl::HashOf(block_name_);
      hash_ = absl::HashOf(hash_, learner.operations().CountBlock(hash_));
    }
    hash_ = absl::HashOf(hash_, signature) | 1;

    FERRY_RETURN_IF_ERROR(store_->CheckProofs(call));
    if (learner.meter().enabled()) learner.meter().Update();
    FERRY_RETURN_IF_ERROR(store_->scheduler_.Poll());
    store_->UpdateInterests();
    if (!replayable) return absl::OkStatus();
    const OperationLog::Advice advice =
        learner.operations().Advise(hash_, signature, learner.tracker().calls(),
                                    store_->engine_->pinned_pool());
    // New code might write to the results of operations that were proven
    // without it. So those keep their bytes, unless they are being proven
    // again.
    if (advice.departs) learner.FollowPlan();
    if (advice.unforeseen && relied_on_proofs_) {
      FERRY_RETURN_IF_ERROR(store_->EndLineage(call));
      relied_on_proofs_ = false;
    }
    relied_on_proofs_ |= advice.role == Role::kPlanned && !advice.prove;
    if ((advice.role == Role::kUnused && !advice.prove &&
         learner.operations().recording() == nullptr) ||
        store_->scopes_.Current().placement == Placement::kExclude) {
      return absl::OkStatus();
    }
    begun_.site = hash_;
    begun_.block = lineage.block;
    begun_.call = learner.tracker().calls();
    begun_.advice = advice;
    begun_.planned_graph = learner.operations().graph();
    if (OperationGraph* graph = learner.operations().recording()) {
      graph->operations.push_back(
          {.site = hash_, .signature = signature, .call = begun_.call});
    }
    return absl::OkStatus();
  }

  // Keeps the value that a storage has had for those that read it, under an
  // identity of its own.
  absl::Status Retire(Call& call, const Operand& operand, bool as_input)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(store_->mutex_) {
    const Identity identity = Source::IdentityOf(operand.identity);
    const Identity old = FreshIdentity();
    FERRY_RETURN_IF_ERROR(store_->recomputer_.prover().Close(
        identity, call.stream, call.discarded));
    FERRY_RETURN_IF_ERROR(store_->Retire(call, identity, old));
    if (as_input) begun_.old = old;
    const MemoryMeter& meter = store_->learner_.meter();
    if (as_input && begun_.advice.prove &&
        (!meter.enabled() || meter.Fits(operand.size))) {
      absl::StatusOr<Storage> copy =
          store_->Duplicate(call, lender_(operand).Wrap(call.stream));
      if (copy.ok()) begun_.old_bytes = *std::move(copy);
    }
    return absl::OkStatus();
  }

  // An input of the operation, and what is known of where it came from.
  struct Input {
    const Operand& operand;
    Identity identity;
    std::shared_ptr<StoredRecipe> maker;
    uint32_t item;
  };

  absl::Status Record(Call& call, const Begun& begun,
                      const Operation& operation,
                      const std::shared_ptr<StoredRecipe>& recipe)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(store_->mutex_) {
    if (operation.in_place && !begun.old) return absl::OkStatus();
    Lineage& lineage = store_->lineage_;
    OperationGraph* graph = store_->learner_.operations().recording();
    OperationGraph::Operation* node =
        graph != nullptr && !graph->operations.empty() &&
                graph->operations.back().site == begun.site
            ? &graph->operations.back()
            : nullptr;
    const auto add_node = [&](const Operand& operand) {
      graph->values.push_back({operand.size, operand.dtype});
      return static_cast<uint32_t>(graph->values.size() - 1);
    };
    const auto planned_item = [&](auto operands, size_t i) {
      const OperationGraph::Operation* planned = begun.advice.planned;
      return planned != nullptr && i < (planned->*operands).size()
                 ? begun.planned_graph->values[(planned->*operands)[i]].item
                 : kNoIndex;
    };

    std::vector<Input> inputs;
    inputs.reserve(operation.inputs.size());
    for (const Operand& operand : operation.inputs) {
      const Identity identity = operation.in_place && inputs.empty()
                                    ? *begun.old
                                    : Source::IdentityOf(operand.identity);
      Lineage::Value& value = lineage.values[identity];
      if (node != nullptr) {
        if (value.node == kNoIndex) value.node = add_node(operand);
        node->inputs.push_back(value.node);
      }
      value.item =
          planned_item(&OperationGraph::Operation::inputs, inputs.size());
      std::shared_ptr<StoredRecipe> maker = lineage.MakerFor(value, graph);
      if (maker != nullptr &&
          maker->depth >= (maker->stands_by
                               ? kMaxStandbyDepth
                               : MaxRecipeDepth(RecomputeMode::kAuto))) {
        call.recipes.push_back(std::move(value.maker));
        maker = nullptr;
      }
      inputs.push_back({operand, identity, std::move(maker), value.item});
    }

    // The bytes that it overwrote are gone, and can only be computed again.
    const bool active = begun.advice.role != Role::kUnused &&
                        (!operation.in_place || inputs.front().maker) &&
                        (!begun.advice.is_extra || AreAtHand(inputs));
    if (active) FERRY_RETURN_IF_ERROR(Activate(call, begun, inputs, *recipe));
    recipe->in_place = operation.in_place;
    if (node != nullptr) node->in_place = operation.in_place;
    for (size_t i = 0; i < operation.outputs.size(); ++i) {
      const Operand& operand = operation.outputs[i];
      const Identity identity = Source::IdentityOf(operand.identity);
      store_->learner_.meter().NoteSize(operand.size);
      Lineage::Value& value = lineage.values[identity];
      value.block = lineage.block;
      if (node != nullptr) {
        value.node = add_node(operand);
        node->outputs.push_back(value.node);
      }
      if (!active) continue;
      value.maker = recipe;
      recipe->outputs.push_back({.index = i,
                                 .identity = identity,
                                 .storage_size = operand.size,
                                 .layout = {},
                                 .original = nullptr,
                                 .whole = true});
      // An operation saves its result before it ends.
      const auto saved = store_->stored_.find(identity);
      if (saved != store_->stored_.end()) {
        store_->AllowRecompute(*saved->second, recipe);
      }
    }
    return absl::OkStatus();
  }

  bool AreAtHand(const std::vector<Input>& inputs) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(store_->mutex_) {
    return std::ranges::all_of(inputs, [&](const Input& input) {
      store_->mutex_.AssertHeld();
      return input.maker != nullptr || store_->stored_.contains(input.identity);
    });
  }

  // Saves the inputs, so that `recipe` can run.
  absl::Status Activate(Call& call, const Begun& begun,
                        std::vector<Input>& inputs, StoredRecipe& recipe)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(store_->mutex_) {
    recipe.site = begun.site;
    recipe.serial = store_->recomputer_.NextSerial();
    recipe.stands_by = begun.advice.role == Role::kStandby;
    recipe.inputs.reserve(inputs.size());
    store_->lineage_.has_recipes = true;
    const Scopes::Scope& scope = store_->scopes_.Current();
    for (Input& input : inputs) {
      const auto found = store_->stored_.find(input.identity);
      const Stored* stored =
          found != store_->stored_.end() ? found->second : nullptr;
      if (input.maker != nullptr) {
        recipe.depth = std::max(recipe.depth, input.maker->depth + 1);
        recipe.stands_by |= input.maker->stands_by;
      }
      // An entry that is there needs nothing more from this save.
      const bool needs_bytes =
          input.maker == nullptr ||
          (stored != nullptr && !stored->recomputable && stored->unfinished);
      Loan loan = needs_bytes ? lender_(input.operand) : Loan();
      const Layout layout = WholeLayout(input.operand);
      const Source source = {.layout = layout,
                             .loan = needs_bytes ? &loan : nullptr,
                             .data = input.operand.data,
                             .size = input.operand.size,
                             .identity = input.identity,
                             .may_change = needs_bytes,
                             .maker = std::move(input.maker)};
      SavedView& view = store_->NewView(source, SavedView::For::kOperation,
                                        recipe.inputs.emplace_back());
      FERRY_RETURN_IF_ERROR(
          store_->Save(call, view, source, input.item, scope));
    }
    recipe.checked = recipe.stands_by || begun.advice.prove ||
                     store_->observer_.timing() ||
                     store_->options_.verify_recompute;
    recipe.active = true;
    return absl::OkStatus();
  }

  // See Note [Proving a replay].
  absl::StatusOr<Prover::ProofPtr> BeginProof(Call& call, const Begun& begun,
                                              const Operation& operation)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(store_->mutex_) {
    Prover& prover = store_->recomputer_.prover();
    const absl::string_view place =
        name_.empty() ? store_->scopes_.Current().path : name_;
    Prover::ProofPtr proof = prover.Begin(
        begun.site,
        absl::StrCat(place, place.empty() ? "" : ": ", operation.name));
    absl::Status status;
    for (const auto operands :
         {operation.inputs.subspan(operation.in_place ? 1 : 0),
          operation.outputs}) {
      for (const Operand& operand : operands) {
        status.Update(prover.Watch(
            proof, Source::IdentityOf(operand.identity),
            [&] { return lender_(operand).Wrap(call.stream); }, call.stream));
      }
    }
    if (status.ok()) {
      if (store_->learner_.meter().enabled()) store_->learner_.meter().Update();
      status = store_->scheduler_.Poll(
          operation.in_place ? 0 : TotalSize(operation.outputs));
    }
    if (status.ok()) return proof;
    prover.End(proof, /*complete=*/false);
    return status;
  }

  struct Trial {
    absl::StatusOr<std::vector<Tensor>> results;
    Fence begin;
    Fence end;
  };

  absl::Status Try(Call& call, const Operation& operation,
                   const RecomputeFunction& function, Storage old_bytes,
                   Trial& trial) {
    std::vector<Tensor> inputs;
    for (const Operand& operand : operation.inputs) {
      Storage storage = old_bytes ? std::exchange(old_bytes, {})
                                  : lender_(operand).Wrap(call.stream);
      FERRY_ASSIGN_OR_RETURN(
          inputs.emplace_back(),
          Tensor::View(std::move(storage), WholeLayout(operand)));
    }
    FERRY_ASSIGN_OR_RETURN(trial.begin, call.stream.RecordTimed());
    trial.results = function(inputs, call.stream);
    FERRY_ASSIGN_OR_RETURN(trial.end, call.stream.RecordTimed());
    return absl::OkStatus();
  }

  absl::Status Prove(Call& call, const Prover::ProofPtr& proof,
                     const Operation& operation,
                     const RecomputeFunction& function, Storage old_bytes) {
    call.discarded.clear();
    const size_t size = TotalSize(operation.outputs);
    Trial trial = {absl::ResourceExhaustedError("no room"), {}, {}};
    absl::Status status;
    if (operation.in_place || store_->Fits(size)) {
      status = Try(call, operation, function, std::move(old_bytes), trial);
    }
    const MutexLock lock(&store_->mutex_);
    Prover& prover = store_->recomputer_.prover();
    const bool ran = status.ok() && trial.results.ok() &&
                     trial.results->size() == operation.outputs.size();
    for (size_t i = 0; ran && i < operation.outputs.size(); ++i) {
      status.Update(prover.Compare(
          proof, Source::IdentityOf(operation.outputs[i].identity),
          (*trial.results)[i].storage(), call.stream));
    }
    if (ran) {
      prover.AddRun(proof->site, size, trial.begin, trial.end);
      for (const Tensor& result : *trial.results) {
        call.discarded.push_back(result.storage());
      }
    } else if (!absl::IsResourceExhausted(trial.results.status())) {
      store_->learner_.operations().sites().Refute(
          proof->site, absl::StrCat("its replay failed: ",
                                    trial.results.status().message()));
    }
    prover.End(proof, ran && status.ok());
    return status;
  }

  const std::shared_ptr<Store> store_;
  const Tape::Lender lender_;
  std::string name_;
  std::string block_name_;
  bool in_block_ = false;
  bool relied_on_proofs_ = false;
  uint64_t step_ = 0;
  uint64_t hash_ = 0;
  Begun begun_;
};

Tape::Tape(SavedTensors& policy, Lender lender)
    : recorder_(std::make_unique<Recorder>(RawSaves::StoreOf(policy),
                                           std::move(lender))) {}

Tape::~Tape() = default;

Tape::Interests Tape::interests() const {
  return recorder_->store().interests();
}

void Tape::SetName(absl::string_view name, bool starts_block) {
  recorder_->SetName(name, starts_block);
}

void Tape::EndChains() {
  if (!recorder_->store().device().InForkedChild()) recorder_->EndChains();
}

absl::StatusOr<uint64_t> Tape::Begin(uint64_t signature, bool replayable,
                                     Stream& stream) {
  FERRY_RETURN_IF_ERROR(recorder_->store().device().health());
  const HostScope host(recorder_->store().engine().host_clock(),
                       HostWork::kPack);
  return recorder_->Begin(signature, replayable, stream);
}

absl::Status Tape::Overwrite(const Operand& operand, bool as_input,
                             Stream& stream) {
  FERRY_RETURN_IF_ERROR(recorder_->store().device().health());
  return recorder_->Overwrite(operand, as_input, stream);
}

absl::Status Tape::Report(Operation operation, Stream& stream) {
  const HostScope host(recorder_->store().engine().host_clock(),
                       HostWork::kPack);
  return recorder_->Report(std::move(operation), stream);
}

absl::Status Tape::Poll(Stream& stream) {
  Store& store = recorder_->store();
  FERRY_RETURN_IF_ERROR(store.device().health());
  const HostScope host(store.engine().host_clock(), HostWork::kPack);
  return store.Poll(stream);
}

void Tape::Refute(uint64_t site, absl::string_view reason) {
  if (!recorder_->store().device().InForkedChild()) {
    recorder_->Refute(site, reason);
  }
}

void Tape::Sample() {
  if (!recorder_->store().device().InForkedChild()) recorder_->Sample();
}

}  // namespace ferry::internal
