#ifndef FERRY_RUNTIME_IO_FILES_H_
#define FERRY_RUNTIME_IO_FILES_H_

#include <cstddef>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ferry::internal {

// All of a file or pipe. Past `limit` bytes it refuses, saying that the file is
// too large for `what` ("a config").
absl::StatusOr<std::string> ReadFile(const std::string& path, size_t limit,
                                     absl::string_view what);

// Replaces the file in one step, so that no reader ever sees a part of it.
// Missing folders are made. Pipes and terminals are written directly.
absl::Status WriteFile(const std::string& path, absl::string_view content);

// Checks that WriteFile can be expected to succeed, and returns the path in a
// form that survives a change of the working directory.
absl::StatusOr<std::string> PrepareToWrite(const std::string& path);

// Whether writing `path` would replace `other`. Their folders exist.
bool WouldOverwrite(const std::string& path, const std::string& other);

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_IO_FILES_H_
