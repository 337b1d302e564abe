// What each fuzz target defines, and the checks that they share.
// See docs/fuzzing.md.

#ifndef FERRY_TESTS_FUZZ_TARGET_H_
#define FERRY_TESTS_FUZZ_TARGET_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ferry::fuzz {

// Whether the parser accepted the input, or an error if it broke a promise.
using Verdict = absl::StatusOr<bool>;

// Defined by the target.
Verdict Try(absl::string_view input);

// Defined by the target: inputs that Try accepts, to start mutating from.
std::vector<std::string> ValidInputs();

// The verdict on a refusal. Its message will reach terminals and Python, so it
// must be short, valid UTF-8, and free of the input's control characters.
Verdict Refused(const absl::Status& error);

}  // namespace ferry::fuzz

// Returns an error from the enclosing function unless the condition holds.
#define FERRY_PROMISE(...)                                     \
  do {                                                         \
    if (!(__VA_ARGS__)) {                                      \
      return ::absl::InternalError("not true: " #__VA_ARGS__); \
    }                                                          \
  } while (false)

#endif  // FERRY_TESTS_FUZZ_TARGET_H_
