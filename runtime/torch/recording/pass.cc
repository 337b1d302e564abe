#include "ferry/runtime/torch/recording/pass.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <iterator>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>
#include <vector>

#include "ferry/runtime/torch/recording/listener.h"
#include "ferry/runtime/torch/recording/operators.h"
#include "ferry/runtime/torch/storage_identities.h"
#include "ferry/runtime/torch/torch_runtime.h"

namespace ferry::pytorch {
namespace {

// A thread that ends with a pass still open leaves it behind, since destroying
// a saver that late may need an interpreter that has gone.
thread_local std::vector<std::shared_ptr<Pass>>* open_passes = nullptr;

// Whether the backward pass that is running has hooks or custom Functions. The
// hooks of DistributedDataParallel write only to gradients.
bool RunsProgramCode() {
  using torch::autograd::Node;
  const auto is_foreign = [](const auto& hook) {
    return dynamic_cast<const torch::autograd::utils::LambdaPostHook*>(
               hook.get()) == nullptr;
  };
  const auto calls_out = [&](Node* node) {
    const std::string_view type = typeid(*node).name();
    return !node->pre_hooks().empty() || !node->tensor_pre_hooks().empty() ||
           node->tensor_post_acc_grad_hooks() != nullptr ||
           std::ranges::any_of(node->post_hooks(), is_foreign) ||
           type.find("PyNode") != std::string_view::npos ||
           type.find("CppNode") != std::string_view::npos;
  };
  // The first node is not among those that the graph lists.
  Node* current = torch::autograd::get_current_node().get();
  return current == nullptr || calls_out(current) ||
         std::ranges::any_of(
             *torch::autograd::get_current_graph_task_nodes_in_graph(),
             calls_out);
}

}  // namespace

void Pass::Open(std::shared_ptr<Saver> saver) {
  FerryTape* tape = FerryTapeCreate(saver->policy()->get(), Lend);
  if (tape == nullptr) return;
  auto pass = std::make_shared<Pass>(std::move(saver), tape);
  if (open_passes == nullptr) {
    open_passes = new std::vector<std::shared_ptr<Pass>>;
  }
  open_passes->push_back(pass);
  pass->records_ = FerryTapeInterests(tape).operations;
  pass->awaits_graphs_ = pass->policy_->runs_graphs();
  Listen(pass);
}

Pass* Pass::Current() {
  return open_passes == nullptr ? nullptr : open_passes->back().get();
}

std::shared_ptr<Pass> Pass::Close(const Saver& saver) {
  if (open_passes == nullptr) return nullptr;
  const auto found = std::ranges::find(
      open_passes->rbegin(), open_passes->rend(), &saver, &Pass::saver);
  if (found == open_passes->rend()) return nullptr;
  std::shared_ptr<Pass> pass = std::move(*found);
  open_passes->erase(std::next(found).base());
  if (open_passes->empty()) delete std::exchange(open_passes, nullptr);
  pass->weights_.NoticeResharding();
  pass->records_ = pass->awaits_graphs_ = false;
  pass->saver_ = nullptr;
  UpdateListener();
  return pass;
}

Pass::Pass(std::shared_ptr<Saver> saver, FerryTape* tape)
    : policy_(saver->policy()),
      tape_(tape),
      math_settings_(MathSettings()),
      saver_(std::move(saver)) {}

Pass::~Pass() { UpdateListener(); }

void Pass::SetName(const std::string& name, bool starts_block) {
  FerryTapeSetName(tape(), CString(name), starts_block);
}

void Pass::UpdateInterests() {
  const FerryInterests wanted = FerryTapeInterests(tape());
  if (wanted.operations == records_ && wanted.samples == sampled_) return;
  // The operations that were missed would have counted towards the next sites.
  if (wanted.operations && !records_) SetName("(part of a block)", true);
  records_ = wanted.operations;
  sampled_ = wanted.samples;
  UpdateListener();
}

bool Pass::BeforeFunction() {
  if (at::SavedTensorDefaultHooks::is_enabled() || !saver_->IsInnermost()) {
    return false;
  }
  at::SavedTensorDefaultHooks::enable();
  policy_->NoteGraph();
  awaits_graphs_ = true;
  return true;
}

void Pass::BeforeGraph() try {
  Check(FerryTapePoll(tape(), runtime().CurrentStream()));
} catch (const std::exception&) {
  Fail(std::current_exception(), /*lasts=*/false);
}

FerryOperand Pass::ToOperand(Lendable& lendable, uint64_t identity) {
  const at::TensorBase& tensor = *lendable.tensor;
  return {identity, const_cast<void*>(tensor.storage().data()),
          tensor.storage().nbytes(), ToFerryDType(tensor.scalar_type()),
          &lendable};
}

FerryOwner Pass::Lend(void* context) {
  const auto [pass, tensor] = *static_cast<const Lendable*>(context);
  return pass->saver_->Lend(*tensor);
}

void Pass::BeforeOverwrite(const at::TensorBase& tensor, bool as_input) {
  if (!records_ || !runtime().IsOnDevice(tensor)) return;
  const uint64_t identity = runtime().identities().IfRemembered(tensor);
  if (identity == 0 || tensor.storage().nbytes() == 0) return;
  Lendable lendable = {this, &tensor};
  const FerryOperand operand = ToOperand(lendable, identity);
  Check(FerryTapeOverwrite(tape(), &operand, as_input,
                           runtime().CurrentStream()));
}

void Pass::Fail(std::exception_ptr failure, bool lasts) {
  const std::lock_guard lock(mutex_);
  if (!failed_.exchange(true)) failure_ = std::move(failure);
  failure_lasts_ |= lasts;
}

void Pass::ThrowIfFailed() {
  if (!failed_.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(mutex_);
  if (failed_.exchange(failure_lasts_)) std::rethrow_exception(failure_);
}

void Pass::NoteMathSite(uint64_t site) {
  const std::lock_guard lock(mutex_);
  math_sites_.push_back(site);
}

void Pass::BeginBackward() {
  torch::autograd::Engine::get_default_engine().queue_callback(
      [weak = std::weak_ptr(policy_)] {
        if (const auto policy = weak.lock()) {
          FerrySavedTensorsEndBackward(policy->get());
        }
      });
  StopWatchingIfSafe();
}

// The callback would slow backward, so it stays off if the program has no way
// to write to a weight meanwhile.
void Pass::StopWatchingIfSafe() {
  if (weights_.empty() || RunsProgramCode()) return;
  ++plain_backwards_;
  // A backward pass that raises does not call its callbacks, but destroys them.
  const auto resume = [weak = weak_from_this()](void*) {
    if (const auto pass = weak.lock()) --pass->plain_backwards_;
    UpdateListener();
  };
  torch::autograd::Engine::get_default_engine().queue_callback(
      [token = std::make_shared<std::shared_ptr<void>>(nullptr, resume)] {
        token->reset();
      });
  UpdateListener();
}

// Whatever still has its bytes keeps them, in this step and in later ones.
void Pass::BeforeUnpack() {
  ThrowIfFailed();
  const int task = torch::autograd::get_current_graph_task_id();
  if (task != -1 && unpacked_task_.exchange(task) != task) BeginBackward();
  for (const uint64_t site : weights_.TakeSpoiltSites()) {
    FerryTapeRefute(tape(), site,
                    "a weight that it reads changes before backward");
  }
  std::vector<uint64_t> sites;
  {
    const std::lock_guard lock(mutex_);
    sites.swap(math_sites_);
  }
  if (sites.empty() || MathSettings() == math_settings_) return;
  for (const uint64_t site : sites) {
    FerryTapeRefute(tape(), site,
                    "a setting that decides its rounding changes before "
                    "backward");
  }
}

// See Note [Checking recomputed tensors]. Backward then raises before the
// optimizer can use its gradients.
void Pass::BeforeReplay() {
  const int task = torch::autograd::get_current_graph_task_id();
  if (task == -1 || checked_task_.exchange(task) == task) return;
  torch::autograd::Engine::get_default_engine().queue_callback(
      [policy = policy_] { policy->CheckRecomputed(); });
}

}  // namespace ferry::pytorch
