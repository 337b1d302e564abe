#include "ferry/runtime/torch/recording/replay.h"

#include <c10/core/Allocator.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <utility>
#include <vector>

#include "ferry/runtime/torch/handle.h"
#include "ferry/runtime/torch/recording/pass.h"
#include "ferry/runtime/torch/saving.h"
#include "ferry/runtime/torch/streamed_storages.h"
#include "ferry/runtime/torch/torch_runtime.h"

namespace ferry::pytorch {
namespace {

// Returns the state that it replaced.
at::Tensor SwapState(at::Generator generator, const at::Tensor& state) {
  const std::lock_guard lock(generator.mutex());
  at::Tensor before = generator.get_state();
  generator.set_state(state);
  return before;
}

}  // namespace

Geometry::Geometry(const at::TensorBase& tensor)
    : dtype(tensor.scalar_type()),
      offset(tensor.storage_offset()),
      storage_size(tensor.storage().nbytes()) {
  shape.set_sizes(tensor.sizes());
  shape.set_strides(tensor.strides());
}

bool Geometry::Matches(const at::TensorBase& tensor) const {
  return tensor.defined() && tensor.scalar_type() == dtype &&
         tensor.storage_offset() == offset &&
         tensor.storage().nbytes() == storage_size &&
         tensor.sizes() == shape.sizes_arrayref() &&
         tensor.strides() == shape.strides_arrayref();
}

at::Tensor Geometry::In(c10::Storage storage, size_t start) const {
  return ViewOf(std::move(storage), dtype, shape.sizes_arrayref(),
                shape.strides_arrayref(),
                offset + static_cast<int64_t>(start / c10::elementSize(dtype)));
}

std::vector<c10::IValue> Replay::Gather(
    const FerryTensor* const* inputs) const {
  const TorchRuntime& runtime = pass->runtime();
  std::vector<c10::IValue> stack = arguments;
  for (const Slot& slot : slots) {
    at::Tensor tensor;
    if (slot.from == Slot::From::kInput) {
      const at::TensorBase whole = runtime.ToTorch(inputs[slot.input]);
      tensor = slot.geometry.In(whole.storage(),
                                whole.storage_offset() * whole.element_size());
    } else if (slot.from == Slot::From::kWeight) {
      tensor = slot.geometry.In(pass->weights().Read(*slot.weight, op->name));
      InterceptIfStreamed(tensor);
    } else {
      tensor = slot.geometry.In(
          {c10::Storage::use_byte_size_t(),
           static_cast<int64_t>(slot.geometry.storage_size),
           c10::GetAllocator(runtime.device().type()), /*resizable=*/true});
    }
    c10::IValue& argument = stack[slot.argument];
    if (!argument.isList()) {
      argument = std::move(tensor);
      continue;
    }
    // Copies of an IValue share its list.
    if (argument.is(arguments[slot.argument])) {
      argument = argument.toList().copy();
    }
    argument.toList().set(slot.element, std::move(tensor));
  }
  return stack;
}

void Replay::Call(std::vector<c10::IValue>& stack) const {
  if (op->uses_math_settings && MathSettings() != math_settings) {
    throw Error(
        FERRY_FAILED_PRECONDITION,
        c10::str("Ferry has to run ", op->name,
                 " again for backward, but a setting that decides how it "
                 "rounds (TF32, cuDNN or deterministic algorithms) has "
                 "changed since forward. Keep it the same in both, or "
                 "set saved_tensors.recompute to DECLARED"));
  }
  const caffe2::TypeMeta dtype = c10::get_default_dtype();
  if (dtype != default_dtype) c10::set_default_dtype(default_dtype);
  const auto restore_dtype = c10::make_scope_exit([&] {
    if (dtype != default_dtype) c10::set_default_dtype(dtype);
  });
  if (!generator.has_value()) return op->handle.value().callBoxed(stack);
  const at::Tensor now = SwapState(*generator, random_state);
  const auto restore =
      c10::make_scope_exit([&] { SwapState(*generator, now); });
  op->handle.value().callBoxed(stack);
}

FerryError* Replay::Run(void* context, const FerryTensor* const* inputs,
                        size_t /*count*/, FerryStream* stream,
                        FerryOutputs* outputs) {
  const Replay& self = *static_cast<const Replay*>(context);
  try {
    self.pass->BeforeReplay();
    TorchRuntime& runtime = self.pass->runtime();
    const ReplayGuard guard;
    c10::OptionalDeviceGuard on_device;
    if (!runtime.device().is_cpu()) on_device.reset_device(runtime.device());
    std::vector<c10::IValue> stack = self.Gather(inputs);
    self.Call(stack);
    for (const auto& [index, geometry] : self.results) {
      const at::Tensor& result = stack.at(index).toTensor();
      if (!geometry.Matches(result)) {
        throw Error(FERRY_FAILED_PRECONDITION,
                    self.op->name + " laid its result out differently");
      }
      FerryOutputsAdd(
          outputs,
          runtime.WrapDevice(result, stream, TorchRuntime::Use::kOnThisStream)
              .get());
    }
    return nullptr;
  } catch (const c10::OutOfMemoryError& error) {
    return FerryErrorCreate(FERRY_RESOURCE_EXHAUSTED,
                            error.what_without_backtrace());
  } catch (const c10::Error& error) {
    return FerryErrorCreate(FERRY_ABORTED, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return FerryErrorCreate(FERRY_FAILED_PRECONDITION, error.what());
  }
}

}  // namespace ferry::pytorch
