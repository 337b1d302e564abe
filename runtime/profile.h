// A step's profile to and from a ferry.RuntimeProfile.

#ifndef FERRY_RUNTIME_PROFILE_H_
#define FERRY_RUNTIME_PROFILE_H_

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/autograd_hooks/step_profile.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/runtime/options.h"

namespace ferry::internal {

// Room for StepProfile::kMaxEvents.
inline constexpr size_t kMaxProfileBytes = 256 * kMiB;

struct Recording {
  StepProfile step;
  std::string device;
  RuntimeOptions options;
};

// Binary proto.
std::string SerializeProfile(const Recording& recording);

// Reads binary, text or JSON, and checks all of it.
absl::StatusOr<Recording> ParseProfile(absl::string_view content,
                                       absl::string_view source);

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_PROFILE_H_
