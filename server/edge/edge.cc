#include "server/edge/edge.h"

#include <filesystem>
#include <future>
#include <optional>
#include <span>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "grpc/grpc.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/generic/async_generic_service.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"
#include "kernels/plugin/status_macros.h"
#include "qmm/v1/qmm.grpc.pb.h"
#include "server/core/errors.h"
#include "server/edge/handoff.h"
#include "server/edge/reactors.h"

namespace qmm::server {
namespace {

using grpc::ByteBuffer;
using Context = grpc::CallbackServerContext;
using Rpcs = v1::QuantizedMatmul;

constexpr char kLiveness[] = "liveness";

// clang-format off
using RawService =
    Rpcs::WithRawCallbackMethod_Quantize<Rpcs::WithRawCallbackMethod_Dequantize<
    Rpcs::WithRawCallbackMethod_ScaledGemm<Rpcs::WithRawCallbackMethod_MultiGemm<
    Rpcs::WithRawCallbackMethod_RunOp<Rpcs::WithRawCallbackMethod_StreamCalls<
    Rpcs::WithRawCallbackMethod_OpenRegion<Rpcs::WithRawCallbackMethod_PutWeights<
    Rpcs::WithRawCallbackMethod_ListWeights<Rpcs::WithRawCallbackMethod_DeleteWeights<
    Rpcs::WithRawCallbackMethod_GetServerInfo<Rpcs::Service>>>>>>>>>>>;
// clang-format on

class Service final : public RawService {
 public:
  explicit Service(Site& site) : site_(site) {}

#define QMM_UNARY(name)                                                       \
  grpc::ServerUnaryReactor* name(Context* context, const ByteBuffer* request, \
                                 ByteBuffer* response) override {             \
    return StartUnary(site_, Rpc::k##name, context, request, response);       \
  }
  // NOLINTBEGIN(bugprone-macro-parentheses)
  QMM_UNARY(Quantize)
  QMM_UNARY(Dequantize)
  QMM_UNARY(ScaledGemm)
  QMM_UNARY(MultiGemm)
  QMM_UNARY(RunOp)
  QMM_UNARY(ListWeights)
  QMM_UNARY(DeleteWeights)
  QMM_UNARY(GetServerInfo)
  // NOLINTEND(bugprone-macro-parentheses)
#undef QMM_UNARY

  grpc::ServerBidiReactor<ByteBuffer, ByteBuffer>* StreamCalls(Context* context) override {
    return StartStreamCalls(site_, context);
  }
  grpc::ServerWriteReactor<ByteBuffer>* OpenRegion(Context* context,
                                                   const ByteBuffer* request) override {
    return StartOpenRegion(site_, context, request);
  }
  grpc::ServerReadReactor<ByteBuffer>* PutWeights(Context* context, ByteBuffer* response) override {
    return StartPutWeights(site_, context, response);
  }

 private:
  Site& site_;
};

std::shared_ptr<grpc::ServerCredentials> Credentials(const TlsKeys& tls) {
  if (tls.certificate.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      tls.client_ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                            : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = tls.client_ca;
  options.pem_key_cert_pairs.push_back({tls.key, tls.certificate});
  return grpc::SslServerCredentials(options);
}

bool IsUnix(const std::string& address) {
  return address.starts_with("unix:") || address.starts_with("unix-abstract:");
}

absl::Status CheckAddress(const std::string& address) {
  if (IsUnix(address)) {
    const std::string path = UnixSocketPath(address);
    if (address.starts_with("unix:")) {
      std::error_code ignored;
      const auto folder = std::filesystem::absolute(path, ignored).parent_path();
      if (path.empty() || !std::filesystem::is_directory(folder, ignored)) {
        return absl::InvalidArgumentError(
            "expected unix:PATH in a folder that exists to listen on, got " + Quoted(address));
      }
    }
    if (path.empty() || !UnixSocketIsLive(path)) return absl::OkStatus();
    return absl::UnavailableError("another process is listening on " + Quoted(address));
  }
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon == std::string::npos || !absl::SimpleAtoi(address.substr(colon + 1), &port) ||
      port > 65535) {
    return absl::InvalidArgumentError("expected HOST:PORT or unix:PATH to listen on, got " +
                                      Quoted(address));
  }
  return absl::OkStatus();
}

// Replaces each address's port with the one that was bound.
absl::StatusOr<std::unique_ptr<grpc::Server>> Listen(grpc::ServerBuilder& builder,
                                                     std::span<std::string> addresses,
                                                     const TlsKeys& tls) {
  std::vector<int> ports(addresses.size());
  for (size_t i = 0; i < addresses.size(); ++i) {
    QMM_RETURN_IF_ERROR(CheckAddress(addresses[i]));
    builder.AddListeningPort(addresses[i], Credentials(tls), &ports[i]);
  }
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", absl::StrJoin(addresses, ", "), "; is the address in use",
        tls.certificate.empty()
            ? "?"
            : ", --tls_key not the key of --tls_cert, or --tls_client_ca not a certificate?"));
  }
  for (size_t i = 0; i < addresses.size(); ++i) {
    std::string& address = addresses[i];
    if (!IsUnix(address))
      address = absl::StrCat(address.substr(0, address.rfind(':') + 1), ports[i]);
  }
  server->GetHealthCheckService()->SetServingStatus(Rpcs::service_full_name(), true);
  server->GetHealthCheckService()->SetServingStatus(kLiveness, true);
  return server;
}

