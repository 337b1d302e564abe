// Reads shuffled batches from token files, saves a cursor and resumes from it.
// Usage: resume FILE_OR_GLOB

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <string>

#include "absl/status/status.h"
#include "ferry/loader/token_loader.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/open.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/runtime/cursor.h"

namespace {

absl::Status Run(const char* files) {
  FERRY_ASSIGN_OR_RETURN(auto device, ferry::OpenDevice("auto"));
  FERRY_ASSIGN_OR_RETURN(auto engine, ferry::TransferEngine::Create(device));
  FERRY_ASSIGN_OR_RETURN(auto stream, device->CreateStream());

  FERRY_ASSIGN_OR_RETURN(auto source, ferry::TokenSource::Open(files));
  FERRY_ASSIGN_OR_RETURN(auto staging,
                         ferry::PinnedStaging::Create(
                             *engine, {.fields = ferry::TokenFields(256)}));
  ferry::TokenLoader::Options options = {
      .batch_size = {.tokens = 256, .sequence_length = 64},
      .plan = {.rank = 0, .world_size = 1, .shuffle_seed = 42}};
  FERRY_ASSIGN_OR_RETURN(auto loader,
                         ferry::TokenLoader::Create(*staging, source, options));
  for (int step = 0; step < 10; ++step) {
    FERRY_ASSIGN_OR_RETURN(const auto batch, loader->Next(*stream));
    // batch.device[0] holds the inputs, and batch.device[1] the targets.
    std::printf("step %d: %s\n", step,
                batch.device[0].layout().ToString().c_str());
  }
  const std::string checkpoint = ferry::SerializeCursor(loader->cursor());

  FERRY_ASSIGN_OR_RETURN(options.resume, ferry::ParseCursor(checkpoint));
  FERRY_ASSIGN_OR_RETURN(auto resumed,
                         ferry::TokenLoader::Create(*staging, source, options));

  FERRY_ASSIGN_OR_RETURN(const auto expected, loader->Next(*stream));
  FERRY_ASSIGN_OR_RETURN(const auto actual, resumed->Next(*stream));
  const int32_t* inputs = expected.host[0].data<int32_t>();
  return std::equal(inputs, inputs + 256, actual.host[0].data<int32_t>())
             ? absl::OkStatus()
             : absl::DataLossError("the resumed batch differs");
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 2 ? Run(argv[1])
                : absl::InvalidArgumentError("usage: resume FILE_OR_GLOB");
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
