#ifndef FERRY_TOOLS_FERRYCTL_TRACE_FILE_H_
#define FERRY_TOOLS_FERRYCTL_TRACE_FILE_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ferry::ferryctl {

// The device's spans and the levels of a trace that a runtime wrote. Times are
// in nanoseconds, and every vector is in their order.
struct Trace {
  struct Span {
    std::string name;
    double start = 0;
    double duration = 0;
    double bytes = 0;
  };
  struct Sample {
    double time = 0;
    double bytes = 0;
  };

  std::map<std::string, std::vector<Span>> tracks;
  std::map<std::string, std::vector<Sample>> levels;
  uint64_t dropped_events = 0;
};

absl::StatusOr<Trace> ParseTrace(absl::string_view content,
                                 absl::string_view source);

}  // namespace ferry::ferryctl

#endif  // FERRY_TOOLS_FERRYCTL_TRACE_FILE_H_
