#ifndef FERRY_RUNTIME_TORCH_HANDLE_H_
#define FERRY_RUNTIME_TORCH_HANDLE_H_

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/host_time.h"
#include "ferry/runtime/c_api/tensor.h"

// Code in this folder runs inside PyTorch, so like PyTorch it reports failures
// by exceptions. They never cross the C ABI.
namespace ferry::pytorch {

class Error : public std::runtime_error {
 public:
  Error(FerryCode code, const std::string& message)
      : std::runtime_error(message), code_(code) {}

  FerryCode code() const { return code_; }

 private:
  FerryCode code_;
};

template <auto kDestroy>
struct Deleter {
  template <typename T>
  void operator()(T* handle) const {
    kDestroy(handle);
  }
};

// Owns a handle of the C ABI.
template <typename T, auto kDestroy>
using Handle = std::unique_ptr<T, Deleter<kDestroy>>;

using TensorHandle = Handle<FerryTensor, FerryTensorDestroy>;

// Throws `error` as an Error, unless it is null.
inline void Check(FerryError* error) {
  if (error == nullptr) return;
  const Handle<FerryError, FerryErrorDestroy> owner(error);
  throw Error(FerryErrorCode(error), FerryErrorMessage(error));
}

using HostScope = Handle<FerryHostScope, FerryHostScopeEnd>;

// Counts this thread's time as `work` for as long as the result lives.
[[nodiscard]] inline HostScope CountHostTime(FerryRuntime* runtime,
                                             FerryHostWork work) {
  FerryHostScope* scope = nullptr;
  Check(FerryHostScopeBegin(runtime, work, &scope));
  return HostScope(scope);
}

// The C ABI would take one for the end of the text.
inline void RequireNoZeroByte(std::string_view text) {
  const size_t zero = text.find('\0');
  if (zero == std::string_view::npos) return;
  throw Error(FERRY_INVALID_ARGUMENT,
              "a name or a path has a zero byte after \"" +
                  std::string(text.substr(0, zero)) + "\"; remove it");
}

inline const char* CString(const std::string& text) {
  RequireNoZeroByte(text);
  return text.c_str();
}

// Copies and destroys a string that a call returned.
inline std::string Take(FerryString* string) {
  const Handle<FerryString, FerryStringDestroy> owner(string);
  return {FerryStringData(string), FerryStringSize(string)};
}

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_HANDLE_H_
