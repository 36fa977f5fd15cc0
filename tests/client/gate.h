// Holds calls inside the back end of tests/server/injected_backend.cc.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#include "tests/client/testing.h"

namespace qmm::test {

inline constexpr float kHold = 1001;        // a product whose input begins so waits at the gate
inline constexpr int64_t kHoldRows = 1001;  // as does the packing of weights with this many

// Closed at first. One at a time in a process, and it outlives its server.
class Gate {
 public:
  Gate() = default;
  Gate(const Gate&) = delete;
  ~Gate() { Close(); }

  std::unique_ptr<ServerProcess> StartServer(Flags flags = {}) const {
    flags.insert(flags.begin(), {"--backend=injected", "--plugin_arg=injected.gate=" + path_});
    return test::StartServer(std::move(flags));
  }

  void Open() const { std::ofstream(path_).close(); }
  void Close() const {
    std::filesystem::remove(path_);
    std::filesystem::remove(held_path_);
  }

  // Whether a call comes to it, or has since it was last closed.
  bool IsReached() const {
    return Eventually([this] { return std::filesystem::exists(held_path_); });
  }

 private:
  const std::string path_ = testing::TempDir() + "qmm-gate-" + std::to_string(getpid());
  const std::string held_path_ = path_ + ".held";
};

}  // namespace qmm::test
