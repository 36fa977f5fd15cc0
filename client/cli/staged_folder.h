// A folder that appears under its name complete or not at all.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/status.h"

namespace qmm::cli {

// While one is open, SIGINT, SIGTERM and SIGHUP do not end the process but fail CheckInterrupt, so
// that the partial folder is removed on the way out. A second signal ends it at once.
class StagedFolder {
 public:
  StagedFolder() = default;
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;
  ~StagedFolder();  // removes what was not committed

  // Refuses a path that holds anything.
  absl::Status Open(const std::string& path);

  // Where to write the file of this name.
  std::string PathOf(const std::string& name) const { return partial_ / name; }

  static absl::Status CheckInterrupt();
  absl::Status Commit();

 private:
  std::filesystem::path final_;
  std::filesystem::path partial_;
};

}  // namespace qmm::cli