// A thread of gRPC's callback API that has been idle for a second sleeps for 100 ms, and a call
// that comes meanwhile waits. A health check within the process every half second keeps one awake.
class Heartbeat {
 public:
  explicit Heartbeat(grpc::Server& server) : stub_(server.InProcessChannel({})) {}

  void Beat(TimePoint now) {
    if (now - last_ < std::chrono::milliseconds(500)) return;
    last_ = now;
    grpc::ClientContext context;
    const grpc::Slice empty;
    const ByteBuffer request(&empty, 1);
    ByteBuffer response;
    const auto done = std::make_shared<std::promise<void>>();
    stub_.UnaryCall(&context, "/grpc.health.v1.Health/Check", {}, &request, &response,
                    [done](const grpc::Status&) { done->set_value(); });
    done->get_future().wait();
  }

 private:
  grpc::GenericStub stub_;
  TimePoint last_;
};

class GrpcEdge final : public Edge {
 public:
  GrpcEdge(const Api& api, EdgeOptions options)
      : options_(std::move(options)),
        site_{api, options_.tokens, options_.max_stream_calls, api.engine.limits.queued_bytes / 4},
        service_(site_) {}

  absl::Status Start() {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    TuneTransport(builder, options_.transport);
    builder.RegisterService(&service_);
    QMM_ASSIGN_OR_RETURN(server_, Listen(builder, options_.listen, options_.tls));
    heartbeat_.emplace(*server_);
    if (options_.health_listen.empty()) return absl::OkStatus();

    grpc::ServerBuilder health;
    TuneTransport(health, {.max_request_bytes = 4096, .max_buffered_bytes = 64 << 20});
    health.RegisterCallbackGenericService(&nothing_else_);
    QMM_ASSIGN_OR_RETURN(health_server_, Listen(health, {&options_.health_listen, 1}, {}));
    return absl::OkStatus();
  }

  const std::vector<std::string>& addresses() const override { return options_.listen; }
  const std::string& health_address() const override { return options_.health_listen; }

  void SetUnready(bool alive) override {
    for (const grpc::Server* server : {server_.get(), health_server_.get()}) {
      if (server == nullptr) continue;
      grpc::HealthCheckServiceInterface& health = *server->GetHealthCheckService();
      health.SetServingStatus("", false);
      health.SetServingStatus(Rpcs::service_full_name(), false);
      health.SetServingStatus(kLiveness, alive);
    }
  }

  void Tend(TimePoint now) override {
    site_.live.CancelWaitingSince(now - options_.stall_timeout);
    heartbeat_->Beat(now);
  }

  bool Shutdown(TimePoint deadline) override {
    heartbeat_.reset();
    // gRPC closes the ports and tells clients to go away, and then waits for every call, including
    // watches on health and reflection, which only end when they are cancelled.
    const auto closed = std::async(std::launch::async, [this] { server_->Shutdown(); });
    const bool drained = site_.live.Drain(deadline);
    constexpr std::chrono::milliseconds kTimeToFlush(250);
    while (closed.wait_for(kTimeToFlush) == std::future_status::timeout) {
      grpc_server_cancel_all_calls(server_->c_server());
    }
    if (health_server_) health_server_->Shutdown(std::chrono::system_clock::now());
    return drained;
  }

 private:
  EdgeOptions options_;
  Site site_;
  Service service_;
  grpc::CallbackGenericService nothing_else_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::Server> health_server_;
  std::optional<Heartbeat> heartbeat_;
};

}  // namespace

std::string UnixSocketPath(const std::string& address) {
  if (!address.starts_with("unix:")) return "";
  return address.substr(address.starts_with("unix://") ? 7 : 5);
}

absl::StatusOr<std::unique_ptr<Edge>> Edge::Start(const Api& api, EdgeOptions options) {
  auto edge = std::make_unique<GrpcEdge>(api, std::move(options));
  QMM_RETURN_IF_ERROR(edge->Start());
  return edge;
}

}  // namespace qmm::server
