#include "ferry/runtime/torch/torch_runtime.h"

#include <ATen/core/TensorBase.h>
#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/TensorOptions.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/torch/handle.h"
#include "ferry/runtime/torch/pinned_memory.h"
#include "ferry/runtime/torch/storage_identities.h"
#include "ferry/runtime/torch/streamed_storages.h"

namespace ferry::pytorch {
namespace {

using c10::ScalarType;

// Indexed by FerryDType.
constexpr std::array kTorchDTypes = {
    ScalarType::Byte,   ScalarType::Bool,          ScalarType::Byte,
    ScalarType::Char,   ScalarType::UInt16,        ScalarType::Short,
    ScalarType::UInt32, ScalarType::Int,           ScalarType::UInt64,
    ScalarType::Long,   ScalarType::Float8_e4m3fn, ScalarType::Float8_e5m2,
    ScalarType::Half,   ScalarType::BFloat16,      ScalarType::Float,
    ScalarType::Double, ScalarType::ComplexFloat,  ScalarType::ComplexDouble,
};

// Asks through PyTorch's stable C interface, so that building this file takes
// no CUDA header, and one build serves whether or not PyTorch has CUDA.
void* CurrentCudaStream(int device) {
  using Getter = int32_t (*)(int32_t, void**);
  static const auto get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(
        library == nullptr
            ? nullptr
            : dlsym(library, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  if (get == nullptr || get(device, &stream) != 0) {
    throw Error(FERRY_FAILED_PRECONDITION,
                "PyTorch has no stream for cuda:" + std::to_string(device) +
                    "; install a CUDA build of it, or use the CPU");
  }
  return stream;
}

c10::Stream CurrentTorchStream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

// A device that extends PyTorch numbers its streams by their handles.
void* CurrentNativeStream(c10::Device device) {
  if (device.is_cpu()) return nullptr;
  if (device.is_cuda()) return CurrentCudaStream(device.index());
  return reinterpret_cast<void*>(CurrentTorchStream(device).id());
}

// The CPU, or a device with its number. The tests run on `sim`, which PyTorch
// knows as its PrivateUse1 device; the library refuses any other by its name.
c10::Device Resolve(c10::Device device) {
  if (device.is_cpu()) return c10::Device(c10::kCPU);
  if (!device.is_cuda() && !device.is_privateuseone()) {
    throw Error(
        FERRY_INVALID_ARGUMENT,
        R"(Ferry runs on "cuda" and "cpu", not on ")" + device.str() + '"');
  }
  const c10::impl::DeviceGuardImplInterface* backend =
      c10::impl::hasDeviceGuardImpl(device.type())
          ? c10::impl::getDeviceGuardImpl(device.type())
          : nullptr;
  const int count = backend == nullptr ? 0 : backend->deviceCount();
  if (count > 0 && device.index() >= count) {
    throw Error(FERRY_INVALID_ARGUMENT,
                "there is no " + device.str() + "; PyTorch sees " +
                    std::to_string(count) + (count == 1 ? " GPU" : " GPUs"));
  }
  if (!device.has_index()) {
    device = count > 0 ? backend->getDevice() : c10::Device(device.type(), 0);
  }
  CurrentNativeStream(device);  // Throws if PyTorch has no GPU.
  return device;
}

// PyTorch numbers an external stream by its handle, and the default one by 0.
c10::Stream ExternalStream(c10::Device device, void* native_handle) {
  return c10::Stream(c10::Stream::UNSAFE, device,
                     reinterpret_cast<c10::StreamId>(native_handle));
}

// An owner's context is one reference to a c10::StorageImpl.
void ReleaseStorage(void* context) {
  c10::intrusive_ptr<c10::StorageImpl>::reclaim(
      static_cast<c10::StorageImpl*>(context));
}

bool StorageHeldElsewhere(void* context) {
  auto* storage = static_cast<c10::StorageImpl*>(context);
  // A Python object for the storage, once made, holds a reference for good.
  const size_t own = storage->pyobj_slot()->load_pyobj() == nullptr ? 1 : 2;
  return c10::raw::intrusive_ptr::use_count(storage) > own;
}

FerryOwner Own(c10::Storage storage) {
  return {storage.unsafeReleaseStorageImpl(), ReleaseStorage,
          StorageHeldElsewhere};
}

c10::Storage AllocateStorage(c10::Device device, size_t size, void* stream) {
  c10::OptionalDeviceGuard device_guard;
  c10::OptionalStreamGuard stream_guard;
  if (!device.is_cpu()) {
    device_guard.reset_device(device);
    if (stream != CurrentNativeStream(device)) {
      stream_guard.reset_stream(ExternalStream(device, stream));
    }
  }
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(size),
          c10::GetAllocator(device.type()), /*resizable=*/true};
}

// The allocator's context is the device itself and no pointer, because memory
// may be asked for after the TorchRuntime has gone.
void* ToContext(c10::Device device) {
  return reinterpret_cast<void*>(intptr_t{std::bit_cast<uint16_t>(device)});
}

FerryError* Allocate(void* context, size_t size, void* stream, void** data,
                     FerryOwner* owner) {
  const auto device = std::bit_cast<c10::Device>(
      static_cast<uint16_t>(reinterpret_cast<intptr_t>(context)));
  try {
    c10::Storage storage = AllocateStorage(device, size, stream);
    *data = storage.mutable_data();
    *owner = Own(std::move(storage));
    return nullptr;
  } catch (const c10::Error& error) {
    const bool full =
        device.is_cpu() || dynamic_cast<const c10::OutOfMemoryError*>(&error);
    return FerryErrorCreate(full ? FERRY_RESOURCE_EXHAUSTED : FERRY_INTERNAL,
                            error.what_without_backtrace());
  } catch (const std::exception& error) {
    return FerryErrorCreate(FERRY_INTERNAL, error.what());
  }
}

void RequirePlain(const at::TensorBase& tensor) {
  if (IsPlain(tensor)) return;
  throw Error(FERRY_INVALID_ARGUMENT,
              "Ferry moves dense, strided tensors, and this one is " +
                  c10::toString(tensor.key_set()) +
                  "; convert it first, as by to_dense(), resolve_conj() or "
                  "to_local()");
}

void ReturnLent(void* held) {
  FerryTensorDestroy(static_cast<FerryTensor*>(held));
}

// Keeps the memory of `tensor` from being reused before `stream` has done what
// it has been given.
void KeepForStream(const std::weak_ptr<TorchRuntime>& lender,
                   const FerryTensor* tensor, c10::Stream stream) {
  const std::shared_ptr<TorchRuntime> runtime = lender.lock();
  if (runtime != nullptr && runtime->device() == stream.device()) {
    FerryTensorRecordStream(tensor, runtime->BorrowStream(stream));
  } else {
    stream.synchronize();
  }
}

// Wrapper subclasses have a storage with no memory behind it.
bool HasBytes(const at::TensorBase& tensor) {
  return tensor.has_storage() &&
         !tensor.key_set().has(c10::DispatchKey::Python) &&
         tensor.storage().nbytes() > 0;
}

// The cudaMallocAsync allocator warns when it is told of the stream that made
// an allocation, and cannot be asked which stream that was.
class RedundantRecordFilter final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    if (warning.msg().find("original creation stream") == std::string::npos) {
      next_->process(warning);
    }
  }

