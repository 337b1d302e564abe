#include "ferry/runtime/torch/recording/recorded_call.h"

#include <ATen/Context.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/operations.h"
#include "ferry/runtime/torch/handle.h"
#include "ferry/runtime/torch/storage_identities.h"
#include "ferry/runtime/torch/streamed_storages.h"
#include "ferry/runtime/torch/torch_runtime.h"

namespace ferry::pytorch {
namespace {

using From = Replay::Slot::From;

// Calls `visit` with each defined tensor in `value`, and its place in a list.
template <typename Visit>
void ForEachTensor(const c10::IValue& value, Visit visit) {
  const c10::ArrayRef<c10::IValue> elements =
      value.isList() ? value.toListRef() : c10::ArrayRef(&value, 1);
  for (size_t i = 0; i < elements.size(); ++i) {
    if (!elements[i].isTensor()) continue;
    if (const at::Tensor& tensor = elements[i].toTensor(); tensor.defined()) {
      visit(tensor, i);
    }
  }
}

// Only then are all of the storage's bytes written, and worth comparing.
bool FillsItsStorage(const at::TensorBase& tensor) {
  return tensor.is_non_overlapping_and_dense() &&
         tensor.nbytes() == tensor.storage().nbytes();
}

}  // namespace

c10::DeviceType DeviceOf(Arguments arguments) {
  c10::DeviceType device = c10::kCPU;
  for (size_t i = 0; i < arguments.size() && device == c10::kCPU; ++i) {
    ForEachTensor(arguments[i], [&](const at::Tensor& tensor, size_t) {
      if (tensor.key_set().has_backend(c10::BackendComponent::CUDABit)) {
        device = c10::kCUDA;
      } else if (tensor.key_set().has_backend(
                     c10::BackendComponent::PrivateUse1Bit)) {
        device = c10::kPrivateUse1;
      }
    });
  }
  return device;
}

void ForEachWritten(const Operator& op, Arguments arguments,
                    c10::function_ref<void(const at::TensorBase&)> visit) {
  const auto visit_list = [&](const c10::IValue& argument) {
    ForEachTensor(argument, [&](const at::Tensor& tensor, size_t) {
      if (tensor.has_storage() &&
          !tensor.key_set().has(c10::DispatchKey::Python)) {
        visit(tensor);
      }
    });
  };
  // Collectives take lists of lists.
  const auto visit_all = [&](const c10::IValue& argument) {
    if (!argument.isList()) return visit_list(argument);
    std::ranges::for_each(argument.toListRef(), visit_list);
  };
  if (op.may_write_any) std::ranges::for_each(arguments, visit_all);
  for (const size_t i : op.written) visit_all(arguments[i]);
  if (!op.UpdatesStatistics(arguments)) return;
  for (const size_t i : op.statistics) visit_all(arguments[i]);
}

std::unique_ptr<RecordedCall> RecordedCall::Begin(Pass& pass,
                                                  const Operator& op,
                                                  Arguments arguments) {
  // In a checkpoint or a recompute function, other hooks decide what is kept.
  if (!pass.saver()->IsInnermost()) return nullptr;
  if (pass.weights().NoticeResharding()) FerryTapeEndChains(pass.tape());
  const bool replayable =
      c10::GradMode::is_enabled() && op.CanReplay(arguments) &&
      c10::impl::TorchDispatchModeTLS::stack_len() == 0 &&
      (!op.uses_math_settings || MathSettings() == pass.math_settings());
  uint64_t signature = op.signature;
  if (!arguments.empty() && arguments.front().isTensor() &&
      arguments.front().toTensor().defined()) {
    signature = c10::hash_combine(
        signature,
        static_cast<size_t>(arguments.front().toTensor().scalar_type()));
  }
  uint64_t site = 0;
  Check(FerryTapeBegin(pass.tape(), signature, replayable,
                       pass.runtime().CurrentStream(), &site));
  pass.UpdateInterests();
  if (site == 0) return nullptr;

  auto call = std::make_unique<RecordedCall>();
  Replay& replay = *call->replay_;
  replay.pass = pass.shared_from_this();
  replay.op = &op;
  replay.site = site;
  replay.math_settings = pass.math_settings();
  replay.default_dtype = c10::get_default_dtype();
  if (!call->Capture(arguments)) return nullptr;
  if (op.uses_math_settings) pass.NoteMathSite(site);
  if (op.DrawsRandom(arguments)) {
    replay.generator =
        op.generator.has_value() && arguments[*op.generator].isGenerator()
            ? arguments[*op.generator].toGenerator()
            : at::globalContext().defaultGenerator(pass.runtime().device());
    const std::lock_guard lock(replay.generator->mutex());
    replay.random_state = replay.generator->get_state();
  }
  if (call->overwrites()) {
    pass.BeforeOverwrite(arguments.front().toTensor(), call->in_place_);
  }
  return call;
}

bool RecordedCall::Capture(Arguments arguments) {
  const Operator& op = *replay_->op;
  if (overwrites()) {
    const at::Tensor& target = arguments.front().toTensor();
    if (replay_->pass->saver()->RoleOf(target) != Role::kActivation)
      return false;
    in_place_ = !op.ignores_old_value || !FillsItsStorage(target);
  }
  const bool updates = op.UpdatesStatistics(arguments);
  replay_->arguments.reserve(arguments.size());
  bool plain = true;
  for (size_t i = 0; i < arguments.size() && plain; ++i) {
    const bool is_scratch = (i == 0 && overwrites() && !in_place_) ||
                            (updates && std::ranges::count(op.statistics, i));
    c10::IValue& kept = replay_->arguments.emplace_back(arguments[i]);
    ForEachTensor(arguments[i], [&](const at::Tensor& tensor, size_t element) {
      if (!kept.isList()) {
        plain = CaptureTensor(tensor, i, 0, is_scratch, kept);
        return;
      }
      if (kept.is(arguments[i])) kept = arguments[i].toList().copy();
      c10::IValue one = tensor;
      plain = plain && CaptureTensor(tensor, i, element, false, one);
      kept.toList().set(element, std::move(one));
    });
  }
  // Such an operator cannot read the storage that it fills.
  return plain &&
         !(overwrites() && !in_place_ &&
           std::ranges::count(inputs_, StorageOf(arguments.front().toTensor()),
                              StorageOf) > 0);
}

bool RecordedCall::CaptureTensor(const at::Tensor& tensor, size_t argument,
                                 size_t element, bool is_scratch,
                                 c10::IValue& kept) {
  // A Python number, which nothing can write to.
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return true;
  if (!IsPlainOrStreamed(tensor)) return false;
  // Between passes, an operator may turn it to the device for that one call.
  const StreamedStorage streamed = FindStreamed(*tensor.unsafeGetTensorImpl());
  if (streamed.streamer != nullptr && !streamed.on_device) return false;
  Pass& pass = *replay_->pass;
  Replay::Slot slot = {argument, element, From::kScratch, Geometry(tensor)};
  const bool on_device = pass.runtime().IsOnDevice(tensor);
  const Role role = pass.saver()->RoleOf(tensor);
  if (on_device && (is_scratch || tensor.numel() == 0)) {
    if (!is_scratch) slot.geometry.storage_size = 0;
  } else if (role == Role::kActivation) {
    // Indexing by a mask makes the host wait.
    if (argument > 0 && replay_->op->name == "index" &&
        tensor.scalar_type() == c10::kBool) {
      return false;
    }
    slot.from = From::kInput;
    slot.input = std::ranges::find(inputs_, StorageOf(tensor), StorageOf) -
                 inputs_.begin();
    if (slot.input == inputs_.size()) {
      inputs_.push_back(tensor);
      pass.runtime().identities().Remember(tensor);
    }
  } else if (role == Role::kResident ||
             (!on_device && tensor.is_cpu() && tensor.dim() == 0)) {
    slot.from = From::kWeight;
    slot.weight = pass.weights().Hold(tensor, replay_->site);
  } else {
    return false;
  }
  replay_->slots.push_back(std::move(slot));
  kept = at::Tensor();
  return true;
}

void RecordedCall::End(const std::vector<c10::IValue>& results) {
  const std::shared_ptr<Pass> pass = replay_->pass;
  try {
    Report(results);
  } catch (const std::exception&) {
    pass->Fail(std::current_exception(), /*lasts=*/false);
  }
}

void RecordedCall::Report(const std::vector<c10::IValue>& results) {
  Pass& pass = *replay_->pass;
  const Operator& op = *replay_->op;
  c10::SmallVector<at::TensorBase, 8> tensors(inputs_.begin(), inputs_.end());
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].isTensor() || (i > 0 && op.first_result_only)) continue;
    const at::Tensor& result = results[i].toTensor();
    if (!result.defined() ||
        pass.saver()->RoleOf(result) != Role::kActivation) {
      continue;
    }
    const bool is_new =
        FillsItsStorage(result) &&
        (overwrites() ||
         pass.runtime().identities().IfRemembered(result) == 0) &&
        std::ranges::count(tensors, StorageOf(result), StorageOf) == 0;
    if (!is_new && !in_place_) continue;
    replay_->results.push_back({i, Geometry(result)});
    tensors.push_back(result);
  }
  if (replay_->results.empty()) return;

  c10::SmallVector<Pass::Lendable, 8> lendables;
  c10::SmallVector<FerryOperand, 8> operands;
  lendables.reserve(tensors.size());
  for (const at::TensorBase& tensor : tensors) {
    lendables.push_back({&pass, &tensor});
    operands.push_back(Pass::ToOperand(
        lendables.back(), pass.runtime().identities().Remember(tensor)));
  }
  FerryStream* stream = pass.runtime().CurrentStream();
  const FerryOperation operation = {
      .name = op.name.c_str(),
      .inputs = operands.data(),
      .input_count = inputs_.size(),
      .outputs = operands.data() + inputs_.size(),
      .output_count = operands.size() - inputs_.size(),
      .in_place = in_place_,
      .function = Replay::Run,
      .state = {replay_.release(),
                [](void* replay) { delete static_cast<Replay*>(replay); },
                nullptr}};
  Check(FerryTapeReport(pass.tape(), &operation, stream));
}

}  // namespace ferry::pytorch
