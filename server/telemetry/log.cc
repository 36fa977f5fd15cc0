#include "server/telemetry/log.h"

#include <algorithm>
#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "nlohmann/json.hpp"

namespace qmm::server {
namespace {

LogLevel least_level = LogLevel::kInfo;
bool json_lines = false;

// A JSON string in ASCII alone, so that it can neither end a line nor steer a terminal.
std::string Escaped(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/true,
                                   nlohmann::json::error_handler_t::replace);
}

bool IsPlainWord(std::string_view text) {
  return std::ranges::all_of(text, [](char c) { return absl::ascii_isgraph(c) && c != '"'; });
}

}  // namespace

void ConfigureLog(LogLevel least, bool json) {
  least_level = least;
  json_lines = json;
}

bool Logs(LogLevel level) { return level >= least_level; }

void Log(LogLevel level, std::string_view event, std::initializer_list<LogField> fields) {
  if (!Logs(level)) return;
  constexpr const char* kLevels[] = {"debug", "info", "warning", "error"};
  const char* level_name = kLevels[static_cast<int>(level)];
  const std::string time =
      absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone());
  std::string line = json_lines ? absl::StrCat(R"({"time":")", time, R"(","level":")", level_name,
                                               R"(","event":)", Escaped(event))
                                : absl::StrCat(time, " ", level_name, ": ", std::string(event));
  for (const auto& [name, value] : fields) {
    if (value.empty()) continue;
    if (json_lines) {
      absl::StrAppend(&line, ",", Escaped(name), ":", Escaped(value));
    } else {
      absl::StrAppend(&line, " ", std::string(name), "=",
                      IsPlainWord(value) ? value : Escaped(value));
    }
  }
  line += json_lines ? "}\n" : "\n";
  std::fwrite(line.data(), 1, line.size(), stderr);
}

bool LogBudget::Admits(LogLevel level, std::chrono::steady_clock::time_point now) {
  if (!Logs(level)) return false;
  if (Logs(LogLevel::kDebug)) return true;
  const int64_t second = now.time_since_epoch() / std::chrono::seconds(1);
  if (int64_t last = second_; last < second && second_.compare_exchange_strong(last, second)) {
    const int skipped = lines_.exchange(0) - kLinesPerSecond;
    if (skipped > 0) {
      Log(level, "lines skipped", {{"kind", kind_}, {"count", absl::StrCat(skipped)}});
    }
  }
  return ++lines_ <= kLinesPerSecond;
}

}  // namespace qmm::server
