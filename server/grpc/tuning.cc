#include "server/grpc/tuning.h"

#include <malloc.h>

#include <algorithm>
#include <climits>

#include "absl/synchronization/mutex.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/server_builder.h"
#include "kernels/base/host.h"

namespace qmm::server {

NetworkThreads DefaultNetworkThreads(bool kernels_on_cpu) {
  const int cpus = UsableCpus();
  // Past four, threads lose more to gRPC's locks than they gain. Polling takes a core, and another
  // for a worker, which a CPU's kernels or a small container would miss.
  return {std::clamp(cpus / 2, 2, 4),
          std::chrono::milliseconds(kernels_on_cpu || cpus < 4 ? 0 : 3)};
}

void KeepMallocPages() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // the most that glibc takes
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
  mallopt(M_TOP_PAD, 64 << 20);  // with less, a thread's arena unmaps each heap that empties
  mallopt(M_MXFAST, 0);          // every large buffer would first merge the fast bins
#endif
}

void ReturnFreePages() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void TuneTransport(grpc::ServerBuilder& builder, const TransportLimits& limits) {
  // Debian's Abseil checks lock order by default, under one global lock, on each of gRPC's mutexes.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);

  builder.SetMaxReceiveMessageSize(static_cast<int>(limits.max_request_bytes));
  builder.SetMaxSendMessageSize(-1);  // replies are measured before they are computed
  builder.SetResourceQuota(grpc::ResourceQuota("qmm").Resize(limits.max_buffered_bytes));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, limits.max_connection_calls);
  // Newer releases cancel calls once a thousand wait to be handed over, with no hint and no metric.
  // The quota bounds them, and the server sheds what it cannot take.
  builder.AddChannelArgument("grpc.server.max_pending_requests", INT_MAX - 1);
  builder.AddChannelArgument("grpc.server.max_pending_requests_hard_limit", INT_MAX);
  if (const auto age = static_cast<int>(limits.max_connection_age.count()); age > 0) {
    // A client resolves its name again only when a connection ends. The grace is unlimited, so the
    // calls, streams and regions of an aged connection go on for as long as they like.
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, age);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_GRACE_MS, INT_MAX);
  }
  // A small compressed message can inflate past any limit, and tensors hardly compress.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);

  // A second server on the same port must fail, not take half of the connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);

  // A tensor travels in one frame, without waiting for the window to open.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (16 << 20) - 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 4 << 20);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);

  // Pings find clients that vanished without closing, and clients may ping idle streams too.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 30'000);
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", 30'000);  // its name in newer releases
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
}

}  // namespace qmm::server
