// Line plots as inline SVG. The page that holds them styles their classes.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace qmm::loadgen {

struct Axis {
  std::string title;
  bool logarithmic = false;  // otherwise it starts at zero
  std::function<std::string(double)> label;
  std::vector<double> ticks;  // chosen to fit the data when empty
};

struct Series {
  struct Sample {
    double x;
    double y;
  };

  std::string name;
  std::string color;
  std::vector<Sample> samples;
  bool markers = false;
};

struct Plot {
  std::string title;
  Axis x;
  Axis y;
  std::vector<Series> series;
  std::optional<double> limit;  // a dashed line at this y
};

// A <figure> with a caption and a legend, or nothing if there is nothing to plot.
std::string Figure(const Plot& plot);

std::string EscapeHtml(const std::string& text);

}  // namespace qmm::loadgen
