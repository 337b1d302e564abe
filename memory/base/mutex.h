#ifndef FERRY_MEMORY_BASE_MUTEX_H_
#define FERRY_MEMORY_BASE_MUTEX_H_

#include "absl/base/thread_annotations.h"  // IWYU pragma: export
#include "absl/synchronization/mutex.h"    // IWYU pragma: export

namespace ferry::internal {

// Holds an absl::Mutex for a scope. absl::MutexLock has no constructor that
// every supported Abseil accepts: older releases take a pointer, and newer ones
// deprecate it for a reference.
using MutexLock = absl::MutexLockMaybe;

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_BASE_MUTEX_H_
