// How the server sets up gRPC and the allocator. The transport benchmarks share it, so that their
// no-work echoes run as the server does.
#pragma once

#include <chrono>
#include <cstdint>

namespace grpc {
class ServerBuilder;
}

namespace qmm::server {

struct TransportLimits {
  int64_t max_request_bytes = int64_t{256} << 20;
  int64_t max_buffered_bytes = int64_t{2} << 30;  // of requests still arriving, on all connections
  int max_connection_calls = 1024;
  std::chrono::milliseconds max_connection_age{};  // none if zero
};

struct NetworkThreads {
  int most;
  std::chrono::steady_clock::duration spin;
};

// For the CPUs that this process may use.
NetworkThreads DefaultNetworkThreads(bool kernels_on_cpu);

// Stops malloc from returning the pages of gRPC's large buffers to the system after every call,
// only to fault them in again for the next. Call it first in main.
void KeepMallocPages();
// Returns them after all, except for those at the end of a thread's heap, which glibc keeps.
void ReturnFreePages();

void TuneTransport(grpc::ServerBuilder& builder, const TransportLimits& limits);

}  // namespace qmm::server
