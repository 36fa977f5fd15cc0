// One request on its way through the server: who asked, and how they are answered.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "proto/codec/rope.h"
#include "server/engine/job.h"
#include "server/telemetry/telemetry.h"

namespace qmm::server {

struct Caller {
  Liveness liveness;
  std::string trace_id;
  // If given, the server keeps it at the pinned bytes of this caller's unanswered calls.
  std::atomic<int64_t>* queued_bytes = nullptr;
  bool local = false;  // on this host; only OpenRegion and GetServerInfo read it
  bool gpu = false;    // a GPU's stream, on a channel
  Duration spin{};     // as in Job
};

// For the protocol's `timeout_micros`, of which 0 is none.
inline TimePoint DeadlineAfter(TimePoint start, uint64_t timeout_micros) {
  constexpr uint64_t kLongest = uint64_t{1} << 50;  // 35 years, which the clock can still add
  if (timeout_micros == 0) return TimePoint::max();
  return start + std::chrono::microseconds(std::min(timeout_micros, kLongest));
}

// Called once, on any thread. The reply is empty unless the status is OK, or the call is a
// channel's.
using Respond = std::function<void(const absl::Status&, Reply)>;

class Call {
 public:
  Call(Telemetry& telemetry, Method method, Caller caller, Respond respond)
      : caller(std::move(caller)),
        record{.method = method, .trace_id = this->caller.trace_id},
        telemetry_(telemetry),
        respond_(std::move(respond)) {}
  Call(const Call&) = delete;

  // Records the call's end in the metrics and the log.
  void Record(const absl::Status& status) {
    record.total = Clock::now() - arrived;
    telemetry_.RecordCall(record, status);
  }
  // Sends the answer, and lets go of the RPC.
  void Send(const absl::Status& status, Reply reply = {}) {
    std::exchange(respond_, nullptr)(status, std::move(reply));
  }
  void Finish(const absl::Status& status, Reply reply = {}) {
    Record(status);
    Send(status, std::move(reply));
  }

  const Caller caller;
  const TimePoint arrived = Clock::now();
  CallRecord record;

 private:
  Telemetry& telemetry_;
  Respond respond_;
};

}  // namespace qmm::server
