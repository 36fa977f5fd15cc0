#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/loadgen/report.h"

namespace qmm::loadgen {
namespace {

constexpr size_t kMaxListedOperations = 8;

// A server's text, with nothing in it that a terminal would obey.
std::string Printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
  return text;
}

std::string Percentiles(const Histogram& times) {
  std::string text;
  for (const double percent : {50.0, 90.0, 99.0, 99.9}) {
    absl::StrAppendFormat(&text, "p%g %-9s ", percent, PercentileText(times, percent));
  }
  return absl::StrCat(text, "max ", PercentileText(times, 100));
}

}  // namespace

std::string NumberText(double value) {
  return value >= 100 ? absl::StrFormat("%.0f", value) : absl::StrFormat("%.3g", value);
}

std::string TimeText(double micros) {
  if (micros < 999.5) return NumberText(micros) + " us";
  if (micros < 999.5e3) return NumberText(micros / 1e3) + " ms";
  return NumberText(micros / 1e6) + " s";
}

std::string PercentileText(const Histogram& times, double percent) {
  return times.count() == 0 ? "-" : TimeText(times.Percentile(percent));
}

std::string LoadText(Load load) {
  if (load.rate > 0) return NumberText(load.rate) + "/s offered";
  return absl::StrCat(load.concurrency, load.concurrency == 1 ? " caller" : " callers");
}

std::vector<std::string> SummaryHeading() {
  return {"Load", "Requests/s", "p50",         "p90",   "p99",    "p99.9",
          "Max",  "Queue p50",  "Execute p50", "Batch", "Errors", "Wrong"};
}

std::vector<std::string> SummaryRow(const Point& point) {
  std::vector<std::string> row = {LoadText(point.load), NumberText(point.throughput())};
  for (const double percent : {50.0, 90.0, 99.0, 99.9, 100.0}) {
    row.push_back(PercentileText(point.latency, percent));
  }
  row.insert(row.end(), {PercentileText(point.queue, 50), PercentileText(point.execute, 50),
                         NumberText(point.mean_batch()), absl::StrCat(point.error_count()),
                         absl::StrCat(point.wrong.count)});
  return row;
}

std::vector<std::string> Remarks(const Point& point) {
  std::vector<std::string> remarks;
  if (!point.rate_warning.empty()) remarks.push_back("warning: " + point.rate_warning);
  if (point.requests() == 0)
    remarks.emplace_back("warning: no request succeeded after the warm-up");
  if (point.misplaced != 0) {
    remarks.push_back(absl::StrCat("warning: ", point.misplaced,
                                   " answers came in messages, for want of shared memory; see the "
                                   "server's --max_region_bytes"));
  }
  if (point.unsampled) {
    remarks.emplace_back(
        "warning: with --verify_budget=0, nothing checks device memory or a chain's later calls");
  }
  const auto add = [&](const std::string& kind, const Failures& failures) {
    remarks.push_back(absl::StrCat(failures.count, " ", kind,
                                   ", the first: ", Printable(failures.first_message)));
  };
  for (const auto& [code, failures] : point.errors) add(absl::StatusCodeToString(code), failures);
  if (point.wrong.count != 0) add("WRONG", point.wrong);
  return remarks;
}

std::string SearchText(const Results& results) {
  const std::string limit = TimeText(*results.max_p99_micros);
  if (!results.best_rate) return absl::StrCat("No rate that was tried keeps p99 within ", limit);
  return absl::StrCat("The highest rate with p99 within ", limit, " is ",
                      results.interrupted ? "at least " : "", NumberText(*results.best_rate),
                      " requests/s");
}

std::string IntroductionText(const Results& results) {
  const ServerInfo& server = results.server;
  const size_t kinds = results.operations.size();
  return absl::StrCat(
      Printable(absl::StrCat("qmm ", server.version, " at ", results.address, ", ", server.backend,
                             " on ", server.device)),
      "\n", kinds == 1 ? results.operations[0] : absl::StrCat("a mix of ", kinds, " requests"),
      "\n");
}

std::string ScopeText(const Mix& mix) {
  std::string text;
  for (const Preset& preset : mix.presets) {
    absl::StrAppendFormat(&text, "a request of %s is ", preset.name);
    if (mix.layers) {
      absl::StrAppendFormat(&text, "%d of its %d blocks; --layers=all makes it the whole model\n",
                            *mix.layers, preset.model->layers);
    } else {
      absl::StrAppendFormat(&text, "%d %s through the whole model\n", preset.tokens,
                            preset.tokens == 1 ? "token" : "tokens");
    }
  }
  return text;
}

std::string PointText(const Results& results, const Point& point) {
  std::string text =
      absl::StrFormat("\n%s, measured over %.1f s\n", LoadText(point.load), point.seconds);
  const auto line = [&](const char* label, const std::string& value) {
    absl::StrAppendFormat(&text, "  %-11s %s\n", label, value);
  };
  std::string throughput = NumberText(point.throughput()) + " requests/s";
  if (point.calls() > 1.5 * point.requests() && point.seconds > 0) {
    absl::StrAppend(&throughput, ", ", NumberText(point.calls() / point.seconds), " calls/s");
  }
  if (point.flops > 0) absl::StrAppend(&throughput, ", ", NumberText(point.tflops()), " TFLOP/s");
  line("throughput", throughput);
  line("latency", Percentiles(point.latency));
  line("queue", Percentiles(point.queue));
  line("execute", Percentiles(point.execute));
  line("batches", absl::StrCat("mean ", NumberText(point.mean_batch()), " calls and ",
                               NumberText(point.mean_batch_rows()), " rows, largest ",
                               point.max_batch(), " calls"));
  std::string answers = absl::StrCat(point.verified, " verified, ", point.wrong.count, " wrong, ",
                                     point.error_count(), " errors");
  if (point.cancelled != 0) absl::StrAppend(&answers, ", ", point.cancelled, " cancelled");
  if (point.churns != 0) absl::StrAppend(&answers, ", ", point.churns, " weights replaced");
  line("answers", answers);
  if (results.operations.size() > 1 && results.operations.size() <= kMaxListedOperations) {
    for (size_t i = 0; i < results.operations.size(); ++i) {
      const Histogram& latency = point.latency_by_operation[i];
      absl::StrAppendFormat(&text, "  %s: %d requests, p50 %s, p99 %s\n", results.operations[i],
                            latency.count(), PercentileText(latency, 50),
                            PercentileText(latency, 99));
    }
  }
  for (const std::string& remark : Remarks(point)) absl::StrAppend(&text, "  ", remark, "\n");
  return text;
}

std::string SummaryText(const Results& results) {
  std::string text;
  if (results.points.size() > 1) {
    std::vector<std::vector<std::string>> rows = {SummaryHeading()};
    for (const Point& point : results.points) rows.push_back(SummaryRow(point));
    std::vector<int> widths(rows[0].size());
    for (const auto& row : rows) {
      for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max<int>(widths[i], row[i].size());
    }
    for (const auto& row : rows) {
      text += '\n';
      for (size_t i = 0; i < row.size(); ++i) {
        absl::StrAppendFormat(&text, "%*s", widths[i] + 2, row[i]);
      }
    }
    text += '\n';
  }
  if (results.interrupted) absl::StrAppend(&text, "\n", kInterruptedText, "\n");
  if (results.max_p99_micros) absl::StrAppend(&text, "\n", SearchText(results), "\n");
  return text;
}

}  // namespace qmm::loadgen
