// A trainer whose own config message embeds Ferry's.

#include <cstdint>
#include <cstdio>
#include <vector>

#include "absl/status/status.h"
#include "ferry/examples/trainer_config/trainer.pb.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/runtime/proto/config.pb.h"
#include "ferry/runtime/runtime.h"
#include "google/protobuf/text_format.h"

namespace {

constexpr char kConfig[] = R"pb(
  steps: 10
  batch_tokens: 1024
  runtime {
    pinned_pool { limit: "64MiB" }
    loader { slots: 3 }
  }
)pb";

absl::Status Train() {
  example::TrainerConfig config;
  if (!google::protobuf::TextFormat::ParseFromString(kConfig, &config)) {
    return absl::InvalidArgumentError("the trainer's config cannot be read");
  }

  // The trainer fills in what follows from its own settings.
  ferry::LoaderConfig::Field& field =
      *config.mutable_runtime()->mutable_loader()->add_fields();
  field.set_name("tokens");
  field.set_dtype("int32");
  field.set_max_elements(config.batch_tokens());

  FERRY_ASSIGN_OR_RETURN(auto runtime,
                         ferry::Runtime::Create(config.runtime()));
  FERRY_ASSIGN_OR_RETURN(auto stream, runtime->device().CreateStream());
  FERRY_ASSIGN_OR_RETURN(ferry::PinnedStaging * staging, runtime->staging());
  for (int step = 0; step < config.steps(); ++step) {
    const std::vector<int32_t> tokens(config.batch_tokens(), step);
    FERRY_ASSIGN_OR_RETURN(
        const ferry::Batch batch,
        staging->Upload({ferry::HostField::Of("tokens", tokens)}, *stream));
    // The trainer's forward and backward passes would go on here.
  }
  std::puts(runtime->Summary().c_str());
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Train();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