 private:
  c10::WarningHandler* next_ = c10::WarningUtils::get_warning_handler();
};

// `offset` counts elements.
at::TensorBase MakeTensor(c10::Storage storage, ScalarType dtype,
                          const FerryLayout& layout, size_t offset) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(std::nullopt, c10::kStrided, storage.device()));
  at::TensorBase tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(storage), keys, caffe2::TypeMeta::fromScalarType(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      c10::IntArrayRef(layout.shape, layout.rank),
      c10::IntArrayRef(layout.strides, layout.rank),
      static_cast<int64_t>(offset));
  return tensor;
}

// The bytes from a tensor's first element to its last.
size_t SpanOf(const FerryTensorInfo& info, size_t element_size) {
  size_t span = element_size;
  for (size_t i = 0; i < info.layout.rank && span != 0; ++i) {
    const int64_t extent = info.layout.shape[i];
    span = extent == 0
               ? 0
               : span + (extent - 1) * info.layout.strides[i] * element_size;
  }
  return span;
}

}  // namespace

FerryDType ToFerryDType(ScalarType dtype) {
  for (size_t i = kTorchDTypes.size(); i-- > 0;) {
    if (kTorchDTypes[i] == dtype) return static_cast<FerryDType>(i);
  }
  switch (c10::elementSize(dtype)) {
    case 2:
      return FERRY_UINT16;
    case 4:
      return FERRY_UINT32;
    case 8:
      return FERRY_UINT64;
    default:
      return FERRY_UINT8;
  }
}

ScalarType ToTorchDType(FerryDType dtype) { return kTorchDTypes.at(dtype); }

bool IsPlainOrStreamed(const at::TensorBase& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlainKeys(
      {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::ADInplaceOrView,
       DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA,
       DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA,
       DispatchKey::PrivateUse1, DispatchKey::AutocastPrivateUse1,
       kStreamedKey});
  return tensor.defined() &&
         (tensor.key_set().raw_repr() & ~kPlainKeys.raw_repr()) == 0 &&
         tensor.has_storage();
}

