#include "ferry/runtime/c_api/tensor.h"

#include <cstddef>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/runtime.h"

namespace ferry::c_api {
namespace {

absl::Status CheckSpace(FerrySpace space, const FerryStream* stream) {
  FERRY_RETURN_IF_ERROR(ToMemorySpace(space).status());
  if (space == FERRY_DEVICE && stream == nullptr) {
    return absl::InvalidArgumentError(
        "device memory belongs to a stream, but none was given");
  }
  return absl::OkStatus();
}

absl::StatusOr<Storage> Wrap(Runtime& runtime, const FerryTensorInfo& info,
                             FerryStream* stream,
                             std::unique_ptr<StorageOwner> owner) {
  FERRY_RETURN_IF_ERROR(CheckSpace(info.space, stream));
  if (info.base == nullptr && info.size > 0) {
    return absl::InvalidArgumentError("the storage has a size but no address");
  }
  if (info.space == FERRY_DEVICE) {
    return Storage::WrapDevice(info.base, info.size, *stream->stream,
                               std::move(owner));
  }
  if (info.space == FERRY_PINNED) {
    return Storage::WrapPinned(info.base, info.size, runtime.device(),
                               std::move(owner));
  }
  return Storage::WrapPageable(info.base, info.size, std::move(owner));
}

absl::StatusOr<Storage> Allocate(TransferEngine& engine, FerrySpace space,
                                 size_t size, FerryStream* stream) {
  FERRY_RETURN_IF_ERROR(CheckSpace(space, stream));
  if (space == FERRY_DEVICE) {
    return engine.allocator().Allocate(size, *stream->stream);
  }
  if (space == FERRY_PINNED) return engine.pinned_pool().Allocate(size);
  return Storage::AllocatePageable(size);
}

}  // namespace
}  // namespace ferry::c_api

using ferry::Layout;
using ferry::Storage;
using ferry::Tensor;
using ferry::c_api::ForeignOwner;
using ferry::c_api::ToError;
using ferry::c_api::ToHandle;
using ferry::c_api::ToLayout;

FerryError* FerryTensorWrap(FerryRuntime* runtime, const FerryTensorInfo* info,
                            FerryStream* stream, const FerryOwner* owner,
                            FerryTensor** out) {
  FERRY_C_ASSIGN_OR_RETURN(
      Storage storage,
      ferry::c_api::Wrap(
          *runtime->runtime, *info, stream,
          owner == nullptr ? nullptr : std::make_unique<ForeignOwner>(*owner)));
  FERRY_C_ASSIGN_OR_RETURN(Layout layout, ToLayout(info->layout));
  return ToHandle(
      Tensor::View(std::move(storage), std::move(layout), info->offset), out);
}

FerryError* FerryTensorAllocate(FerryRuntime* runtime, FerrySpace space,
                                const FerryLayout* layout, FerryStream* stream,
                                FerryTensor** out) {
  FERRY_C_ASSIGN_OR_RETURN(Layout checked, ToLayout(*layout));
  FERRY_C_ASSIGN_OR_RETURN(
      Storage storage, ferry::c_api::Allocate(runtime->runtime->engine(), space,
                                              checked.span_bytes(), stream));
  return ToHandle(Tensor::View(std::move(storage), std::move(checked)), out);
}

FerryError* FerryTensorView(const FerryTensor* tensor,
                            const FerryLayout* layout, size_t offset,
                            FerryTensor** out) {
  FERRY_C_ASSIGN_OR_RETURN(Layout checked, ToLayout(*layout));
  return ToHandle(
      Tensor::View(tensor->tensor.storage(), std::move(checked), offset), out);
}

FerryTensor* FerryTensorShare(const FerryTensor* tensor) {
  return new FerryTensor(*tensor);
}

void FerryTensorDestroy(FerryTensor* tensor) { delete tensor; }

void FerryTensorDescribe(const FerryTensor* tensor, FerryTensorInfo* out) {
  const Tensor& view = tensor->tensor;
  *out = {
      .base = view.storage().data(),
      .size = view.storage().size(),
      .space = static_cast<FerrySpace>(view.space()),
      .offset = view.offset(),
      .layout = {static_cast<FerryDType>(view.dtype()), view.shape().size(),
                 view.shape().data(), view.strides().data()},
  };
}

const FerryOwner* FerryTensorOwner(const FerryTensor* tensor) {
  const auto* owner =
      dynamic_cast<const ForeignOwner*>(tensor->tensor.storage().owner());
  return owner == nullptr ? nullptr : &owner->get();
}

void FerryTensorMarkModified(const FerryTensor* tensor) {
  tensor->tensor.storage().MarkModified();
}

void FerryTensorRecordStream(const FerryTensor* tensor, FerryStream* reader) {
  tensor->tensor.storage().RecordStream(*reader->stream);
}

FerryError* FerryTensorCopy(FerryRuntime* runtime, const FerryTensor* dst,
                            const FerryTensor* src, FerryStream* stream) {
  return ToError(runtime->runtime->engine()
                     .Copy(dst->tensor, src->tensor, *stream->stream)
                     .status());
}

FerryError* FerryTensorCopyFromHost(FerryRuntime* runtime,
                                    const FerryTensor* dst, const void* src,
                                    size_t size, FerryStream* stream) {
  return ToError(runtime->runtime->engine().CopyFromHost(dst->tensor, src, size,
                                                         *stream->stream));
}

FerryError* FerryTensorCopyToHost(FerryRuntime* runtime, void* dst, size_t size,
                                  const FerryTensor* src, FerryStream* stream) {
  return ToError(runtime->runtime->engine().CopyToHost(dst, size, src->tensor,
                                                       *stream->stream));
}
