// Runs qmm-server for a test, on free loopback ports.
#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace qmm::test {

class ServerProcess {
 public:
  // Returns once the server is ready; an error holds its log. It listens on 127.0.0.1:0 unless
  // `flags` has a --listen. `env` adds to the environment.
  static absl::StatusOr<std::unique_ptr<ServerProcess>> Start(
      const std::vector<std::string>& flags, const std::map<std::string, std::string>& env = {});
  // Kills it, if it still runs.
  ~ServerProcess();

  const std::string& address() const { return addresses_.front(); }
  const std::vector<std::string>& addresses() const { return addresses_; }
  const std::string& metrics_address() const { return metrics_address_; }
  pid_t pid() const { return pid_; }

  void Signal(int signal) const;
  // The exit status, or 128 plus the signal that ended it.
  int Wait();
  std::string Log() const;
  // A sample of /metrics, by its name and labels as the page spells them; NaN if there is none.
  double Metric(const std::string& name) const;

 private:
  ServerProcess() = default;
  bool Reap(int wait_options);

  std::string folder_;
  pid_t pid_ = -1;
  std::optional<int> exit_status_;
  std::vector<std::string> addresses_;
  std::string metrics_address_;
};

}  // namespace qmm::test
