#ifndef FERRY_TOOLS_TRAINER_FLAGS_H_
#define FERRY_TOOLS_TRAINER_FLAGS_H_

#include <string>

#include "absl/status/statusor.h"
#include "ferry/tools/trainer/data.h"
#include "ferry/tools/trainer/train.h"

namespace ferry::trainer {

struct Flags {
  DataOptions data;
  // The caller must set the model's vocabulary size from the data.
  TrainOptions train;
  std::string config;
  std::string device;
  std::string report;
};

// Exits the program after --help, or if a flag cannot be parsed.
absl::StatusOr<Flags> ParseFlags(int argc, char** argv);

}  // namespace ferry::trainer

#endif  // FERRY_TOOLS_TRAINER_FLAGS_H_
