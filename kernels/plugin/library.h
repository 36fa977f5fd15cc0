// Opens one plugin's shared library and checks what it says of itself.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/plugin/loader.h"
#include "qmm/plugin.h"

namespace qmm {

// Copies of a plugin's tables, widened to this release's sizes. Its strings are not null.
struct PluginLibrary {
  QmmPluginInfo info;
  std::vector<QmmBackendApi> backends;
  std::vector<QmmOpApi> ops;
};

// `path` is absolute. The library stays loaded, even when it is refused.
absl::StatusOr<PluginLibrary> OpenLibrary(const std::string& path, VersionCheck check);

struct Version {
  std::string_view release;
  std::string_view commit;
};
absl::Status CheckVersion(VersionCheck check, Version plugin, Version host);

// 1 to 64 letters, digits and characters of `punctuation`.
bool IsValidName(std::string_view name, std::string_view punctuation = "_-");

// Refuses a key that is not among `keys`, which may be null, and a value that C would cut short.
absl::Status CheckArguments(const std::string& owner, const char* const* keys,
                            const PluginArgs& args);

}  // namespace qmm
