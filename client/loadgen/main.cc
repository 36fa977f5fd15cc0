// qmm-loadgen: puts verified load on a server and reports what callers would see.
#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/flags/interrupt_watcher.h"
#include "client/loadgen/driver.h"
#include "client/loadgen/report.h"
#include "client/loadgen/search.h"
#include "kernels/base/command_line.h"
#include "kernels/base/status_macros.h"
#include "kernels/checkpoint/output_file.h"

namespace qmm::loadgen {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

constexpr char kUsage[] = R"(qmm-loadgen puts verified load on a qmm server.

  qmm-loadgen --server=127.0.0.1:50051 --shape=1x4096x4096 --concurrency=32 --duration=10s
  qmm-loadgen --preset=llama3-8b-decode --transport=shm --concurrency=1..64 --html=out.html
  qmm-loadgen --preset=qwen3-30b-decode:32 --concurrency=4
  qmm-loadgen --shape=1x6144x4096 --arrival=poisson --max_p99=2ms)";

absl::Status output_status;  // of standard output

void Print(const std::string& text) {
  const bool written = std::fputs(text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0;
  // A reader that has left, as `head` does, wanted no more.
  if (!written && errno != EPIPE) output_status = absl::ErrnoToStatus(errno, "standard output");
}

int Complain(const std::string& message, int exit_status) {
  std::fprintf(stderr, "qmm-loadgen: %s\n", message.c_str());
  return exit_status;
}

// That the reports can be written, and not over one another. Earlier reports stay as they are.
absl::Status CheckReportPaths(const Settings& settings) {
  std::vector<std::filesystem::path> earlier;
  for (const std::string& path : {settings.json_path, settings.csv_path, settings.html_path}) {
    if (path.empty()) continue;
    if (const auto probe = checkpoint::OutputFile::Create(path); !probe.ok()) {
      return absl::InvalidArgumentError(absl::StrCat("cannot write ", probe.status().message()));
    }
    std::error_code ignored;
    std::filesystem::path file = std::filesystem::absolute(path, ignored);
    // weakly_canonical would not follow a link to a report that is yet to be written.
    if (is_symlink(file, ignored)) file = file.parent_path() / read_symlink(file, ignored);
    const std::filesystem::path resolved = weakly_canonical(file, ignored);
    if (!resolved.empty()) file = resolved;
    if (std::ranges::count(earlier, file) > 0) {
      return absl::InvalidArgumentError("--json, --csv and --html each need a file of their own");
    }
    earlier.push_back(file);
  }
  return absl::OkStatus();
}

absl::Status WriteReports(const Settings& settings, const Results& results) {
  absl::Status status;
  for (const auto& [path, report] :
       {std::pair(&settings.json_path, &JsonReport), std::pair(&settings.csv_path, &CsvReport),
        std::pair(&settings.html_path, &HtmlReport)}) {
    if (!path->empty()) status.Update(checkpoint::OutputFile::Write(*path, report(results)));
  }
  return status;
}

// Why the run failed, or nothing.
std::string Judge(const Settings& settings, const Results& results) {
  int64_t wrong = 0;
  int64_t errors = 0;
  int64_t answered = 0;
  for (const Point& point : results.points) {
    wrong += point.wrong.count;
    answered += point.requests() + point.verified;
    for (const auto& [code, failures] : point.errors) {
      // A search has to overload the server to find its limit.
      const bool shed = settings.max_p99 && code == absl::StatusCode::kResourceExhausted;
      if (!shed && !settings.tolerated.contains(code)) errors += failures.count;
    }
  }
  if (wrong + errors != 0) return absl::StrCat(wrong, " wrong answers and ", errors, " errors");
  if (answered == 0) return "no request was answered";
  if (settings.max_p99 && !results.best_rate) return "no rate keeps p99 within --max_p99";
  return "";
}

absl::Status Run(Client& client, const Settings& settings, Results& results) {
  QMM_ASSIGN_OR_RETURN(results.server, client.GetServerInfo({.timeout = absl::Seconds(30)}));
  QMM_ASSIGN_OR_RETURN(const auto workload, Workload::Create(client, results.server, settings));
  for (const Operation& operation : workload->operations()) {
    results.operations.push_back(operation.name);
  }
  Print(IntroductionText(results) + ScopeText(settings.mix));
  const auto measure = [&](Load load) -> const Point& {
    const Point& point = results.points.emplace_back(Measure(*workload, settings, load));
    Print(PointText(results, point));
    return point;
  };

  if (!settings.max_p99) {
    for (const Load load : settings.loads) {
      if (!interrupted) measure(load);
    }
    return absl::OkStatus();
  }
  results.max_p99_micros = absl::ToDoubleMicroseconds(*settings.max_p99);
  const Load first = settings.loads[0];
  const double guess = first.rate > 0 ? first.rate : measure(first).throughput();
  results.best_rate = SearchRate(guess, [&](double rate) -> std::optional<bool> {
    if (interrupted || rate <= 0) return std::nullopt;
    const Point& point = measure({.rate = rate});
    if (interrupted) return std::nullopt;
    // Sending late does not rule a rate out, since the latencies include it.
    return point.requests() != 0 && point.error_count() == 0 && !point.fell_behind() &&
           point.latency.Percentile(99) <= *results.max_p99_micros;
  });
  return absl::OkStatus();
}

// The first signal ends the run with its report, and a second ends the process.
void StopOnSignals() {
  struct sigaction action = {};
  action.sa_handler = [](int) { interrupted = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // as from `| head`, which would leave the weights on the server
}

int Main(int argc, char** argv) {
  TuneProcess();
  Results results = {.command = absl::StrJoin(argv, argv + argc, " ")};
  absl::Status status = CheckFlagSyntax({argv + 1, argv + argc});
  if (status.ok()) status = ParseFlags("qmm-loadgen", kUsage, argc, argv);
  if (!status.ok()) return Complain(std::string(status.message()), kBadUsage);

  const absl::StatusOr<Settings> settings = SettingsFromFlags();
  const auto client = settings.ok() ? Client::Connect(settings->client) : settings.status();
  status = client.ok() ? CheckReportPaths(*settings) : client.status();
  if (!status.ok()) return Complain(std::string(status.message()), kBadUsage);

  StopOnSignals();
  // An interrupted run waits for its calls and deletes its weights, unless the server has frozen.
  const auto watcher = ShutDownWhen(**client, [&client] {
    return interrupted &&
           absl::IsDeadlineExceeded((*client)->CheckHealth({.timeout = absl::Seconds(3)}));
  });
  results.address = settings->client.address;
  status = Run(**client, *settings, results);
  results.interrupted = interrupted;
  results.failure = status.ok() ? Judge(*settings, results) : status.ToString();
  Print(SummaryText(results));
  status = WriteReports(*settings, results);
  status.Update(output_status);
  int exit_status = status.ok() ? 0 : Complain(std::string(status.message()), kFailed);
  if (!results.failure.empty()) exit_status = Complain(results.failure, kFailed);
  return exit_status;
}

}  // namespace
}  // namespace qmm::loadgen

int main(int argc, char** argv) { return qmm::loadgen::Main(argc, argv); }
