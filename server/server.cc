#include "server/server.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <functional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "grpc/grpc.h"
#include "kernels/base/build_info.h"
#include "kernels/base/status_macros.h"
#include "proto/transport/address.h"
#include "server/base/errors.h"
#include "server/grpc/tuning.h"
#include "server/preload.h"
#include "server/telemetry/log.h"

namespace qmm::server {
namespace {

absl::Status ApplyDefaults(Backend& backend, Config& config) {
  const bool cpu = backend.info().kind == DeviceKind::kCpu;
  Scheduler::Options& scheduling = config.scheduling;
  if (scheduling.policy.streams == 0)
    scheduling.policy.streams = std::max(backend.info().streams, 1);
  if (scheduling.policy.max_rows == 0) scheduling.policy.max_rows = cpu ? 256 : 1024;
  if (scheduling.watchdog == Duration{}) scheduling.watchdog = std::chrono::minutes(cpu ? 30 : 1);
  const NetworkThreads threads = DefaultNetworkThreads(cpu);
  if (config.grpc.threads == 0) config.grpc.threads = threads.most;
  scheduling.spin = config.grpc.spin = config.spin.value_or(threads.spin);
  if (config.limits.resident_bytes == 0) {
    QMM_ASSIGN_OR_RETURN(const int64_t free_bytes, backend.FreeBytes());
    config.limits.resident_bytes = free_bytes / 5 * 4;
  }
  return absl::OkStatus();
}

void WarnIfOpen(const GrpcOptions& options) {
  const bool tls = !options.tls.certificate.empty();
  for (const std::string& address : UnguardedAddresses(options.listen, tls, options.tokens)) {
    Log(LogLevel::kWarning, "listening beyond loopback with neither TLS nor tokens",
        {{"address", address}});
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Create(Config config) {
  std::unique_ptr<Server> server(new Server(std::move(config)));
  QMM_RETURN_IF_ERROR(server->StartEngine());
  return server;
}

Server::~Server() {
  grpc_.reset();
  // Workers report to the telemetry, whose scrapes read the scheduler.
  if (engine_) engine_->Stop();
}

void Server::Watch() {
  channels_->Tend(Clock::now());
  engine_->scheduler->Inspect(Clock::now());
}

void Server::Tidy() {
  const bool deaf = !grpc_->Tend(Clock::now());
  if (deaf_.exchange(deaf) != deaf) {
    Log(deaf ? LogLevel::kError : LogLevel::kInfo,
        deaf ? "a port has stopped accepting connections" : "every port accepts connections again");
    UpdateHealth();
  }
  engine_->Trim(Clock::now());
  TrimHeap(Clock::now());
}

// A burst of uploads or large calls leaves its buffers' pages with malloc. They go back to the
// system unless such calls are still arriving, and would only fault them in again.
void Server::TrimHeap(TimePoint now) {
  constexpr std::chrono::seconds kPeriod(5);
  constexpr uint64_t kBusyBytes = 16 << 20;  // of tensors in messages, in one period
  if (now - heap_checked_ < kPeriod) return;
  heap_checked_ = now;
  const uint64_t total = engine_->pinned.total_leased_bytes();
  if (total - std::exchange(leased_when_checked_, total) < kBusyBytes) ReturnFreePages();
}

void Server::SetUnready() {
  stopping_ = true;
  UpdateHealth();
}

void Server::UpdateHealth() {
  const std::lock_guard lock(grpc_mutex_);
  const bool alive = !failed_ && !deaf_;
  telemetry_->SetReady(alive && !stopping_);
  if (grpc_) grpc_->SetHealth(alive && !stopping_, alive);
}

void Server::Shutdown() {
  if (!config_.address_file.empty()) std::remove(config_.address_file.c_str());
  const TimePoint deadline = Clock::now() + config_.drain_timeout;
  if (!grpc_->Shutdown(deadline, [&] { return channels_->Drain(deadline); })) {
    Log(LogLevel::kWarning, "calls were cancelled at --drain_timeout");
  }
  engine_->Stop();
}

absl::Status Server::StartEngine() {
  QMM_ASSIGN_OR_RETURN(plugins_, PluginRegistry::Load(config_.plugins));
  QMM_ASSIGN_OR_RETURN(backend_, plugins_->Start(config_.backend));
  Backend& backend = *backend_.backend;
  QMM_RETURN_IF_ERROR(ApplyDefaults(backend, config_));
  Log(LogLevel::kInfo, "back end started",
      {{"backend", backend_.name},
       {"device", backend.info().device},
       {"streams", absl::StrCat(config_.scheduling.policy.streams)},
       {"passed_over", absl::StrJoin(backend_.passed_over, "; ")}});

  engine_.emplace(backend, config_.limits);
  QMM_RETURN_IF_ERROR(
      Prefixed("--weights: ", Preload(*engine_, config_.weights, config_.weights_options)));
  ReturnFreePages();  // those of loading are not the ones worth keeping
  telemetry_ = Telemetry::Create(*engine_, backend_.name, config_.slow_call);
  api_.emplace(Api{*engine_, *plugins_, *telemetry_, backend_.name});
  channels_.emplace(*api_, config_.spin.value_or(ChannelTable::kDefaultSpin));
  if (config_.allow_shared_memory) {
    api_->open_channel = std::bind_front(&ChannelTable::Open, &*channels_);
    config_.scheduling.watch = [this] { return channels_->StartWatch(); };
  }
  config_.scheduling.on_batch = [this](const Batch& batch) { telemetry_->RecordBatch(batch); };
  config_.scheduling.on_fault = [this](const absl::Status& cause) { OnFault(cause); };
  return engine_->Start(config_.scheduling);
}

absl::Status Server::Listen() {
  if (config_.allow_shared_memory) {
    QMM_ASSIGN_OR_RETURN(const std::string suffix, RandomHandle());
    api_->handoff_socket = "@qmm-regions-" + suffix;
    std::vector<std::string> sockets = {api_->handoff_socket};
    for (const std::string& address : config_.grpc.listen) {
      const std::string path = UnixPath(address).value_or("");
      // Where another server has the path, the gRPC server refuses it below.
      if (!path.empty() && !UnixSocketIsLive(path)) sockets.push_back(path + ".regions");
    }
    QMM_ASSIGN_OR_RETURN(handoff_, Handoff::Start(engine_->regions, sockets));
  }
  std::string metrics_address;
  if (!config_.metrics_listen.empty()) {
    QMM_ASSIGN_OR_RETURN(metrics_address, telemetry_->Expose(config_.metrics_listen));
  }
  WarnIfOpen(config_.grpc);
  // Never undone: the last grpc_shutdown can wait 10 s for a poller, and so outlast a pod's grace.
  grpc_init();
  {
    const std::lock_guard lock(grpc_mutex_);
    QMM_ASSIGN_OR_RETURN(grpc_, GrpcServer::Start(*api_, config_.grpc));
  }
  UpdateHealth();
  Log(LogLevel::kInfo, "ready",
      {{"version", BuildRelease()},
       {"listen", absl::StrJoin(grpc_->addresses(), ",")},
       {"metrics", metrics_address},
       {"health", grpc_->health_address()}});
  FlushLog();
  return WriteAddressFile(metrics_address);
}

absl::Status Server::WriteAddressFile(const std::string& metrics_address) const {
  const std::string& path = config_.address_file;
  if (path.empty()) return absl::OkStatus();
  const std::string draft = path + ".tmp";
  std::ofstream file(draft);
  for (const std::string& address : grpc_->addresses()) file << "grpc=" << address << '\n';
  if (!metrics_address.empty()) file << "metrics=" << metrics_address << '\n';
  if (!grpc_->health_address().empty()) file << "health=" << grpc_->health_address() << '\n';
  file.close();
  if (file && std::rename(draft.c_str(), path.c_str()) == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "--address_file: cannot write " + Quoted(path));
}

void Server::OnFault(const absl::Status& cause) {
  Log(LogLevel::kError, "the device has failed", {{"cause", std::string(cause.message())}});
  failed_ = true;
  UpdateHealth();
}

}  // namespace qmm::server
