// The flags of the `qmm` program, over Abseil's parser.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cli/commands.h"

namespace qmm::cli {

// Abseil keeps only a flag's last value and cannot tell which flags were given, so this does.
struct CommandLine {
  // Sets the Abseil flags too. A flag may be spelled with '-' for '_'.
  static absl::StatusOr<CommandLine> Parse(const std::vector<std::string>& words);

  std::vector<std::string> operands;  // the command's name comes first
  std::map<std::string, std::vector<std::string>> flags;
  bool help = false;
  bool version = false;
};

absl::StatusOr<Invocation> MakeInvocation(const CommandLine& line);

std::optional<absl::Duration> TimeoutFlag();

}  // namespace qmm::cli
