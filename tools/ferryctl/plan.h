#ifndef FERRY_TOOLS_FERRYCTL_PLAN_H_
#define FERRY_TOOLS_FERRYCTL_PLAN_H_

#include "ferry/tools/ferryctl/command.h"

namespace ferry::ferryctl {

// `ferryctl plan`: step time against budget, from a recorded profile.
Command PlanCommand();

}  // namespace ferry::ferryctl

#endif  // FERRY_TOOLS_FERRYCTL_PLAN_H_
