// The server's log, on standard error: an event and named fields, as text or as JSON lines.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace qmm::server {

enum class LogLevel { kDebug, kInfo, kWarning, kError };

struct LogField {
  std::string_view name;
  std::string value;  // any bytes; a field with none is left out
};

// Call it before other threads start.
void ConfigureLog(LogLevel least, bool json);

bool Logs(LogLevel level);
// Writes one line, whatever the values hold.
void Log(LogLevel level, std::string_view event, std::initializer_list<LogField> fields = {});

}  // namespace qmm::server
