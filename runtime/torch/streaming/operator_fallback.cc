// Note [Operators between passes]
// Between passes a weight is a CPU tensor, and an operator on it runs on the
// host. It runs on the device where it would in a resident model and the
// difference matters: beside a device tensor, in backward, when autograd
// records it, when it draws random numbers, and when it does arithmetic in
// place. The weight then shows the device for that one call.

#include "ferry/runtime/torch/streaming/operator_fallback.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>
#include <torch/library.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "ferry/runtime/torch/streamed_storages.h"
#include "ferry/runtime/torch/streaming/backward_hooks.h"
#include "ferry/runtime/torch/streaming/python.h"
#include "ferry/runtime/torch/streaming/torch_streamer.h"
#include "ferry/runtime/torch/streaming/write_guard.h"

namespace ferry::pytorch {
namespace {

using Use = TorchStreamer::Use;

// How many operators on weights this thread is inside. Only the outermost may
// change the block that is held, as the others' callers have read addresses.
thread_local int depth = 0;

struct Operand {
  at::TensorBase tensor;
  std::shared_ptr<TorchStreamer> streamer;
  Use use;
  bool on_device = false;
};

// What one call of an operator is given.
class Call {
 public:
  Call(const c10::OperatorHandle& op, const torch::jit::Stack& stack)
      : op_(op),
        schema_(op.schema()),
        self_(torch::jit::last(stack, schema_.arguments().size()).front()) {
    const auto& arguments = schema_.arguments();
    const auto values = torch::jit::last(stack, arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (values[i].isDevice()) {
        (values[i].toDevice().is_cpu() ? to_host_ : to_device_) = true;
      }
      if (values[i].isGenerator()) {
        const bool on_host = values[i].toGenerator().device().is_cpu();
        (on_host ? beside_host_ : beside_device_) = true;
      }
      if (!values[i].isList()) {
        Add(arguments[i], values[i]);
        continue;
      }
      for (const c10::IValue& value : values[i].toListRef()) {
        Add(arguments[i], value);
      }
    }
  }

  std::span<const Operand> operands() const { return operands_; }

  // The CPU tensors that are not streamed.
  std::span<const at::TensorBase> others_on_host() const { return others_; }

  // The intercepted tensors that it writes and that are not streamed.
  std::span<const at::TensorBase> others_written() const { return written_; }

  bool AnyOnHost() const {
    return !std::ranges::all_of(operands_, &Operand::on_device);
  }

  bool Writes() const {
    return std::ranges::any_of(operands_,
                               [](const Operand& o) { return o.use.write; });
  }

  // A view touches no bytes. One that may copy calls another operator for that.
  bool MakesView() const {
    return std::ranges::any_of(schema_.returns(), [](const c10::Argument& r) {
      return r.alias_info() != nullptr && !r.alias_info()->isWrite();
    });
  }

  // Whether it copies or describes the weight, and computes nothing from it.
  bool CopiesOrDescribes() const {
    const std::string& name = schema_.name();
    return name == "aten::clone" || name == "aten::detach" ||
           name == "aten::is_pinned" ||
           name == "aten::_has_compatible_shallow_copy_type" ||
           (name == "aten::copy_" && !Writes()) ||
           schema_.argumentIndexWithName("device").has_value();
  }

  // Whether it is the program's `cpu()` or `to("cpu")`, which gives a snapshot
  // in a resident model. `numpy()` makes the same call, but expects an alias,
  // and differs only in keeping the GIL.
  bool TakesSnapshot() const {
    return to_host_ && schema_.name() == "aten::to" && AnyOnHost() &&
           !operands_.front().streamer->runtime().device().is_cpu() &&
           !HoldsGil();
  }

  // Whether it is the call that `numpy()` makes on a CPU tensor, which it has
  // just detached.
  bool ExportsToNumpy() const {
    if (!to_host_ || schema_.name() != "aten::to" || !HoldsGil()) return false;
    return self().is_cpu() &&
           self().unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() == nullptr;
  }

