#include "ferry/tools/ferryctl/check.h"

#include <algorithm>
#include <cstddef>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/host_limits.h"
#include "ferry/runtime/config.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/proto/config.pb.h"

namespace ferry::ferryctl {
namespace {

// The memory is described in comments, so that the output is a config too.
void AppendRow(absl::string_view what, absl::string_view amount,
               std::string& out) {
  absl::StrAppendFormat(&out, "#   %-22s %s\n", what, amount);
}

std::string UpTo(size_t limit) {
  return limit == kUnlimited ? "no limit" : "up to " + FormatBytes(limit);
}

void AppendDeviceMemory(const RuntimeOptions& options,
                        const StartupMemory& startup, std::string& out) {
  out += "# Device memory\n";
  AppendRow("buffers", FormatBytes(startup.buffers.device_bytes), out);
  AppendRow("saved tensors", UpTo(options.saved_tensors.device_budget), out);
  AppendRow("each weight streamer", UpTo(options.residency.device_budget), out);
  if (startup.slot > 0) {
    AppendRow("each batch", UpTo(startup.slot), out);
  }
}

void AppendHostMemory(const RuntimeOptions& options,
                      const StartupMemory& startup, std::string& out) {
  const PinnedPool::Options& pool = options.engine.pinned_pool;
  const size_t limit = pool.limit.value_or(DefaultPinnedLimit());
  const size_t at_start =
      std::max(pool.reserve, startup.staging + startup.buffers.pinned_bytes);
  out += "# Pinned host memory\n";
  AppendRow("loader",
            startup.slot == 0
                ? absl::StrCat(options.staging.slots,
                               " slots, sized by the trainer's fields")
                : absl::StrCat(FormatBytes(startup.staging), " (",
                               options.staging.slots, " slots of ",
                               FormatBytes(startup.slot), ")"),
            out);
  AppendRow("buffers", FormatBytes(startup.buffers.pinned_bytes), out);
  AppendRow("at start-up", FormatBytes(at_start), out);
  AppendRow("in all",
            absl::StrCat(UpTo(limit), pool.limit.has_value()
                                          ? ""
                                          : " (the default on this machine)"),
            out);
  if (!options.trace.path.empty()) {
    out += "# Other host memory\n";
    AppendRow("trace", UpTo(options.trace.buffer_size), out);
  }
  // The run may be meant for another machine, so these are not errors.
  if (at_start > limit) {
    out +=
        "# Warning: start-up needs more than this machine's default limit; set "
        "pinned_pool.limit.\n";
  }
  if (limit != kUnlimited && limit > HostMemoryLimit()) {
    absl::StrAppend(&out,
                    "# Warning: pinned_pool.limit exceeds this machine's ",
                    FormatBytes(HostMemoryLimit()), " of memory.\n");
  }
}

absl::Status Check(const Arguments& arguments, std::string& out) {
  const std::string& path = arguments.operands[0];
  FERRY_ASSIGN_OR_RETURN(const RuntimeOptions options,
                         LoadConfig(path == "-" ? "/dev/stdin" : path));
  FERRY_ASSIGN_OR_RETURN(const StartupMemory startup, MeasureStartup(options));
  RuntimeConfig config = ConfigFromOptions(options);
  if (!config.pinned_pool().has_limit()) {
    config.mutable_pinned_pool()->set_limit(
        FormatBytesExactly(RoundDown(DefaultPinnedLimit(), kMiB)));
  }
  absl::StrAppend(&out, internal::MessageToText(config), "\n");
  AppendDeviceMemory(options, startup, out);
  AppendHostMemory(options, startup, out);
  return absl::OkStatus();
}

}  // namespace

Command CheckCommand() {
  return {
      .name = "check",
      .summary = "Prints the config in effect and the memory it will take.",
      .operands = "FILE",
      .details =
          "FILE is a ferry.RuntimeConfig as text proto, JSON or binary proto; "
          "- is standard\ninput. The output is a config too, with every "
          "default written out. A mistake is\nreported with its line, its "
          "field and a remedy, and the exit status is 1.",
      .run = Check,
  };
}

}  // namespace ferry::ferryctl
