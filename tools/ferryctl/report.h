#ifndef FERRY_TOOLS_FERRYCTL_REPORT_H_
#define FERRY_TOOLS_FERRYCTL_REPORT_H_

#include "ferry/tools/ferryctl/command.h"

namespace ferry::ferryctl {

// `ferryctl report`: a run's statistics and trace as one HTML page.
Command ReportCommand();

}  // namespace ferry::ferryctl

#endif  // FERRY_TOOLS_FERRYCTL_REPORT_H_