  // The first argument, which must be a tensor, until the operator is called.
  const at::TensorBase& self() const { return self_.toTensor(); }

  // See Note [Operators between passes].
  bool BelongsOnDevice() const {
    const TorchStreamer& streamer = *operands_.front().streamer;
    if (streamer.runtime().device().is_cpu()) return false;
    const bool recorded = c10::GradMode::is_enabled() && requires_grad_;
    if (TakesSnapshot()) return recorded;
    if (!beside_host_ && DependsOnProcessor()) return true;
    if (CopiesOrDescribes()) {
      return recorded && to_device_ && schema_.name() == "aten::_to_copy";
    }
    return beside_device_ ||
           (!beside_host_ && (recorded || streamer.InBackward()));
  }

  bool MayQueueCopy() const { return beside_device_ || to_device_; }

  // Calls `function` with each streamer and the uses of its weights that are on
  // the device, or on the host.
  template <typename Function>
  void ForEachStreamer(bool on_device, Function function) const {
    c10::SmallVector<const TorchStreamer*, 2> done;
    for (const Operand& first : operands_) {
      if (std::ranges::count(done, first.streamer.get()) > 0) continue;
      done.push_back(first.streamer.get());
      c10::SmallVector<Use, 4> uses;
      for (const Operand& operand : operands_) {
        if (operand.streamer == first.streamer &&
            operand.on_device == on_device) {
          uses.push_back(operand.use);
        }
      }
      if (!uses.empty()) function(*first.streamer, std::span<const Use>(uses));
    }
  }

 private:
  // The CPU has other random numbers than the device, and rounds differently.
  bool DependsOnProcessor() const {
    if (op_.hasTag(at::Tag::nondeterministic_seeded)) return true;
    return Writes() && (op_.hasTag(at::Tag::pointwise) ||
                        schema_.name().starts_with("aten::_foreach_"));
  }

