// What the C ABI's shared handles are, and how results cross it. Private.

#ifndef FERRY_RUNTIME_C_API_HANDLES_H_
#define FERRY_RUNTIME_C_API_HANDLES_H_

#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/device/stream.h"
#include "ferry/memory/tensor.h"
#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/tensor.h"

namespace ferry {
class Runtime;
}  // namespace ferry

struct FerryError {
  absl::StatusCode code;
  std::string message;
};

struct FerryString {
  std::string text;
};

struct FerryRuntime {
  std::shared_ptr<ferry::Runtime> runtime;
};

struct FerryStream {
  std::shared_ptr<ferry::Stream> stream;
};

struct FerryTensor {
  ferry::Tensor tensor;
};

namespace ferry::c_api {

// Null if `status` is OK.
inline FerryError* ToError(const absl::Status& status) {
  if (status.ok()) return nullptr;
  return new FerryError{status.code(), std::string(status.message())};
}

// Takes over an error that a callback returned.
absl::Status ToStatus(FerryError* error);

// Puts a result in a new handle, whose first member it becomes, or returns its
// error.
template <typename T, typename Handle>
FerryError* ToHandle(absl::StatusOr<T> result, Handle** out) {
  if (!result.ok()) return ToError(result.status());
  *out = new Handle{*std::move(result)};
  return nullptr;
}

absl::StatusOr<DType> ToDType(FerryDType dtype);
absl::StatusOr<MemorySpace> ToMemorySpace(FerrySpace space);
absl::StatusOr<Layout> ToLayout(const FerryLayout& layout);

// Releases a FerryOwner when it is destroyed.
class ForeignOwner final : public StorageOwner {
 public:
  explicit ForeignOwner(const FerryOwner& owner) : owner_(owner) {}
  ~ForeignOwner() override {
    if (owner_.release != nullptr) owner_.release(owner_.context);
  }
  ForeignOwner(const ForeignOwner&) = delete;
  ForeignOwner& operator=(const ForeignOwner&) = delete;

  bool HeldElsewhere() const override {
    return owner_.held_elsewhere != nullptr &&
           owner_.held_elsewhere(owner_.context);
  }

  const FerryOwner& get() const { return owner_; }

 private:
  FerryOwner owner_;
};

}  // namespace ferry::c_api

// Like FERRY_ASSIGN_OR_RETURN, in a function that returns a FerryError*.
#define FERRY_C_ASSIGN_OR_RETURN(lhs, ...) \
  FERRY_C_ASSIGN_AT(__LINE__, lhs, __VA_ARGS__)
#define FERRY_C_ASSIGN_AT(line, lhs, ...) \
  FERRY_C_ASSIGN_NAMED(line, lhs, __VA_ARGS__)
#define FERRY_C_ASSIGN_NAMED(line, lhs, ...)                      \
  auto ferry_result_##line = (__VA_ARGS__);                       \
  if (!ferry_result_##line.ok()) [[unlikely]] {                   \
    return ::ferry::c_api::ToError(ferry_result_##line.status()); \
  }                                                               \
  lhs = *std::move(ferry_result_##line)

#endif  // FERRY_RUNTIME_C_API_HANDLES_H_
