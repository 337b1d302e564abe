#include "ferry/tools/ferryctl/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/string_view.h"
#include "ferry/runtime/io/message_io.h"

namespace ferry::ferryctl {
namespace {

// Both kinds of chart have the same margins, so that their axes line up.
constexpr double kWidth = 920;
constexpr double kLeft = 110;
constexpr double kRight = 720;
constexpr double kTop = 34;
constexpr double kBelow = 46;
constexpr double kPlotHeight = 200;
constexpr double kRowHeight = 22;

// Okabe and Ito's palette, which colour-blind readers can tell apart.
constexpr std::array<absl::string_view, 8> kColors = {
    "#0072b2", "#e69f00", "#009e73", "#cc79a7",
    "#56b4e9", "#d55e00", "#555555", "#b8a800"};
constexpr absl::string_view kAlarmColor = "#d55e00";

// 1, 2 or 5 times a power of ten, for about five ticks.
double TickStep(const Axis& axis) {
  const double rough = (axis.max - axis.min) / 6;
  const double power = std::pow(10.0, std::floor(std::log10(rough)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= rough) return factor * power;
  }
  return 10 * power;
}

std::vector<double> Ticks(const Axis& axis, double step) {
  std::vector<double> ticks;
  const double first = std::ceil(axis.min / step - 1e-9);
  for (int i = 0; i < 16 && (first + i) * step <= axis.max + step * 1e-9; ++i) {
    ticks.push_back((first + i) * step);
  }
  return ticks;
}

Axis NotEmpty(Axis axis) {
  if (!(axis.max > axis.min)) axis.max = axis.min + 1;
  return axis;
}

double Along(const Axis& axis, double value, double from, double to) {
  const double share = (value - axis.min) / (axis.max - axis.min);
  return from + (to - from) * std::clamp(share, 0.0, 1.0);
}

void AppendText(double x, double y, absl::string_view anchor,
                absl::string_view text, std::string& svg) {
  absl::StrAppendFormat(&svg,
                        "<text x='%.1f' y='%.1f' text-anchor='%s'>%s</text>\n",
                        x, y, anchor, EscapeMarkup(text));
}

void AppendRule(Point from, Point to, std::string& svg) {
  absl::StrAppendFormat(&svg,
                        "<path d='M%.1f %.1fL%.1f %.1f' stroke='#e3e6ea'/>\n",
                        from.x, from.y, to.x, to.y);
}

// Opens a chart whose plot ends at `bottom`, and draws its x axis.
std::string Frame(absl::string_view title, const Axis& x, double bottom) {
  std::string svg = absl::StrFormat(
      "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 %.0f %.0f' "
      "role='img' aria-label='%s' font-family='sans-serif' font-size='12' "
      "fill='#30363d'>\n<rect width='100%%' height='100%%' fill='#fff'/>\n"
      "<text x='%.0f' y='18' font-size='14' font-weight='bold'>%s</text>\n",
      kWidth, bottom + kBelow, EscapeMarkup(title), kLeft, EscapeMarkup(title));
  for (const double tick : Ticks(x, TickStep(x))) {
    const double at = Along(x, tick, kLeft, kRight);
    AppendRule({at, kTop}, {at, bottom + 4}, svg);
    AppendText(at, bottom + 18, "middle", absl::StrCat(tick), svg);
  }
  AppendText((kLeft + kRight) / 2, bottom + 36, "middle", x.title, svg);
  return svg;
}

}  // namespace

std::string EscapeMarkup(absl::string_view text) {
  std::string plain = internal::RepairUtf8(text);
  std::replace_if(plain.begin(), plain.end(), absl::ascii_iscntrl, ' ');
  return absl::StrReplaceAll(plain, {{"&", "&amp;"},
                                     {"<", "&lt;"},
                                     {">", "&gt;"},
                                     {"\"", "&quot;"},
                                     {"'", "&#39;"}});
}

std::string LineChart(absl::string_view title, const Axis& x, Axis y,
                      const std::vector<Series>& series) {
  const Axis across = NotEmpty(x);
  y = NotEmpty(y);
  const double step = TickStep(y);
  y.max = std::ceil(y.max / step - 1e-9) * step;
  const double bottom =
      kTop + std::max(kPlotHeight, kRowHeight * series.size());
  std::string svg = Frame(title, across, bottom);
  for (const double tick : Ticks(y, step)) {
    const double at = Along(y, tick, bottom, kTop);
    AppendRule({kLeft - 4, at}, {kRight, at}, svg);
    AppendText(kLeft - 8, at + 4, "end", absl::StrCat(tick), svg);
  }
  absl::StrAppendFormat(&svg, "<g transform='translate(52 %.0f) rotate(-90)'>",
                        (kTop + bottom) / 2);
  AppendText(0, 0, "middle", y.title, svg);
  svg += "</g>\n";
  for (size_t i = 0; i < series.size(); ++i) {
    // The legend's sample is the first stroke of the line itself.
    const double legend = kTop + 8 + kRowHeight * i;
    absl::StrAppendFormat(&svg,
                          "<path fill='none' stroke='%s' stroke-width='1.75' "
                          "stroke-linejoin='round'%s d='M%.0f %.0fh22",
                          kColors[series[i].color % kColors.size()],
                          series[i].dashed ? " stroke-dasharray='5 3'" : "",
                          kRight + 14, legend);
    char pen = 'M';
    for (const Point& point : series[i].points) {
      absl::StrAppendFormat(&svg, "%c%.1f %.1f", pen,
                            Along(across, point.x, kLeft, kRight),
                            Along(y, point.y, bottom, kTop));
      pen = 'L';
    }
    svg += "'/>\n";
    AppendText(kRight + 42, legend + 4, "start", series[i].name, svg);
  }
  return svg + "</svg>\n";
}

std::string LaneChart(absl::string_view title, const Axis& x,
                      const std::vector<Lane>& lanes) {
  std::string svg = Frame(title, NotEmpty(x), kTop + kRowHeight * lanes.size());
  for (size_t row = 0; row < lanes.size(); ++row) {
    const Lane& lane = lanes[row];
    const double top = kTop + kRowHeight * row;
    AppendText(kLeft - 8, top + 15, "end", lane.name, svg);
    const double width = (kRight - kLeft) / lane.busy.size();
    // Shades are rounded to eighths, so that equal neighbours form one
    // rectangle.
    const auto shade = [&](size_t i) {
      return std::ceil(std::clamp(lane.busy[i], 0.0, 1.0) * 8) / 8;
    };
    double total = 0;
    for (size_t begin = 0, end = 0; begin < lane.busy.size(); begin = end) {
      for (; end < lane.busy.size() && shade(end) == shade(begin); ++end) {
        total += std::min(lane.busy[end], 1.0);
      }
      if (shade(begin) == 0) continue;
      absl::StrAppendFormat(
          &svg,
          "<rect x='%.1f' y='%.0f' width='%.1f' height='16' fill='%s' "
          "opacity='%.2f'/>\n",
          kLeft + width * begin, top + 3, width * (end - begin),
          lane.is_alarm ? kAlarmColor : kColors[0], shade(begin));
    }
    AppendText(
        kRight + 14, top + 15, "start",
        absl::StrFormat("%.1f%% of the time", 100 * total / lane.busy.size()),
        svg);
  }
  return svg + "</svg>\n";
}

Unit ByteUnit(double bytes) {
  if (bytes >= 0x1p30) return {"GiB", 0x1p30};
  if (bytes >= 0x1p20) return {"MiB", 0x1p20};
  return {"KiB", 0x1p10};
}

Unit TimeUnit(double nanos) {
  return nanos >= 2e9 ? Unit{"s", 1e9} : Unit{"ms", 1e6};
}

}  // namespace ferry::ferryctl
