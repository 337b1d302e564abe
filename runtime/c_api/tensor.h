// Ferry's C ABI: views of memory. See ferry::Tensor and ferry::Storage.

#ifndef FERRY_RUNTIME_C_API_TENSOR_H_
#define FERRY_RUNTIME_C_API_TENSOR_H_

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum FerryDType {
  FERRY_BYTES = 0,
  FERRY_BOOL = 1,
  FERRY_UINT8 = 2,
  FERRY_INT8 = 3,
  FERRY_UINT16 = 4,
  FERRY_INT16 = 5,
  FERRY_UINT32 = 6,
  FERRY_INT32 = 7,
  FERRY_UINT64 = 8,
  FERRY_INT64 = 9,
  FERRY_FLOAT8_E4M3 = 10,
  FERRY_FLOAT8_E5M2 = 11,
  FERRY_FLOAT16 = 12,
  FERRY_BFLOAT16 = 13,
  FERRY_FLOAT32 = 14,
  FERRY_FLOAT64 = 15,
  FERRY_COMPLEX64 = 16,
  FERRY_COMPLEX128 = 17,
} FerryDType;

typedef enum FerrySpace {
  FERRY_DEVICE = 0,
  FERRY_PINNED = 1,
  FERRY_PAGEABLE = 2,
} FerrySpace;

// How elements lie in memory.
typedef struct FerryLayout {
  FerryDType dtype;
  size_t rank;
  const int64_t* shape;
  const int64_t* strides;  // In elements. Null: row-major and dense.
} FerryLayout;

// A storage, and a view of it.
typedef struct FerryTensorInfo {
  void* base;
  size_t size;
  FerrySpace space;
  size_t offset;  // Of the first element from `base`, in bytes.
  FerryLayout layout;
} FerryTensorInfo;

// Keeps its storage alive. Immutable.
typedef struct FerryTensor FerryTensor;

// Adopts the caller's memory. Device memory is freed or reused in the order of
// `stream`, which is null for host memory. Ferry releases `owner` when it is
// done with the memory, or at once if the call fails. With a null `owner` the
// caller keeps the memory for as long as Ferry may use it.
FerryError* FerryTensorWrap(FerryRuntime* runtime, const FerryTensorInfo* info,
                            FerryStream* stream, const FerryOwner* owner,
                            FerryTensor** out);

// Uninitialised memory. `stream` is null for host memory.
FerryError* FerryTensorAllocate(FerryRuntime* runtime, FerrySpace space,
                                const FerryLayout* layout, FerryStream* stream,
                                FerryTensor** out);

// Another view of the same storage; `offset` counts bytes from its start.
FerryError* FerryTensorView(const FerryTensor* tensor,
                            const FerryLayout* layout, size_t offset,
                            FerryTensor** out);

// Another handle on the same view.
FerryTensor* FerryTensorShare(const FerryTensor* tensor);

// Does not block, even with transfers in flight.
void FerryTensorDestroy(FerryTensor* tensor);

// The shape and strides are never null, and live as long as `tensor`.
void FerryTensorDescribe(const FerryTensor* tensor, FerryTensorInfo* out);

// The owner that came with the storage from FerryTensorWrap or from the
// runtime's FerryAllocator, or null. It lives as long as `tensor`.
const FerryOwner* FerryTensorOwner(const FerryTensor* tensor);

// Says that the caller has overwritten bytes that Ferry may have seen.
void FerryTensorMarkModified(const FerryTensor* tensor);

// Keeps the storage from being reused before `reader` is done with it.
void FerryTensorRecordStream(const FerryTensor* tensor, FerryStream* reader);

// Copies between tensors of one dtype and shape, in device or pinned memory, in
// the order of `stream`. See ferry::TransferEngine::Copy.
FerryError* FerryTensorCopy(FerryRuntime* runtime, const FerryTensor* dst,
                            const FerryTensor* src, FerryStream* stream);

// Copy between a tensor and its dense form in ordinary memory. Both block.
FerryError* FerryTensorCopyFromHost(FerryRuntime* runtime,
                                    const FerryTensor* dst, const void* src,
                                    size_t size, FerryStream* stream);
FerryError* FerryTensorCopyToHost(FerryRuntime* runtime, void* dst, size_t size,
                                  const FerryTensor* src, FerryStream* stream);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_TENSOR_H_