  void Add(const c10::Argument& argument, const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const at::Tensor& tensor = value.toTensor();
    beside_device_ |= !tensor.is_cpu() && !tensor.is_meta();
    auto [streamer, weight, on_device, device_face] =
        FindStreamed(*tensor.unsafeGetTensorImpl());
    // The normalisation operators do not declare that they update these.
    const bool write = (argument.alias_info() != nullptr &&
                        argument.alias_info()->isWrite()) ||
                       argument.name().starts_with("running_");
    if (streamer == nullptr) {
      if (tensor.is_cpu()) others_.push_back(tensor);
      if (write && tensor.key_set().has(kStreamedKey))
        written_.push_back(tensor);
      beside_host_ |= tensor.is_cpu() && tensor.dim() > 0;
      return;
    }
    requires_grad_ |= tensor.requires_grad();
    operands_.push_back(
        {tensor, std::move(streamer), {weight, write}, on_device});
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  const c10::IValue& self_;
  c10::SmallVector<Operand, 4> operands_;
  c10::SmallVector<at::TensorBase, 2> others_;
  c10::SmallVector<at::TensorBase, 1> written_;
  bool beside_device_ = false;
  bool beside_host_ = false;
  bool to_device_ = false;
  bool to_host_ = false;
  bool requires_grad_ = false;
};

void TurnHostOperands(const Call& call, bool to_device) {
  for (const Operand& operand : call.operands()) {
    if (operand.on_device) continue;
    operand.streamer->Turn(operand.tensor, operand.use.weight, to_device);
  }
}

void Finish(TorchStreamer& streamer, std::span<const Use> uses) {
  streamer.FinishUse(uses);
}

void RunOnDevice(const c10::OperatorHandle& op, const Call& call,
                 torch::jit::Stack* stack) {
  {
    const auto turn_back =
        c10::make_scope_exit([&] { TurnHostOperands(call, false); });
    TurnHostOperands(call, true);
    op.callBoxed(stack);
  }
  for (const Operand& operand : call.operands()) {
    HookAccumulator(operand.streamer, operand.tensor);
  }
  call.ForEachStreamer(false, Finish);
}

// An array may write at any time, so making one counts as a write.
void AnnounceWrites(const Call& call) {
  for (const at::TensorBase& tensor : call.others_written()) {
    WriteGuard::BeforeWrite(tensor);
  }
  if (!call.ExportsToNumpy()) return;
  WriteGuard::BeforeWrite(call.self());
  for (const Operand& operand : call.operands()) {
    operand.streamer->Export(operand.tensor, operand.use.weight);
  }
}

void Run(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
         torch::jit::Stack* stack) {
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                       kStreamedKey);
  const Call call(op, *stack);
  AnnounceWrites(call);
  const bool on_host = call.AnyOnHost();
  if (on_host && call.BelongsOnDevice()) {
    RunOnDevice(op, call, stack);
    return;
  }
  if (call.TakesSnapshot()) {
    const c10::FunctionSchema& schema = op.schema();
    torch::jit::peek(*stack, *schema.argumentIndexWithName("copy"),
                     schema.arguments().size()) = true;
  }
  if (call.operands().empty() || call.MakesView()) {
    op.redispatchBoxed(keys & kBelow, stack);
    return;
  }
  if (on_host) {
    // In a resident model the stream would order this after their copies.
    for (const at::TensorBase& other : call.others_on_host()) {
      call.operands().front().streamer->runtime().AwaitCopies(other);
    }
  }
  const bool may_fetch = depth == 0 && !on_host && !call.CopiesOrDescribes();
  call.ForEachStreamer(false, [&](TorchStreamer& streamer, auto uses) {
    streamer.UseOnHost(uses, call.MayQueueCopy());
  });
  bool exported = false;
  call.ForEachStreamer(true, [&](TorchStreamer& streamer, auto uses) {
    exported |= streamer.UseOnDevice(uses, may_fetch);
  });
  {
    ++depth;
    const auto leave = c10::make_scope_exit([] { --depth; });
    // The operators that a host operator calls stay on the host with it.
    const c10::impl::ExcludeDispatchKeyGuard guard(
        on_host ? c10::DispatchKeySet(kStreamedKey) : c10::DispatchKeySet());
    op.redispatchBoxed(keys & kBelow, stack);
  }
  if (depth > 0) return;
  call.ForEachStreamer(false, Finish);
  if (call.Writes() || exported) call.ForEachStreamer(true, Finish);
}

void Fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
              torch::jit::Stack* stack) {
  WithPythonErrors([&] { Run(op, keys, stack); });
}

// Every tensor that is built on a storage passes through here, as do a
// storage's own `fill_`, `copy_` and item assignment.
void SetToStorage(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                       c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & kBelow, stack);
  const at::Tensor& tensor = stack->back().toTensor();
  if (tensor.key_set().has(kStreamedKey)) return;
  InterceptIfStreamed(tensor);
  if (WriteGuard::Covers(tensor)) Intercept(tensor, true);
}

}  // namespace

void InstallOperatorFallback() {
  // Never destroyed, since views of weights may be used until the process ends.
  [[maybe_unused]] static const torch::Library* const library = [] {
    auto made = std::make_unique<torch::Library>(
        torch::Library::IMPL, "_", kStreamedKey, __FILE__, __LINE__);
    made->fallback(torch::CppFunction::makeFromBoxedFunction<&Fallback>());
    return made.release();
  }();
  // Every call has this key, and PyTorch uses it only for factory functions.
  [[maybe_unused]] static const torch::Library* const setters = [] {
    auto made = std::make_unique<torch::Library>(
        torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__,
        __LINE__);
    for (const char* name :
         {"set_.source_Storage", "set_.source_Storage_storage_offset"}) {
      made->impl(name,
                 torch::CppFunction::makeFromBoxedFunction<&SetToStorage>());
    }
    return made.release();
  }();
}

}  // namespace ferry::pytorch
