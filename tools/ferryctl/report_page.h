#ifndef FERRY_TOOLS_FERRYCTL_REPORT_PAGE_H_
#define FERRY_TOOLS_FERRYCTL_REPORT_PAGE_H_

#include <optional>
#include <string>

#include "ferry/tools/ferryctl/trace_file.h"

namespace ferry {

class RuntimeStats;

namespace ferryctl {

// One HTML page with no script, which loads nothing else.
std::string ReportPage(const RuntimeStats& stats,
                       const std::optional<Trace>& trace);

}  // namespace ferryctl
}  // namespace ferry

#endif  // FERRY_TOOLS_FERRYCTL_REPORT_PAGE_H_
