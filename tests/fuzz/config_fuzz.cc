#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/runtime/config.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/proto/config.pb.h"
#include "ferry/tests/fuzz/target.h"
#include "google/protobuf/util/json_util.h"

namespace ferry::fuzz {
namespace {

constexpr absl::string_view kText = R"(# Every section.
pinned_pool { limit: "8GiB" reserve: '1.5 gb' }
loader { slots: 3 prefetch: 2
  fields { name: "inputs" dtype: "int32" max_elements: 0x1000 } }
readback: < lag: 2, timeout: "30s" >
saved_tensors { device_budget: "2g"; min_size: "1" "MiB" compression: LOSSLESS
  rules: [{ tag: "attn\303\251" placement: KEEP }] verify_recompute: true }
buffers { buffer { name: "grads" dtype: "bf16" numel: 1000 space: PINNED
  alignment: 64 track_usage: true ring_size: 2 } }
residency { device_budget: "unlimited" }
trace { path: "t.json" buffer_size: "4MiB" nvtx: false profile_path: "p.pb" }
transfer { piece_size: "16MiB" express_limit: "4MiB" }
)";

// The ways to write a config down: text, JSON and binary.
std::vector<std::string> Forms(const RuntimeConfig& config) {
  std::string json;
  const absl::Status status =
      google::protobuf::util::MessageToJsonString(config, &json);
  return {internal::MessageToText(config),
          status.ok() ? json : status.ToString(), config.SerializeAsString()};
}

}  // namespace

std::vector<std::string> ValidInputs() {
  std::vector<std::string> inputs =
      Forms(ConfigFromOptions(ParseConfig(kText).value()));
  inputs.emplace_back(kText);
  inputs.emplace_back(
      "\xef\xbb\xbf{\"savedTensors\": {\"minSize\": 4096}}\r\n");
  std::string utf16 = "\xff\xfe";
  for (const char c : absl::string_view("loader { slots: 2 }\r\n")) {
    utf16 += {c, 0};
  }
  inputs.push_back(utf16);
  return inputs;
}

Verdict Try(absl::string_view input) {
  const absl::StatusOr<RuntimeOptions> options = ParseConfig(input);
  if (!options.ok()) return Refused(options.status());
  // The config in effect, as ferryctl prints it, means the same when read back.
  const RuntimeConfig config = ConfigFromOptions(*options);
  for (const std::string& form : Forms(config)) {
    FERRY_ASSIGN_OR_RETURN(const RuntimeOptions again, ParseConfig(form));
    FERRY_PROMISE(ConfigFromOptions(again).SerializeAsString() ==
                  config.SerializeAsString());
  }
  const absl::StatusOr<StartupMemory> memory = MeasureStartup(*options);
  return memory.ok() ? true : Refused(memory.status());
}

}  // namespace ferry::fuzz
