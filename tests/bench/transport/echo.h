// A gRPC service that does no work, and its client: the floor under qmm's round trip. Each side
// has the settings and the allocator of its counterpart in the product.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/loadgen/histogram.h"

namespace grpc {
class Server;
class ServerBuilder;
}  // namespace grpc

namespace qmm::bench {

inline constexpr char kUnaryEcho[] = "/qmm.Echo/Unary";
inline constexpr char kStreamedEcho[] = "/qmm.Echo/Streamed";

// Both answer every message with `reply_bytes`. The first runs on gRPC's own threads, as a service
// usually does, and the second on qmm's event loop.
absl::Status ServeEcho(int64_t reply_bytes);
absl::Status ServePolledEcho(int64_t reply_bytes);

// Starts `server` on loopback, calls `started`, prints the address, and serves until standard input
// closes.
absl::Status ServeUntilInputEnds(grpc::ServerBuilder& builder,
                                 std::unique_ptr<grpc::Server>& server,
                                 const std::function<void()>& started);

struct EchoLoad {
  std::string address;
  int64_t request_bytes;
  int concurrency;
  int connections;
  bool streamed;
  absl::Duration warmup;
  absl::Duration duration;
};

// The latencies of a closed loop's calls that ended within its duration.
absl::StatusOr<loadgen::Histogram> MeasureEcho(const EchoLoad& load);

}  // namespace qmm::bench