bool IsPlain(const at::TensorBase& tensor) {
  return IsPlainOrStreamed(tensor) && !IsStreamed(tensor);
}

bool IsStreamed(const at::TensorBase& tensor) {
  return FindStreamed(*tensor.unsafeGetTensorImpl()).streamer != nullptr;
}

bool IsContiguous(const at::TensorBase& tensor) {
  return tensor.is_contiguous();
}

FerryTensorInfo Describe(const at::TensorBase& tensor) {
  RequirePlain(tensor);
  const c10::Storage& storage = tensor.storage();
  // An empty view may start past the end of its storage.
  const int64_t offset = tensor.numel() == 0 ? 0 : tensor.storage_offset();
  return {
      .base = const_cast<void*>(storage.data()),
      .size = storage.nbytes(),
      .space = tensor.is_cpu() ? FERRY_PAGEABLE : FERRY_DEVICE,
      .offset = static_cast<size_t>(offset * tensor.element_size()),
      .layout = {ToFerryDType(tensor.scalar_type()),
                 static_cast<size_t>(tensor.dim()), tensor.sizes().data(),
                 tensor.strides().data()},
  };
}

TensorHandle Lender(const at::TensorBase& tensor) {
  if (!IsPlain(tensor)) return nullptr;
  const c10::DataPtr& data = tensor.storage().data_ptr();
  const FerryTensor* held = data.cast_context<FerryTensor>(ReturnLent);
  if (held == nullptr) held = PinnedLender(data);
  if (held == nullptr) return nullptr;
  FerryTensorInfo lent;
  FerryTensorDescribe(held, &lent);
  const FerryTensorInfo info = Describe(tensor);
  FerryTensor* view = nullptr;
  Check(FerryTensorView(held, &info.layout, lent.offset + info.offset, &view));
  return TensorHandle(view);
}

void RecordAllocation(const at::TensorBase& tensor, void* native_stream) {
  // The cudaMallocAsync allocator asserts on memory that is not its own.
  if (tensor.is_cpu() || !HasBytes(tensor) ||
      tensor.storage().allocator() == nullptr) {
    return;
  }
  RedundantRecordFilter filter;
  const c10::WarningUtils::WarningHandlerGuard guard(&filter);
  c10::impl::getDeviceGuardImpl(tensor.device().type())
      ->recordDataPtrOnStream(tensor.storage().data_ptr(),
                              ExternalStream(tensor.device(), native_stream));
}

TorchRuntime::TorchRuntime(c10::Device device)
    : device_(Resolve(device)),
      identities_(std::make_unique<StorageIdentities>()) {}

TorchRuntime::~TorchRuntime() = default;

template <typename Call>
std::shared_ptr<TorchRuntime> TorchRuntime::Start(c10::Device device,
                                                  Call create) {
  Check(FerryCheckAbi(FERRY_ABI_MAJOR, FERRY_ABI_MINOR));
  std::shared_ptr<TorchRuntime> self(new TorchRuntime(device));
  const std::string name =
      self->device_.is_cpu() ? "host" : self->device_.str();
  const FerryAllocator allocator = {
      .context = ToContext(self->device_),
      .allocate = Allocate,
  };
  FerryRuntime* runtime = nullptr;
  Check(create(name.c_str(), &allocator, &runtime));
  self->runtime_.reset(runtime);
  return self;
}

std::shared_ptr<TorchRuntime> TorchRuntime::Create(const std::string& config,
                                                   c10::Device device) {
  return Start(device, std::bind_front(FerryRuntimeCreate, config.data(),
                                       config.size()));
}

std::shared_ptr<TorchRuntime> TorchRuntime::CreateFromFile(
    const std::string& path, c10::Device device) {
  return Start(device,
               std::bind_front(FerryRuntimeCreateFromFile, CString(path)));
}

std::optional<int> TorchRuntime::cuda_device() const {
  if (!device_.is_cuda()) return std::nullopt;
  return device_.index();
}

FerryStream* TorchRuntime::CurrentStream() {
  return BorrowStream(CurrentNativeStream(device_));
}

FerryStream* TorchRuntime::BorrowStream(c10::Stream stream) {
  const c10::StreamGuard guard(stream);
  return CurrentStream();
}

FerryStream* TorchRuntime::BorrowStream(void* native_handle) {
  const std::lock_guard lock(mutex_);
  auto& stream = streams_[native_handle];
  if (stream == nullptr) {
    FerryStream* borrowed = nullptr;
    Check(FerryStreamBorrow(get(), native_handle, &borrowed));
    stream.reset(borrowed);
  }
  return stream.get();
}

bool TorchRuntime::IsOnDevice(const at::TensorBase& tensor) const {
  return device_.is_cpu() ? tensor.is_cpu() : tensor.device() == device_;
}

