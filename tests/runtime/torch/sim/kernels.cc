#include "ferry/tests/runtime/torch/sim/kernels.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ferry/memory/device/sim/sim_stream.h"
#include "ferry/tests/runtime/torch/sim/allocators.h"
#include "ferry/tests/runtime/torch/sim/device.h"
#include "ferry/tests/runtime/torch/sim/generator.h"

namespace ferry::torch_sim {
namespace {

using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

constexpr c10::DispatchKeySet kCpu(DispatchKey::CPU);

// Whether the CPU's operators are at work for a kernel of the device.
thread_local bool in_kernel = false;

// Views, and in-place changes of a tensor's shape or storage.
bool TouchesNoBytes(const OperatorHandle& op) {
  const auto& results = op.schema().returns();
  return op.hasTag(at::Tag::inplace_view) ||
         op.schema().name() == "aten::is_set_to" ||
         (!results.empty() && results[0].alias_info() != nullptr &&
          !results[0].alias_info()->isWrite());
}

bool Writes(const c10::FunctionSchema& schema, size_t index,
            const IValue* arguments) {
  const c10::Argument& argument = schema.arguments()[index];
  // The one schema that keeps quiet about what it writes.
  if (schema.name() == "aten::native_batch_norm" &&
      argument.name().starts_with("running_")) {
    return arguments[*schema.argumentIndexWithName("training")].toBool();
  }
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// `value` with `change(tensor)` in place of each of its defined tensors.
template <typename Change>
IValue MapTensors(const IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    return change(value.toTensor());
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) {
    list.push_back(MapTensors(item, change));
  }
  return list;
}

at::Tensor ViewOf(c10::Storage storage, const at::Tensor& like) {
  const c10::DispatchKeySet keys(
      storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::PrivateUse1);
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), keys, like.dtype());
  c10::TensorImpl& impl = *view.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(like.sizes(), like.strides(),
                             like.storage_offset());
  impl._set_conj(like.is_conj());
  impl._set_neg(like.is_neg());
  return view;
}

// One run of a CPU kernel, on CPU tensors over the device's bytes.
class Launch {
 public:
  explicit Launch(std::string_view name) : name_(name) {}

  at::Tensor ToCpu(const at::Tensor& tensor, bool write) {
    accesses_.push_back(AccessTo(tensor, write));
    c10::Storage bytes;
    for (const Operand& known : operands_) {
      if (known.device.is_same(tensor)) return known.cpu;
      if (known.device.is_alias_of(tensor)) bytes = known.cpu.storage();
    }
    if (!bytes) {
      // A kernel that enlarges an output moves it to the CPU's own memory.
      bytes = {c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
               c10::DataPtr(const_cast<void*>(tensor.storage().data()),
                            c10::Device(c10::kCPU)),
               c10::GetCPUAllocator(), /*resizable=*/true};
    }
    operands_.push_back({tensor, ViewOf(std::move(bytes), tensor)});
    return operands_.back().cpu;
  }

  template <typename Body>
  void Run(const Body& body) {
    BeginKernel(name_, accesses_);
    {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(
          c10::autocast_dispatch_keyset);
      const auto restore = c10::make_scope_exit(
          [before = std::exchange(in_kernel, true)] { in_kernel = before; });
      body();
    }
    for (const auto& [device, cpu] : operands_) {
      if (cpu.sizes() == device.sizes() && cpu.strides() == device.strides()) {
        continue;
      }
      device.unsafeGetTensorImpl()->set_sizes_and_strides(cpu.sizes(),
                                                          cpu.strides());
      if (cpu.storage().nbytes() > device.storage().nbytes()) {
        device.storage().set_data_ptr_noswap(Upload(cpu.storage()));
        device.storage().set_nbytes(cpu.storage().nbytes());
      } else {
        BeginKernel(name_, {AccessTo(device, /*write=*/true)});
      }
    }
  }

  at::Tensor ToDevice(const at::Tensor& result) {
    for (const auto& [device, cpu] : operands_) {
      if (cpu.is_same(result)) return device;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(result.has_storage(), name_,
                                " gives a tensor that sim cannot hold");
    for (const auto& [device, cpu] : operands_) {
      if (cpu.is_alias_of(result)) return ViewOf(device.storage(), result);
    }
    return ViewOf({c10::Storage::use_byte_size_t(), result.storage().nbytes(),
                   Upload(result.storage()), &TorchAllocator(),
                   /*resizable=*/true},
                  result);
  }

 private:
  struct Operand {
    at::Tensor device;
    at::Tensor cpu;
  };

  c10::DataPtr Upload(const c10::Storage& bytes) {
    c10::DataPtr data = TorchAllocator().allocate(bytes.nbytes());
    BeginKernel(name_, {Access::Write(data.get(), bytes.nbytes())});
    if (data) std::memcpy(data.get(), bytes.data(), bytes.nbytes());
    return data;
  }

  std::string_view name_;
  std::vector<Access> accesses_;
  std::vector<Operand> operands_;
};

// As with CUDA, a CPU tensor can be a kernel's scalar or its indices.
void CheckCpuOperand(const c10::FunctionSchema& schema, size_t index,
                     const at::Tensor& tensor, bool write) {
  TORCH_CHECK(
      tensor.is_cpu() && ((tensor.dim() == 0 && !write) ||
                          (schema.name().find("index") != std::string::npos &&
                           schema.arguments()[index].name() == "indices")),
      "Expected all tensors to be on the same device, but found at least two "
      "devices, sim:0 and ",
      tensor.device(), "! (argument ", schema.arguments()[index].name(), " of ",
      schema.name(), ")");
  Check(Sim().NoteHostAccess(schema.name(), AccessTo(tensor, false)));
}

void RunOnDevice(const OperatorHandle& op, Stack* stack) {
  if (TouchesNoBytes(op)) return op.redispatchBoxed(kCpu, stack);
  const c10::FunctionSchema& schema = op.schema();
  Launch launch(schema.name());
  const size_t first = stack->size() - schema.arguments().size();
  IValue* arguments = stack->data() + first;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    IValue& argument = arguments[i];
    if (schema.arguments()[i].name() == "generator") {
      argument = EngineOf(argument.isNone() ? DefaultGenerator()
                                            : argument.toGenerator());
    } else if (argument.isDevice()) {
      argument = c10::Device(c10::kCPU);
    } else {
      const bool write = Writes(schema, i, arguments);
      argument = MapTensors(argument, [&](const at::Tensor& tensor) {
        if (tensor.is_privateuseone()) return launch.ToCpu(tensor, write);
        CheckCpuOperand(schema, i, tensor, write);
        return tensor;
      });
    }
  }
  launch.Run([&] { op.redispatchBoxed(kCpu, stack); });
  for (size_t i = first; i < stack->size(); ++i) {
    IValue& result = (*stack)[i];
    // The host has a number, as from item() or equal(), only after a wait.
    if (result.isScalar()) Check(CurrentStream()->Synchronize());
    result = MapTensors(
        result, [&](const at::Tensor& cpu) { return launch.ToDevice(cpu); });
  }
}

