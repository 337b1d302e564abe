#ifndef FERRY_RUNTIME_TORCH_TORCH_RUNTIME_H_
#define FERRY_RUNTIME_TORCH_TORCH_RUNTIME_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/torch/handle.h"

// ATen's headers are slow to compile, and most users of this one need none.
namespace at {
class TensorBase;
}  // namespace at
namespace c10 {
enum class ScalarType : int8_t;
class Stream;
}  // namespace c10

namespace ferry::pytorch {

class StorageIdentities;

// A dtype that Ferry lacks becomes the unsigned integer of its width.
FerryDType ToFerryDType(c10::ScalarType dtype);
c10::ScalarType ToTorchDType(FerryDType dtype);

// Whether the tensor's value is nothing but the bytes that its strides select.
// Not so for sparse, nested, quantized, conjugated, wrapper and streamed
// tensors.
bool IsPlain(const at::TensorBase& tensor);
bool IsPlainOrStreamed(const at::TensorBase& tensor);

// Whether it is a weight that is being streamed, or a view of one.
bool IsStreamed(const at::TensorBase& tensor);

bool IsContiguous(const at::TensorBase& tensor);

// Describes a plain tensor. The result lives as long as the tensor is
// unchanged. CPU memory is reported as pageable.
FerryTensorInfo Describe(const at::TensorBase& tensor);

// If a plain tensor lies in memory that Ferry has lent to PyTorch, the same
// view of Ferry's own storage. Otherwise null.
TensorHandle Lender(const at::TensorBase& tensor);

// Keeps PyTorch from reusing a device tensor's memory before the work that the
// stream has been given by then is done.
void RecordAllocation(const at::TensorBase& tensor, void* native_stream);

// A Ferry runtime that takes its device memory from PyTorch's allocator and
// follows PyTorch's streams. Thread-safe. Nothing here involves Python.
class TorchRuntime : public std::enable_shared_from_this<TorchRuntime> {
 public:
  // `config` is a ferry.RuntimeConfig as text, JSON or binary, and may be
  // empty. A CUDA `device` with no index is the current one. On the CPU the
  // back end is `host`, and CPU tensors count as the device's. Both calls block
  // while they pin what the config asks for, and throw Error.
  static std::shared_ptr<TorchRuntime> Create(const std::string& config,
                                              c10::Device device);
  static std::shared_ptr<TorchRuntime> CreateFromFile(const std::string& path,
                                                      c10::Device device);

  ~TorchRuntime();

  // For the calls of the C ABI, such as FerryRuntimeSummary.
  FerryRuntime* get() const { return runtime_.get(); }

  // The rest serves Ferry's own hooks and bindings, and may change.

  // The CPU, or a numbered device.
  c10::Device device() const { return device_; }
  std::optional<int> cuda_device() const;

  // One numbering for all policies, since several objects may stand for one.
  StorageIdentities& identities() const { return *identities_; }

  // The stream that is PyTorch's current one on this thread, and the one with a
  // given cudaStream_t. Both live as long as this object.
  FerryStream* CurrentStream();
  FerryStream* BorrowStream(void* native_handle);

  // The same for one of PyTorch's streams on this device.
  FerryStream* BorrowStream(c10::Stream stream);

  bool IsOnDevice(const at::TensorBase& tensor) const;

  // Whether `tensor` is a CPU tensor in pinned memory. Never so on the CPU.
  bool IsPinned(const at::TensorBase& tensor) const;

  // The streams on which a non_blocking copy to or from a CPU tensor may still
  // be running. Blocks for such copies on other devices.
  std::vector<FerryStream*> StreamsUsing(const at::TensorBase& tensor);

  // Blocks until those streams have done what they have been given.
  void AwaitCopies(const at::TensorBase& tensor) const;

  // Says that Ferry has queued a copy to or from a pinned tensor in the order
  // of the current stream, as PyTorch does of its own copies.
  void RecordCopy(const at::TensorBase& tensor) const;

  enum class Use {
    // Ferry's own streams may use the tensor, so PyTorch's allocator is told.
    kOnAnyStream,
    // It is used on `stream` alone, as by one of PyTorch's own operators.
    kOnThisStream,
  };

  // A view of a plain tensor on the device, whose storage it keeps alive.
  TensorHandle WrapDevice(const at::TensorBase& tensor, FerryStream* stream,
                          Use use = Use::kOnAnyStream);

  // The same for a plain CPU tensor, as FERRY_PINNED or FERRY_PAGEABLE.
  TensorHandle WrapHost(const at::TensorBase& tensor, FerrySpace space);

  // A tensor over the same bytes. Memory that came from PyTorch comes back on
  // its own c10::Storage, so record_stream works; other memory is kept alive
  // through a handle. `dtype` overrides the tensor's, at the same width. Pinned
  // memory is not reused while a non_blocking copy of the result is running.
  at::TensorBase ToTorch(const FerryTensor* tensor,
                         std::optional<c10::ScalarType> dtype = {}) const;

  // The same, but always on a new storage of just the bytes that it touches.
  at::TensorBase Lend(const FerryTensor* tensor, c10::ScalarType dtype) const;

 private:
  explicit TorchRuntime(c10::Device device);

  // `create` is a FerryRuntimeCreate call with its config bound.
  template <typename Call>
  static std::shared_ptr<TorchRuntime> Start(c10::Device device, Call create);

  std::vector<c10::Stream> CopyStreams(const at::TensorBase& tensor) const;

  const c10::Device device_;
  const std::unique_ptr<StorageIdentities> identities_;
  Handle<FerryRuntime, FerryRuntimeDestroy> runtime_;
  std::mutex mutex_;
  std::unordered_map<void*, Handle<FerryStream, FerryStreamDestroy>> streams_;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_TORCH_RUNTIME_H_
