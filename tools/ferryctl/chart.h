// Charts as SVG, to stand alone or inside a page. Every text is escaped here.

#ifndef FERRY_TOOLS_FERRYCTL_CHART_H_
#define FERRY_TOOLS_FERRYCTL_CHART_H_

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace ferry::ferryctl {

// Any bytes as the text of an HTML or XML element or attribute.
std::string EscapeMarkup(absl::string_view text);

struct Axis {
  std::string title;
  double min = 0;
  double max = 1;
};

struct Point {
  double x = 0;
  double y = 0;
};

struct Series {
  std::string name;
  std::vector<Point> points;
  size_t color = 0;  // Equal numbers give equal colours.
  bool dashed = false;
};

// Lines, with a legend. The y axis is extended to a round number.
std::string LineChart(absl::string_view title, const Axis& x, Axis y,
                      const std::vector<Series>& series);

struct Lane {
  std::string name;
  // For each of any number of equal parts of the axis, its busy share.
  std::vector<double> busy;
  bool is_alarm = false;
};

// A row for each lane, shaded where it is busy.
std::string LaneChart(absl::string_view title, const Axis& x,
                      const std::vector<Lane>& lanes);

// The unit in which a quantity reads well.
struct Unit {
  absl::string_view name;
  double size = 1;
};
Unit ByteUnit(double bytes);
Unit TimeUnit(double nanos);

}  // namespace ferry::ferryctl

#endif  // FERRY_TOOLS_FERRYCTL_CHART_H_
