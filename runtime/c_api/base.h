// Ferry's C ABI: version, errors and returned text.
//
// Conventions of every header in this folder:
// - A call that can fail returns a FerryError*, null on success. On failure it
//   leaves its outputs and its objects as they were.
// - A handle that a call puts in an output belongs to the caller, who passes it
//   to its Destroy function. Those accept null, in any order, on any thread.
// - Pointers are not null unless a comment allows it, and are not kept after
//   the call unless a comment says so.
// - A struct that is defined here never gains a field. A later option comes
//   with a new function.
// - Blocking, ordering, thread safety and graph capture are as for the C++
//   class that a header names.

#ifndef FERRY_RUNTIME_C_API_BASE_H_
#define FERRY_RUNTIME_C_API_BASE_H_

// NOLINTBEGIN(modernize-deprecated-headers): this is C.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
// NOLINTEND(modernize-deprecated-headers)

#ifdef __cplusplus
extern "C" {
#endif

// The major version changes when a declaration does, and the minor one when
// declarations are added.
#define FERRY_ABI_MAJOR 1
#define FERRY_ABI_MINOR 1

// Timeouts are in nanoseconds. This one, like any negative one, sets no limit
// of the call's own.
#define FERRY_NO_TIMEOUT (-1)

// The numbers are those of absl::StatusCode.
typedef enum FerryCode {
  FERRY_OK = 0,
  FERRY_CANCELLED = 1,
  FERRY_UNKNOWN = 2,
  FERRY_INVALID_ARGUMENT = 3,
  FERRY_DEADLINE_EXCEEDED = 4,
  FERRY_NOT_FOUND = 5,
  FERRY_ALREADY_EXISTS = 6,
  FERRY_PERMISSION_DENIED = 7,
  FERRY_RESOURCE_EXHAUSTED = 8,
  FERRY_FAILED_PRECONDITION = 9,
  FERRY_ABORTED = 10,
  FERRY_OUT_OF_RANGE = 11,
  FERRY_UNIMPLEMENTED = 12,
  FERRY_INTERNAL = 13,
  FERRY_UNAVAILABLE = 14,
  FERRY_DATA_LOSS = 15,
} FerryCode;

typedef struct FerryError FerryError;

// For callbacks, which hand the error over to Ferry. FERRY_OK gives null.
FerryError* FerryErrorCreate(FerryCode code, const char* message);
void FerryErrorDestroy(FerryError* error);

// FERRY_OK and "" for null. The message lives as long as the error.
FerryCode FerryErrorCode(const FerryError* error);
const char* FerryErrorMessage(const FerryError* error);

// Fails unless this library serves a program compiled for that version. Call it
// first, with FERRY_ABI_MAJOR and FERRY_ABI_MINOR.
FerryError* FerryCheckAbi(int major, int minor);

// Text or bytes that a call returns. A zero byte follows them.
typedef struct FerryString FerryString;

const char* FerryStringData(const FerryString* string);
size_t FerryStringSize(const FerryString* string);
void FerryStringDestroy(FerryString* string);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // FERRY_RUNTIME_C_API_BASE_H_
