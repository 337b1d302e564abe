#ifndef FERRY_TOOLS_TRAINER_KERNELS_HOST_H_
#define FERRY_TOOLS_TRAINER_KERNELS_HOST_H_

#include "ferry/tools/trainer/kernels/kernels.h"

namespace ferry::trainer::kernels {

// Runs `kernel` now, on the calling thread, with Real as float.
void RunOnHost(const Kernel& kernel);

}  // namespace ferry::trainer::kernels

#endif  // FERRY_TOOLS_TRAINER_KERNELS_HOST_H_
