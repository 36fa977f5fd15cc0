// Puts the server together, from the back end to the ports.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/status/statusor.h"
#include "server/channel/channel_table.h"
#include "server/config.h"
#include "server/grpc/handoff.h"

namespace qmm::server {

// Thread-safe.
class Server {
 public:
  // Starts the back end, loads the weights and warms the streams up.
  static absl::StatusOr<std::unique_ptr<Server>> Create(Config config);
  ~Server();

  // Starts serving. Call it once, before the methods below.
  absl::Status Listen();

  // Call each twenty times a second. Tidy may wait for the device, so not on the thread of Watch.
  void Watch();
  void Tidy();
  // Whether the device was lost. Such a server cannot be shut down in order, or destroyed.
  bool failed() const { return failed_; }

  void SetUnready();
  // Drains the calls, and waits for the running batches.
  void Shutdown();

 private:
  explicit Server(Config config) : config_(std::move(config)) {}

  absl::Status StartEngine();
  absl::Status WriteAddressFile(const std::string& metrics_address) const;
  void OnFault(const absl::Status& cause);
  void UpdateHealth();
  void TrimHeap(TimePoint now);

  Config config_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> deaf_ = false;  // a port accepts no connections
  TimePoint heap_checked_;          // only TrimHeap uses these two
  uint64_t leased_when_checked_ = 0;
  // In the order of their construction; each uses those above it.
  std::unique_ptr<PluginRegistry> plugins_;
  StartedBackend backend_;
  std::optional<Engine> engine_;
  std::unique_ptr<Telemetry> telemetry_;
  std::optional<Api> api_;
  std::optional<ChannelTable> channels_;
  std::unique_ptr<Handoff> handoff_;
  std::mutex grpc_mutex_;  // for a fault that comes while grpc_ is being set
  std::unique_ptr<GrpcServer> grpc_;
};

}  // namespace qmm::server
