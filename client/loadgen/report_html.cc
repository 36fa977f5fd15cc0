#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/loadgen/plot.h"
#include "client/loadgen/report.h"

namespace qmm::loadgen {
namespace {

using Row = std::vector<std::string>;
using Samples = std::vector<Series::Sample>;

constexpr char kHead[] = R"(<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>qmm load report</title>
<style>
:root { color-scheme: light dark; --ink: #1c2430; --dim: #5b6675; --rule: #dfe3e9;
  --page: #f6f7f9; --card: #fff; --good: #17753a; --bad: #c22f2f }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ee; --dim: #9aa5b4; --rule: #333b47;
  --page: #14181e; --card: #1c222b; --good: #5fd08a; --bad: #ff8585 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page);
  max-width: 1180px; margin: 0 auto; padding: 24px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 17px; margin: 28px 0 10px }
p { margin: 4px 0 } code, .dim { color: var(--dim) } code { font-size: 13px }
.good { color: var(--good) } .bad { color: var(--bad) }
.tiles, .plots { display: grid; gap: 14px; margin-top: 16px }
.tiles { grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)) }
.plots { grid-template-columns: repeat(auto-fill, minmax(min(460px, 100%), 1fr)) }
.tiles div, figure, .table { background: var(--card); border: 1px solid var(--rule);
  border-radius: 8px; margin: 0; padding: 12px 16px }
.tiles b { display: block; font-size: 22px } .table { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 5px 10px; text-align: right; white-space: nowrap }
th { color: var(--dim); font-weight: 500 } td { border-top: 1px solid var(--rule) }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
figcaption { font-weight: 600 } svg text { fill: var(--dim); font-size: 12px }
.grid { stroke: var(--rule) } .limit { stroke: var(--bad); stroke-dasharray: 6 4 }
polyline { fill: none; stroke-width: 2; stroke-linejoin: round }
.legend { display: flex; flex-wrap: wrap; gap: 0 16px; font-size: 13px }
.legend i { display: inline-block; width: 14px; height: 4px; margin: 0 6px 3px 0 }
</style>
)";

constexpr const char* kColors[] = {"#2f7ed8", "#e08a1e", "#2ca36b", "#d1495b",
                                   "#8e6bd0", "#1fa8b8", "#a8763e", "#7b8794"};
constexpr size_t kMaxCurves = std::size(kColors);

Axis TimeAxis(const char* title) { return {title, /*logarithmic=*/true, TimeText}; }
Axis NumberAxis(const char* title) { return {title, /*logarithmic=*/false, NumberText}; }

std::string Table(const Row& heading, const std::vector<Row>& rows) {
  std::string html = R"(<div class="table"><table><tr>)";
  for (const std::string& cell : heading) absl::StrAppend(&html, "<th>", EscapeHtml(cell));
  for (const Row& row : rows) {
    html += "\n<tr>";
    for (const std::string& cell : row) absl::StrAppend(&html, "<td>", EscapeHtml(cell));
  }
  return html + "</table></div>\n";
}

// A curve for each point, or for a few from the lightest to the heaviest.
template <typename Curve>
std::vector<Series> CurveOfEach(const std::vector<const Point*>& points, Curve curve) {
  std::vector<Series> series;
  const size_t count = std::min(points.size(), kMaxCurves);
  for (size_t i = 0; i < count; ++i) {
    const Point& point = *points[count == 1 ? 0 : i * (points.size() - 1) / (count - 1)];
    series.push_back({LoadText(point.load), kColors[i], curve(point)});
  }
  return series;
}

Plot LatencyAgainstThroughput(const Results& results, const std::vector<const Point*>& points) {
  Plot plot = {"Latency against throughput", NumberAxis("Requests a second"), TimeAxis("Latency")};
  plot.limit = results.max_p99_micros;
  for (const double percent : {50.0, 90.0, 99.0}) {
    Series series = {absl::StrCat("p", percent), kColors[plot.series.size()], {}, /*markers=*/true};
    for (const Point* point : points) {
      // A search's closed loop only seeds it, and is not on the open loop's curve.
      if (results.max_p99_micros && point->load.rate == 0) continue;
      series.samples.push_back({point->throughput(), point->latency.Percentile(percent)});
    }
    plot.series.push_back(std::move(series));
  }
  return plot;
}

// The share of requests in each eighth of an octave.
Samples Density(const Point& point) {
  constexpr double kBinsPerOctave = 8;
  std::map<int, double> bins;
  point.latency.ForEach([&](double micros, int64_t count) {
    bins[std::lround(std::log2(std::max(micros, 1.0)) * kBinsPerOctave)] +=
        100.0 * count / point.requests();
  });
  Samples samples;
  if (bins.empty()) return samples;
  for (int bin = bins.begin()->first - 1, last = bins.rbegin()->first + 1; bin <= last; ++bin) {
    samples.push_back({std::exp2(bin / kBinsPerOctave), bins[bin]});
  }
  return samples;
}

// x is the number of nines in the percentile.
Samples Tail(const Point& point) {
  Samples samples;
  for (int step = 0; step <= 80 && std::pow(10, step / 20.0) <= point.requests(); ++step) {
    const double nines = step / 20.0;
    samples.push_back({nines, point.latency.Percentile(100 - std::pow(10, 2 - nines))});
  }
  return samples;
}

Samples BatchSizes(const Point& point) {
  Samples samples;
  double within = 0;
  for (const auto& [size, calls] : point.calls_by_batch) {
    samples.push_back({static_cast<double>(size), 100 * within / point.calls()});
    samples.push_back({static_cast<double>(size), 100 * (within += calls) / point.calls()});
  }
  return samples;
}

