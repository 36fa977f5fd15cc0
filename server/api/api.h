// The service without its transport: serialized requests in, serialized replies out.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/plugin/loader.h"
#include "proto/codec/rope.h"
#include "server/api/call.h"
#include "server/engine/engine.h"
#include "server/telemetry/telemetry.h"

namespace qmm::server {

// Never 0.
uint64_t RandomId();

// What serves calls. The functions below are thread-safe and do not wait for the device. They may
// call `respond` before they return.
struct Api {
  Engine& engine;
  const PluginRegistry& plugins;
  Telemetry& telemetry;
  std::string backend_name;
  std::string handoff_socket;  // empty unless memory may be shared
  // Makes a region a channel with some slots, for as long as the result lives.
  std::function<absl::StatusOr<std::shared_ptr<void>>(std::shared_ptr<Region>, uint32_t slots,
                                                      bool gpu_caller)>
      open_channel;
  uint64_t server_id = RandomId();
};

// A serialized request, which a call keeps until it has copied the tensors out.
using Request = std::shared_ptr<const Rope>;

// For a method of which IsCompute is true.
void ServeCompute(const Api& api, Method method, const Request& request, Caller caller,
                  Respond respond);

struct PreparedCall;

// For a serialized TaggedCall from a channel, or the reason for refusing it. Whatever its status,
// `respond` is given a TaggedAnswer that fits a slot and has no splices. Unless the result is null,
// it can be served again once this call is answered, until any weights or region are removed.
std::shared_ptr<PreparedCall> ServeOnChannel(const Api& api,
                                             const absl::StatusOr<std::string_view>& request,
                                             Caller caller, Respond respond);
void ServeAgain(const Api& api, std::shared_ptr<PreparedCall> prepared, Caller caller,
                Respond respond);

// The calls of one message of StreamCalls, to be started one by one. Not thread-safe.
class StreamedCalls {
 public:
  // Fails for a message that is malformed as a whole.
  static absl::StatusOr<StreamedCalls> Parse(Request request);

  int left() const { return static_cast<int>(calls_.size() - next_); }
  size_t bytes() const { return request_->size(); }
  // `respond` is given OK, and a response that carries the call's result or error. Responses may be
  // joined end to end into one. If the call cannot be parsed, it has no tag to be answered by, and
  // the error is returned instead.
  absl::Status ServeNext(const Api& api, Caller caller, Respond respond);

 private:
  StreamedCalls() = default;

  Request request_;
  std::vector<Extent> calls_;
  size_t next_ = 0;
  TimePoint arrived_ = Clock::now();
};

// ListWeights, DeleteWeights, GetServerInfo or OpenRegion. A region stays open for as long as its
// reply's owner lives.
void ServeControl(const Api& api, Method method, Request request, Caller caller, Respond respond);

// One PutWeights or StageWeights call. Not thread-safe.
class Upload {
 public:
  enum class Progress { kArriving, kSubmitted, kCommitted };

  // `respond` is told that the weights are stored or staged, or why they will not be. After
  // kSubmitted, wait for it before doing anything else, and after a failure do nothing.
  static std::unique_ptr<Upload> Start(const Api& api, Method method, Caller caller,
                                       Respond respond);
  virtual ~Upload() = default;

  // Takes the next message. After an error, call Abandon.
  virtual absl::StatusOr<Progress> Add(const Rope& message) = 0;
  // For PutWeights, once its last message has come. StageWeights has a message for this.
  virtual void Submit() = 0;
  virtual void Abandon(const absl::Status& why) = 0;
};

}  // namespace qmm::server
