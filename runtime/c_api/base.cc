#include "ferry/runtime/c_api/base.h"

#include <cstddef>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "ferry/runtime/c_api/handles.h"

FerryError* FerryErrorCreate(FerryCode code, const char* message) {
  return ferry::c_api::ToError(
      absl::Status(static_cast<absl::StatusCode>(code), message));
}

void FerryErrorDestroy(FerryError* error) { delete error; }

FerryCode FerryErrorCode(const FerryError* error) {
  return error == nullptr ? FERRY_OK : static_cast<FerryCode>(error->code);
}

const char* FerryErrorMessage(const FerryError* error) {
  return error == nullptr ? "" : error->message.c_str();
}

FerryError* FerryCheckAbi(int major, int minor) {
  if (major == FERRY_ABI_MAJOR && minor <= FERRY_ABI_MINOR) return nullptr;
  return ferry::c_api::ToError(absl::FailedPreconditionError(absl::StrCat(
      "the program was compiled for version ", major, ".", minor,
      " of Ferry's C ABI, but libferry.so has version ", FERRY_ABI_MAJOR, ".",
      FERRY_ABI_MINOR, "; compile it against this library's headers")));
}

const char* FerryStringData(const FerryString* string) {
  return string->text.c_str();
}

size_t FerryStringSize(const FerryString* string) {
  return string->text.size();
}

void FerryStringDestroy(FerryString* string) { delete string; }
