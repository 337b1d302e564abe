#ifndef FERRY_TOOLS_FERRYCTL_CHECK_H_
#define FERRY_TOOLS_FERRYCTL_CHECK_H_

#include "ferry/tools/ferryctl/command.h"

namespace ferry::ferryctl {

// `ferryctl check`: the config in effect, and the memory that it will take.
Command CheckCommand();

}  // namespace ferry::ferryctl

#endif  // FERRY_TOOLS_FERRYCTL_CHECK_H_