bool TorchRuntime::IsPinned(const at::TensorBase& tensor) const {
  return !device_.is_cpu() && tensor.is_cpu() && HasBytes(tensor) &&
         IsPinnedMemory(tensor.storage().data_ptr(), device_.type());
}

std::vector<c10::Stream> TorchRuntime::CopyStreams(
    const at::TensorBase& tensor) const {
  if (!IsPinned(tensor)) return {};
  // Of memory that somebody else pinned, PyTorch keeps no record.
  return RecordedStreams(tensor.storage().data_ptr(), device_.type())
      .value_or(std::vector{CurrentTorchStream(device_)});
}

std::vector<FerryStream*> TorchRuntime::StreamsUsing(
    const at::TensorBase& tensor) {
  std::vector<FerryStream*> streams;
  for (const c10::Stream stream : CopyStreams(tensor)) {
    if (stream.device() == device_) {
      streams.push_back(BorrowStream(stream));
    } else {
      stream.synchronize();
    }
  }
  return streams;
}

void TorchRuntime::AwaitCopies(const at::TensorBase& tensor) const {
  for (const c10::Stream stream : CopyStreams(tensor)) stream.synchronize();
}

void TorchRuntime::RecordCopy(const at::TensorBase& tensor) const {
  if (!IsPinned(tensor)) return;
  AddRecordedStream(tensor.storage().data_ptr(), CurrentTorchStream(device_));
}

TensorHandle TorchRuntime::WrapDevice(const at::TensorBase& tensor,
                                      FerryStream* stream, Use use) {
  if (!IsOnDevice(tensor)) {
    throw Error(FERRY_INVALID_ARGUMENT,
                "the tensor is on " + tensor.device().str() +
                    ", but the runtime is on " + device_.str() +
                    "; move it, or make a runtime for its device");
  }
  FerryTensorInfo info = Describe(tensor);
  info.space = FERRY_DEVICE;
  // Ferry orders its own use before the release on `stream`, but PyTorch may
  // have allocated the storage on another.
  if (use == Use::kOnAnyStream) {
    RecordAllocation(tensor, FerryStreamNativeHandle(stream));
  }
  const FerryOwner owner = Own(tensor.storage());
  FerryTensor* wrapped = nullptr;
  Check(FerryTensorWrap(get(), &info, stream, &owner, &wrapped));
  return TensorHandle(wrapped);
}

TensorHandle TorchRuntime::WrapHost(const at::TensorBase& tensor,
                                    FerrySpace space) {
  if (!tensor.is_cpu()) {
    throw Error(FERRY_INVALID_ARGUMENT, "the tensor is on " +
                                            tensor.device().str() +
                                            ", but a CPU tensor is needed");
  }
  FerryTensorInfo info = Describe(tensor);
  info.space = space;
  const FerryOwner owner = Own(tensor.storage());
  FerryTensor* wrapped = nullptr;
  Check(FerryTensorWrap(get(), &info, nullptr, &owner, &wrapped));
  return TensorHandle(wrapped);
}

at::TensorBase TorchRuntime::ToTorch(const FerryTensor* tensor,
                                     std::optional<ScalarType> dtype) const {
  FerryTensorInfo info;
  FerryTensorDescribe(tensor, &info);
  const ScalarType type = dtype.value_or(ToTorchDType(info.layout.dtype));
  const FerryOwner* owner = FerryTensorOwner(tensor);
  if (owner == nullptr || owner->release != ReleaseStorage ||
      info.offset % c10::elementSize(type) != 0) {
    return Lend(tensor, type);
  }
  return MakeTensor(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(
                        static_cast<c10::StorageImpl*>(owner->context)),
                    type, info.layout, info.offset / c10::elementSize(type));
}

at::TensorBase TorchRuntime::Lend(const FerryTensor* tensor,
                                  ScalarType dtype) const {
  FerryTensorInfo info;
  FerryTensorDescribe(tensor, &info);
  void* data = static_cast<char*>(info.base) + info.offset;
  TensorHandle held(FerryTensorShare(tensor));
  c10::DataPtr lent;
  if (info.space == FERRY_PINNED && !device_.is_cpu()) {
    const std::weak_ptr<TorchRuntime> self =
        std::const_pointer_cast<TorchRuntime>(shared_from_this());
    lent = LendPinned(data, std::move(held), device_.type(),
                      std::bind_front(KeepForStream, self));
  } else {
    lent = {data, held.release(), ReturnLent,
            info.space == FERRY_DEVICE ? device_ : c10::Device(c10::kCPU)};
  }
  return MakeTensor({c10::Storage::use_byte_size_t(),
                     SpanOf(info, c10::elementSize(dtype)), std::move(lent)},
                    dtype, info.layout, 0);
}

}  // namespace ferry::pytorch
