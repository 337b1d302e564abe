#ifndef FERRY_TOOLS_FERRYCTL_INSPECT_H_
#define FERRY_TOOLS_FERRYCTL_INSPECT_H_

#include "ferry/tools/ferryctl/command.h"

namespace ferry::ferryctl {

// Describes token files as the loader sees them.
Command InspectCommand();

}  // namespace ferry::ferryctl

#endif  // FERRY_TOOLS_FERRYCTL_INSPECT_H_
