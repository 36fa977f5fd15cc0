// A gRPC service that does no work, and its client: the floor under qmm's round trip. Each side
// has the settings and the allocator of its counterpart in the product.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/loadgen/histogram.h"

namespace qmm::bench {

inline constexpr char kUnaryEcho[] = "/qmm.Echo/Unary";
inline constexpr char kStreamedEcho[] = "/qmm.Echo/Streamed";

// Answers every message with `reply_bytes`. Prints its address, and serves until standard input
// closes.
absl::Status ServeEcho(int64_t reply_bytes);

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
