// The service without its transport: serialized requests in, serialized replies out.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/plugin/loader.h"
#include "proto/wire/rope.h"
#include "server/api/call.h"
#include "server/core/engine.h"
#include "server/telemetry/telemetry.h"

namespace qmm::server {

// What serves calls. The functions below are thread-safe, do not wait for the device, and are done
// with a request when they return. `respond` may be called before that.
struct Api {
  Engine& engine;
  const PluginRegistry& plugins;
  Telemetry& telemetry;
  std::string backend_name;
  std::string handoff_socket;  // empty unless memory may be shared
};

// Queues a call whose planning went well, and otherwise answers it.
inline void SubmitOrFail(const Api& api, std::shared_ptr<Call> call, const absl::Status& planned) {
  if (planned.ok()) {
    api.engine.scheduler->Submit(std::move(call));
  } else {
    call->Finish(planned);
  }
}

// Quantize, Dequantize, ScaledGemm, MultiGemm or RunOp.
void ServeCompute(const Api& api, Rpc rpc, const Rope& request, Caller caller, Respond respond);

// One message of StreamCalls. Returns how many calls it has. `respond` is given OK for each, with a
// response that carries its result or error; responses may be joined end to end into one. A message
// that is malformed as a whole fails here, without a response.
absl::StatusOr<int> ServeStreamed(const Api& api, const Rope& request, const Caller& caller,
                                  const Respond& respond);

// ListWeights, DeleteWeights or GetServerInfo.
void ServeControl(const Api& api, Rpc rpc, const Rope& request, Caller caller, Respond respond);

// The region stays open for as long as the reply's owner lives.
void ServeOpenRegion(const Api& api, const Rope& request, Caller caller, Respond respond);

// One PutWeights call. Not thread-safe. It ends with Commit or Abandon.
class Upload {
 public:
  static std::unique_ptr<Upload> Start(const Api& api, Caller caller, Respond respond);
  virtual ~Upload() = default;

  virtual absl::Status Add(const Rope& message) = 0;
  virtual void Commit() = 0;
  virtual void Abandon(const absl::Status& why) = 0;
};

}  // namespace qmm::server
