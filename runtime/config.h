// Reads a ferry.RuntimeConfig. All calls are thread-safe and need no device.
// An error names the file, the line where it is known, the field and a remedy.

#ifndef FERRY_RUNTIME_CONFIG_H_
#define FERRY_RUNTIME_CONFIG_H_

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/runtime/options.h"  // IWYU pragma: export

namespace ferry {

class RuntimeConfig;  // In ferry/runtime/proto/config.pb.h.

inline constexpr size_t kMaxConfigBytes = kMiB;

// `config` is text proto, JSON or binary proto, and may be empty. Errors call
// it `source`.
absl::StatusOr<RuntimeOptions> ParseConfig(absl::string_view config,
                                           absl::string_view source = "config");

// The same for a file, whatever its extension.
absl::StatusOr<RuntimeOptions> LoadConfig(const std::string& path);

// The same for a message that the caller has parsed or built.
absl::StatusOr<RuntimeOptions> OptionsFromConfig(const RuntimeConfig& config);

// The config that stands for `options`, with the defaults written out, except
// for the pinned limit's, which depends on the machine. Bytes of a name or a
// path that are not UTF-8 become U+FFFD, as a proto cannot hold them.
RuntimeConfig ConfigFromOptions(const RuntimeOptions& options);

// What a runtime allocates as it starts, in bytes.
struct StartupMemory {
  size_t slot = 0;     // One of the staging's slots.
  size_t staging = 0;  // All of them, pinned.
  BufferRegistry::Footprint buffers;
};
absl::StatusOr<StartupMemory> MeasureStartup(const RuntimeOptions& options);

}  // namespace ferry

#endif  // FERRY_RUNTIME_CONFIG_H_