auto OverTime(double Moment::* figure) {
  return [figure](const Point& point) {
    Samples samples;
    for (const Moment& moment : point.timeline) samples.push_back({moment.seconds, moment.*figure});
    return samples;
  };
}

std::string Plots(const Results& results) {
  std::vector<const Point*> points(results.points.size());
  std::ranges::transform(results.points, points.begin(), [](const Point& point) { return &point; });
  std::ranges::sort(points, {}, [](const Point* point) {
    return std::pair(point->load.concurrency, point->load.rate);
  });
  const Axis nines = {
      .title = "Percentile",
      .label = [](double x) { return absl::StrCat("p", 100 - std::pow(10, 2 - x)); },
      .ticks = {0, 1, 2, 3, 4}};
  Axis batch_size = NumberAxis("Calls in the batch, at most");
  if (std::ranges::all_of(points, [](const Point* point) { return point->max_batch() <= 4; })) {
    batch_size.ticks = {0, 1, 2, 3, 4};  // and not fractions of a call
  }
  const Plot plots[] = {
      LatencyAgainstThroughput(results, points),
      {"Latency distribution", TimeAxis("Latency"), NumberAxis("% of requests"),
       CurveOfEach(points, Density)},
      {"Latency by percentile", nines, TimeAxis("Latency"), CurveOfEach(points, Tail)},
      {"Batch sizes", batch_size, NumberAxis("% of calls"), CurveOfEach(points, BatchSizes)},
      {"Throughput over time", NumberAxis("Seconds"), NumberAxis("Requests a second"),
       CurveOfEach(points, OverTime(&Moment::throughput))},
      {"p99 over time", NumberAxis("Seconds"), TimeAxis("Latency"),
       CurveOfEach(points, OverTime(&Moment::p99))}};
  std::string html = R"(<div class="plots">)";
  for (const Plot& plot : plots) html += Figure(plot);
  return html + "</div>\n";
}

// The point that a search found, or else the busiest.
const Point& Headline(const Results& results) {
  for (const Point& point : results.points) {
    if (point.load.rate == results.best_rate) return point;
  }
  return *std::ranges::max_element(results.points, {}, &Point::throughput);
}

std::string Tiles(const Results& results, const Point& headline) {
  int64_t verified = 0;
  int64_t wrong = 0;
  int64_t errors = 0;
  for (const Point& point : results.points) {
    verified += point.verified;
    wrong += point.wrong.count;
    errors += point.error_count();
  }
  const std::pair<std::string, std::string> tiles[] = {
      {NumberText(headline.throughput()), "requests/s, " + LoadText(headline.load)},
      {PercentileText(headline.latency, 50), "p50 at that load"},
      {PercentileText(headline.latency, 99), "p99 at that load"},
      {absl::StrCat(verified), "answers verified"},
      {absl::StrCat(wrong), "wrong answers"},
      {absl::StrCat(errors), "errors"}};
  std::string html = R"(<div class="tiles">)";
  for (const auto& [figure, label] : tiles) {
    absl::StrAppendFormat(&html, R"(<div><b>%s</b><span class="dim">%s</span></div>)", figure,
                          label);
  }
  return html + "</div>\n";
}

std::string Operations(const Results& results, const Point& point) {
  std::vector<Row> rows;
  for (size_t i = 0; i < results.operations.size(); ++i) {
    const Histogram& latency = point.latency_by_operation[i];
    rows.push_back({results.operations[i], absl::StrCat(latency.count()),
                    PercentileText(latency, 50), PercentileText(latency, 99),
                    PercentileText(latency, 100)});
  }
  return absl::StrCat("<h2>The mix, ", LoadText(point.load), "</h2>",
                      Table({"Request", "Count", "p50", "p99", "Max"}, rows));
}

}  // namespace

std::string HtmlReport(const Results& results) {
  const ServerInfo& server = results.server;
  std::string html = kHead;
  absl::StrAppendFormat(&html, "<h1>qmm load report: %s</h1>\n<p>%s</p>\n<p><code>%s</code></p>\n",
                        results.failure.empty() ? R"(<span class="good">passed</span>)"
                                                : R"(<span class="bad">failed</span>)",
                        EscapeHtml(absl::StrCat("qmm ", server.version, " at ", results.address,
                                                ", ", server.backend, " on ", server.device)),
                        EscapeHtml(results.command));
  const auto alert = [&](const std::string& text) {
    absl::StrAppend(&html, R"(<p class="bad">)", EscapeHtml(text), "</p>\n");
  };
  if (!results.failure.empty()) alert(results.failure);
  if (results.interrupted) alert(kInterruptedText);
  if (results.max_p99_micros) absl::StrAppend(&html, "<p><b>", SearchText(results), "</b></p>\n");
  if (results.points.empty()) return html + "</html>\n";

  const Point& headline = Headline(results);
  std::vector<Row> rows(results.points.size());
  std::ranges::transform(results.points, rows.begin(), SummaryRow);
  absl::StrAppend(&html, Tiles(results, headline), "<h2>Results</h2>",
                  Table(SummaryHeading(), rows));
  for (const Point& point : results.points) {
    for (const std::string& remark : Remarks(point)) alert(LoadText(point.load) + ": " + remark);
  }
  return absl::StrCat(html, Plots(results), Operations(results, headline), "</html>\n");
}

}  // namespace qmm::loadgen
