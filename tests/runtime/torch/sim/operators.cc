// The operators that the device has of its own: allocation and copies.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/native_dropout_native.h>
#include <ATen/ops/resize_native.h>
#include <torch/library.h>

#include <cstddef>
#include <cstring>
#include <optional>

#include "ferry/tests/runtime/torch/sim/allocators.h"
#include "ferry/tests/runtime/torch/sim/device.h"
#include "ferry/tests/runtime/torch/sim/generator.h"
#include "ferry/tests/runtime/torch/sim/kernels.h"

namespace ferry::torch_sim {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor Empty(at::IntArrayRef shape, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device>,
                 std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(shape, &TorchAllocator(), kKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor EmptyStrided(at::IntArrayRef shape, at::IntArrayRef strides,
                        std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout>, std::optional<at::Device>,
                        std::optional<bool>) {
  return at::detail::empty_strided_generic(shape, strides, &TorchAllocator(),
                                           kKeys, c10::dtype_or_default(dtype));
}

const at::Tensor& Resize(const at::Tensor& tensor, at::IntArrayRef shape,
                         std::optional<at::MemoryFormat> format) {
  const size_t size = at::detail::computeStorageNbytesContiguous(
      shape, tensor.itemsize(), tensor.storage_offset());
  if (tensor.sizes() != shape && size > tensor.storage().nbytes()) {
    Reallocate(tensor.storage(), size);
  }
  return at::native::resize_(tensor, shape, format);
}

// One cudaMemcpyAsync, and what PyTorch does around it.
void CopyBytes(const at::Tensor& to, const at::Tensor& from,
               bool non_blocking) {
  const Access written = AccessTo(to, /*write=*/true);
  const Access read = AccessTo(from, /*write=*/false);
  void* target = const_cast<void*>(written.data);
  const at::Tensor& host = to.is_cpu() ? to : from;
  void* host_data = to.is_cpu() ? target : const_cast<void*>(read.data);
  if (IsPinned(host_data)) {
    Check(CurrentStream()->Copy({target, read.data, read.size}));
  } else {
    // Pageable memory is read before the call returns, and written likewise.
    BeginKernel("pageable copy", {to.is_cpu() ? read : written});
    std::memcpy(target, read.data, read.size);
    if (to.is_cpu()) non_blocking = false;
  }
  if (non_blocking) {
    at::getHostAllocator(c10::kPrivateUse1)
        ->record_event(host_data, host.storage().data_ptr().get_context(),
                       CurrentTorchStream());
  } else {
    Check(CurrentStream()->Synchronize());
  }
}

bool SameLayout(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() &&
         a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg() &&
         ((a.is_contiguous() && b.is_contiguous()) ||
          (a.strides() == b.strides() && a.is_non_overlapping_and_dense()));
}

at::Tensor CopyFrom(const at::Tensor& from, const at::Tensor& to,
                    bool non_blocking) {
  if (to.numel() == 0) return to;
  if (to.device() == from.device()) {
    CopyWithinDevice(to, from);
  } else if (SameLayout(to, from)) {
    CopyBytes(to, from, non_blocking);
  } else if (from.is_cpu()) {
    const at::Tensor dense =
        from.resolve_conj().resolve_neg().expand_as(to).contiguous();
    const at::Tensor staged =
        at::empty(to.sizes(), from.options().device(to.device()));
    CopyBytes(staged, dense, non_blocking);
    CopyWithinDevice(to, staged);
  } else {
    const at::Tensor staged =
        at::empty(to.sizes(), to.options().device(from.device()));
    CopyWithinDevice(staged, from);
    const at::Tensor dense =
        SameLayout(to, staged) ? to : at::empty(to.sizes(), to.options());
    CopyBytes(dense, staged, non_blocking);
    if (!dense.is_same(to)) to.copy_(dense);
  }
  return to;
}

void RecordStream(at::Tensor& tensor, c10::Stream stream) {
  TorchAllocator().recordStream(tensor.storage().data_ptr(), stream);
}

// Lets `cpu_tensor.data = sim_tensor` pass, as it does with CUDA.
bool CanShareImpl(const at::Tensor& a, const at::Tensor& b) {
  const auto dense = [](const at::Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) && !tensor.is_meta();
  };
  return dense(a) && dense(b);
}

at::Generator GetDefaultGenerator() { return DefaultGenerator(); }

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  at::Device getDeviceFromPtr(void*) const override { return TorchDevice(); }
  bool isPinnedPtr(const void* data) const override { return IsPinned(data); }
  at::Allocator* getPinnedMemoryAllocator() const override {
    return at::getHostAllocator(c10::kPrivateUse1);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return DefaultGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return NewGenerator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage,
                              size_t size) const override {
    Reallocate(storage, size);
  }
};

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", TORCH_FN(Empty));
  m.impl("empty_strided", TORCH_FN(EmptyStrided));
  m.impl("resize_", TORCH_FN(Resize));
  m.impl("_copy_from", TORCH_FN(CopyFrom));
  m.impl("record_stream", TORCH_FN(RecordStream));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(CanShareImpl));
  // It is made of other operators, which then use the device's generator.
  m.impl("native_dropout", TORCH_FN(at::native::native_dropout_cpu));
}

// These bits are resolved by a copy, which must therefore take them as they
// are.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, Negative, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY(sim, m) { m.def("default_generator", GetDefaultGenerator); }

}  // namespace

extern "C" void FerrySimRegister() {
  RegisterAllocators();
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::globalContext().lazyInitDevice(c10::kPrivateUse1);
  RegisterKernels();
}

}  // namespace ferry::torch_sim
