#include "client/loadgen/plot.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace qmm::loadgen {
namespace {

constexpr double kWidth = 560;
constexpr double kHeight = 320;
constexpr double kLeft = 76;
constexpr double kRight = kWidth - 26;
constexpr double kTop = 12;
constexpr double kBottom = kHeight - 46;

// Round numbers from zero to just past `most`.
std::vector<double> LinearTicks(double most) {
  if (most <= 0) most = 1;
  double step = std::pow(10, std::floor(std::log10(most / 6)));
  for (const double factor : {2.0, 2.5, 2.0}) {
    if (most / step > 6) step *= factor;
  }
  std::vector<double> ticks = {0};
  while (ticks.back() < most) ticks.push_back(step * ticks.size());
  return ticks;
}

// Powers of ten around the range, with 2 and 5 between them if there is room.
std::vector<double> LogarithmicTicks(double least, double most) {
  const std::vector<double> factors =
      most / least > 150 ? std::vector{1.0} : std::vector{1.0, 2.0, 5.0};
  std::vector<double> ticks;
  for (int power = std::floor(std::log10(least));; ++power) {
    for (const double factor : factors) {
      const double tick = factor * std::pow(10, power);
      if (tick <= least) ticks.clear();
      ticks.push_back(tick);
      if (tick >= most && ticks.size() > 1) return ticks;
    }
  }
}

// Maps an axis's values to pixels.
struct Scale {
  Scale(const Axis& axis, const std::vector<double>& values, double first_pixel, double last_pixel)
      : logarithmic(axis.logarithmic), ticks(axis.ticks), from(first_pixel), to(last_pixel) {
    const auto [least, most] = std::ranges::minmax(values);
    if (ticks.empty()) ticks = logarithmic ? LogarithmicTicks(least, most) : LinearTicks(most);
  }

  double operator()(double value) const {
    const auto warp = [this](double x) { return logarithmic ? std::log(x) : x; };
    const double origin = warp(ticks.front());
    return from + (to - from) * (warp(value) - origin) / (warp(ticks.back()) - origin);
  }

  bool logarithmic;
  std::vector<double> ticks;
  double from;
  double to;
};

std::string Line(const char* style, double x1, double y1, double x2, double y2) {
  return absl::StrFormat(R"(<line class="%s" x1="%.1f" y1="%.1f" x2="%.1f" y2="%.1f"/>)", style, x1,
                         y1, x2, y2);
}

std::string Text(const char* anchor, double x, double y, const std::string& text, int angle = 0) {
  return absl::StrFormat(
      R"svg(<text text-anchor="%s" transform="translate(%.1f %.1f) rotate(%d)">%s</text>)svg",
      anchor, x, y, angle, EscapeHtml(text));
}

std::string Draw(const Plot& plot, const Series& series, const Scale& x, const Scale& y) {
  std::string points;
  std::string markers;
  for (const Series::Sample& sample : series.samples) {
    absl::StrAppendFormat(&points, "%.1f,%.1f ", x(sample.x), y(sample.y));
    if (!series.markers && series.samples.size() > 1) continue;
    absl::StrAppendFormat(
        &markers, R"(<circle cx="%.1f" cy="%.1f" r="3.5" fill="%s"><title>%s</title></circle>)",
        x(sample.x), y(sample.y), series.color,
        EscapeHtml(absl::StrCat(series.name, ": ", plot.y.label(sample.y), " at ",
                                plot.x.label(sample.x))));
  }
  return absl::StrFormat(R"(<polyline stroke="%s" points="%s"/>%s)", series.color, points, markers);
}

}  // namespace

std::string EscapeHtml(const std::string& text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

std::string Figure(const Plot& plot) {
  std::vector<Series> shown = plot.series;
  std::vector<double> xs;
  std::vector<double> ys;
  for (Series& series : shown) {
    std::erase_if(series.samples, [&](const Series::Sample& sample) {
      return (plot.x.logarithmic && sample.x <= 0) || (plot.y.logarithmic && sample.y <= 0);
    });
    for (const Series::Sample& sample : series.samples) {
      xs.push_back(sample.x);
      ys.push_back(sample.y);
    }
  }
  if (xs.empty()) return "";
  if (plot.limit) ys.push_back(*plot.limit);
  const Scale x(plot.x, xs, kLeft, kRight);
  const Scale y(plot.y, ys, kBottom, kTop);

  const std::string title = EscapeHtml(plot.title);
  std::string html = absl::StrFormat(
      R"(<figure><figcaption>%s</figcaption><svg viewBox="0 0 %g %g" role="img" aria-label="%s">)",
      title, kWidth, kHeight, title);
  for (const double tick : x.ticks) {
    absl::StrAppend(&html, Line("grid", x(tick), kTop, x(tick), kBottom),
                    Text("middle", x(tick), kBottom + 18, plot.x.label(tick)));
  }
  for (const double tick : y.ticks) {
    absl::StrAppend(&html, Line("grid", kLeft, y(tick), kRight, y(tick)),
                    Text("end", kLeft - 8, y(tick) + 4, plot.y.label(tick)));
  }
  absl::StrAppend(&html, Text("middle", (kLeft + kRight) / 2, kHeight - 6, plot.x.title),
                  Text("middle", 13, (kTop + kBottom) / 2, plot.y.title, -90));
  if (plot.limit) html += Line("limit", kLeft, y(*plot.limit), kRight, y(*plot.limit));
  for (const Series& series : shown) html += Draw(plot, series, x, y);
  html += R"(</svg><div class="legend">)";
  for (const Series& series : shown) {
    absl::StrAppendFormat(&html, R"(<span><i style="background:%s"></i>%s</span>)", series.color,
                          EscapeHtml(series.name));
  }
  return html + "</div></figure>\n";
}

}  // namespace qmm::loadgen
