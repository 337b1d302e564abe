#ifndef FERRY_TOOLS_TRAINER_FLAGS_H_
#define FERRY_TOOLS_TRAINER_FLAGS_H_

#include <string>

#include "absl/status/statusor.h"
#include "ferry/tools/trainer/data.h"
#include "ferry/tools/trainer/train.h"

namespace ferry::trainer {

struct Flags {
  DataOptions data;
  // Its vocabulary is for the caller to take from the data.
  TrainOptions train;
  std::string config;
  std::string device;
  std::string report;
};

// Ends the program after --help, and at a flag that it cannot read.
absl::StatusOr<Flags> ParseFlags(int argc, char** argv);

}  // namespace ferry::trainer

#endif  // FERRY_TOOLS_TRAINER_FLAGS_H_
