#ifndef FERRY_TOOLS_FERRYCTL_TRACE_CHARTS_H_
#define FERRY_TOOLS_FERRYCTL_TRACE_CHARTS_H_

#include <optional>
#include <string>

#include "ferry/tools/ferryctl/trace_file.h"

namespace ferry::ferryctl {

// A stretch of a trace, in nanoseconds.
struct Window {
  double length() const { return end - begin; }

  double begin = 0;
  double end = 0;
};

// From the first event to the last. Nothing if no time passes.
std::optional<Window> WholeTrace(const Trace& trace);

// A step of median length, from the later half of the trace. A step begins
// when saved tensors begin to take memory. A long pause at its end is left out.
// Nothing if there is no whole step.
std::optional<Window> TypicalStep(const Trace& trace);

// Each is an SVG element, or empty if the trace has nothing to show in it.
std::string MemoryChart(const Trace& trace, const Window& window);
std::string ActivityChart(const Trace& trace, const Window& window);

}  // namespace ferry::ferryctl

#endif  // FERRY_TOOLS_FERRYCTL_TRACE_CHARTS_H_