// Stands in front of a CPU kernel.
class HostKernel final : public c10::OperatorKernel {
 public:
  explicit HostKernel(c10::SafeKernelFunction kernel)
      : kernel_(std::move(kernel)) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys,
                  Stack* stack) {
    if (!in_kernel && !Sim().InForkedChild()) Declare(op.schema(), *stack);
    kernel_.callBoxed(op, keys, stack);
  }

 private:
  static void Declare(const c10::FunctionSchema& schema, const Stack& stack) {
    const size_t count = schema.arguments().size();
    const IValue* arguments = stack.data() + stack.size() - count;
    for (size_t i = 0; i < count; ++i) {
      MapTensors(arguments[i], [&](const at::Tensor& tensor) {
        if (tensor.is_cpu() && tensor.has_storage()) {
          Check(Sim().NoteHostAccess(
              schema.name(), AccessTo(tensor, Writes(schema, i, arguments))));
        }
        return tensor;
      });
    }
  }

  c10::SafeKernelFunction kernel_;
};

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

Access AccessTo(const at::TensorBase& tensor, bool write) {
  if (tensor.numel() == 0) return {};
  const auto* bytes = static_cast<const std::byte*>(tensor.storage().data());
  return {.data = bytes + tensor.storage_offset() * tensor.itemsize(),
          .size = at::detail::computeStorageNbytes(
              tensor.sizes(), tensor.strides(), tensor.itemsize()),
          .write = write};
}

void BeginKernel(std::string_view name, const std::vector<Access>& accesses) {
  Check(static_cast<internal::sim::SimStream&>(*CurrentStream())
            .BeginKernel(name, accesses));
}

void Reallocate(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(),
              "Trying to resize storage that is not resizable");
  c10::DataPtr data = TorchAllocator().allocate(size);
  TorchAllocator().copy_data(data.get(), storage.data(),
                             std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

void CopyWithinDevice(const at::Tensor& to, const at::Tensor& from) {
  Launch launch("aten::copy_");
  const at::Tensor cpu_to = launch.ToCpu(to, /*write=*/true);
  const at::Tensor cpu_from = launch.ToCpu(from, /*write=*/false);
  launch.Run([&] { cpu_to.copy_(cpu_from); });
}

void RegisterKernels() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  auto* registrations = new std::vector<c10::RegistrationHandleRAII>;
  const auto add = [&](const OperatorHandle& op, DispatchKey key,
                       c10::KernelFunction kernel) {
    registrations->push_back(
        dispatcher.registerImpl(op.operator_name(), key, std::move(kernel),
                                std::nullopt, nullptr, "sim"));
  };
  const auto on_device =
      c10::KernelFunction::makeFromBoxedFunction<&RunOnDevice>();
  registrations->push_back(
      dispatcher.registerFallback(DispatchKey::PrivateUse1, on_device, "sim"));

  IgnoreWarnings about_overriding;
  const c10::WarningUtils::WarningHandlerGuard guard(&about_overriding);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const OperatorHandle op = *dispatcher.findOp(name);
    if (!op.hasSchema() || !name.name.starts_with("aten::")) continue;
    // A composite kernel would take precedence over the fallback. Those of
    // convolutions expect a library of the device's own.
    const bool has_cpu_kernel = op.hasKernelForDispatchKey(DispatchKey::CPU);
    if ((has_cpu_kernel || name.name == "aten::convolution" ||
         name.name == "aten::convolution_backward") &&
        !op.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) {
      add(op, DispatchKey::PrivateUse1, on_device);
    }
    if ((has_cpu_kernel || name.name == "aten::copy_") && !TouchesNoBytes(op)) {
      add(op, DispatchKey::CPU,
          c10::KernelFunction::makeFromBoxedKernel(
              c10::BoxedKernel::makeFromFunctor(std::make_unique<HostKernel>(
                  op.getComputedKernelForDispatchKey(DispatchKey::CPU)))));
    }
  }
}

}  // namespace ferry::torch_sim
