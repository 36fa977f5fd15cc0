// The calls that compute nothing. They run on background threads, as they may be slow.
#include <memory>
#include <utility>

#include "kernels/base/build_info.h"
#include "kernels/base/status_macros.h"
#include "proto/codec/skeleton.h"
#include "proto/transport/channel_layout.h"
#include "server/api/api.h"
#include "server/api/fields.h"
#include "server/base/errors.h"

namespace qmm::server {
namespace {

bool SharesDeviceMemory(const BackendInfo& backend) {
  return backend.kind == DeviceKind::kCuda || backend.kind == DeviceKind::kHip;
}

absl::StatusOr<Reply> ListWeights(const Api& api, const Rope& bytes) {
  v1::ListWeightsRequest request;
  QMM_RETURN_IF_ERROR(ParseSkeleton(bytes, request));
  v1::ListWeightsResponse response;
  WeightStore& store = api.engine.weights;
  api.engine.layers.FlushUsage();
  if (request.name().empty()) {
    for (const auto& weights : store.List()) WriteInfo(*weights, *response.add_weights());
  } else if (const auto weights = store.Find(request.name()); weights.ok()) {
    WriteInfo(**weights, *response.add_weights());
  }
  Reply reply = SerializeSkeleton(response);
  QMM_ASSIGN_OR_RETURN(reply.owner, api.engine.CountMetadata(reply.text.size(), Priority::kLow));
  return reply;
}

absl::StatusOr<Reply> DeleteWeights(const Api& api, const Rope& bytes) {
  v1::DeleteWeightsRequest request;
  QMM_RETURN_IF_ERROR(ParseSkeleton(bytes, request));
  QMM_RETURN_IF_ERROR(Prefixed("name: ", api.engine.weights.Delete(request.name())));
  return Reply{};
}

void DescribePlugins(const PluginRegistry& plugins, v1::GetServerInfoResponse& response) {
  for (const PluginDescription& plugin : plugins.plugins()) {
    v1::PluginInfo& info = *response.add_plugins();
    info.set_name(plugin.name);
    info.set_version(plugin.version);
    for (const std::string& backend : plugin.backends) info.add_backends(backend);
    for (const std::string& operation : plugin.operations) {
      info.add_operations(operation);
      response.add_operations(operation);
    }
  }
}

void DescribeLimits(const Engine& engine, v1::Limits& limits) {
  limits.set_max_request_bytes(engine.limits.request_bytes);
  limits.set_max_reply_bytes(engine.limits.reply_bytes);
  limits.set_max_queued_bytes(engine.limits.queued_bytes);
  limits.set_max_resident_bytes(engine.limits.resident_bytes);
  limits.set_max_region_bytes(engine.limits.region_bytes);
  limits.set_max_batch_rows(engine.scheduler->policy().max_rows);
  limits.set_max_name_bytes(kMaxNameBytes);
}

absl::StatusOr<Reply> GetServerInfo(const Api& api, bool local) {
  const BackendInfo& backend = api.engine.backend.info();
  v1::GetServerInfoResponse response;
  response.set_version(BuildRelease());
  response.set_backend(api.backend_name);
  response.set_device(backend.device);
  for (const Format format : backend.formats) response.add_formats(static_cast<v1::Format>(format));
  for (const auto [activations, weights] : backend.pairs) {
    v1::FormatPair& pair = *response.add_format_pairs();
    pair.set_activations(static_cast<v1::Format>(activations));
    pair.set_weights(static_cast<v1::Format>(weights));
  }
  DescribePlugins(api.plugins, response);
  DescribeLimits(api.engine, *response.mutable_limits());
  const absl::StatusOr<int64_t> free_bytes = api.engine.backend.FreeBytes();
  if (absl::IsDataLoss(free_bytes.status())) return free_bytes.status();
  response.set_free_device_bytes(free_bytes.value_or(0));
  response.set_resident_bytes(api.engine.weights.bytes());
  if (local && !api.handoff_socket.empty()) {
    response.add_region_kinds(v1::REGION_KIND_HOST);
    response.set_max_channel_slots(kMaxChannelSlots);
    if (SharesDeviceMemory(backend)) response.add_region_kinds(v1::REGION_KIND_DEVICE);
  }
  response.set_matrix_cores(backend.kind != DeviceKind::kCpu);
  return SerializeSkeleton(response);
}

absl::Status CheckChannel(const v1::OpenRegionRequest& request) {
  const uint32_t slots = request.channel_slots();
  if (request.kind() != v1::REGION_KIND_HOST) return Invalid("kind", "a channel is a HOST region");
  if (slots > kMaxChannelSlots) {
    return Invalid("channel_slots", "expected at most ", kMaxChannelSlots, ", got ", slots);
  }
  if (request.size() > ChannelBytes(slots)) return absl::OkStatus();
  return Invalid("size", "expected more than the ", ChannelBytes(slots), " bytes of the slots");
}

// The reply's owner keeps the region open, and its channel if it has slots.
absl::StatusOr<Reply> DescribeRegion(const Api& api, const std::shared_ptr<Region>& region,
                                     const v1::OpenRegionRequest& request) {
  struct Open {
    std::shared_ptr<void> region;
    std::shared_ptr<void> channel;
  };
  const auto open = std::make_shared<Open>();
  open->region = {&api.engine.regions,
                  [handle = region->handle()](RegionTable* regions) { regions->Remove(handle); }};
  if (request.channel_slots() > 0) {
    QMM_ASSIGN_OR_RETURN(open->channel,
                         api.open_channel(region, request.channel_slots(), request.gpu_caller()));
  }
  v1::OpenRegionResponse response;
  response.set_channel_slots(request.channel_slots());
  response.set_gpu_caller(request.gpu_caller());
  response.set_region(region->handle());
  if (region->buffer().memory == Memory::kDevice) {
    const BackendInfo& backend = api.engine.backend.info();
    response.set_ipc_handle(region->ipc_handle());
    response.set_device_runtime(backend.kind == DeviceKind::kCuda ? "cuda" : "hip");
    response.set_device_ordinal(backend.ordinal);
  } else {
    response.set_handoff_socket(api.handoff_socket);
  }
  Reply reply = SerializeSkeleton(response);
  reply.owner = open;
  return reply;
}

absl::StatusOr<Reply> OpenRegion(const Api& api, const Rope& bytes, bool local) {
  if (api.handoff_socket.empty()) {
    return absl::FailedPreconditionError("regions need a server run with --allow_shared_memory");
  }
  if (!local) {
    return absl::PermissionDeniedError("regions are only for callers on loopback or a Unix socket");
  }
  v1::OpenRegionRequest request;
  QMM_RETURN_IF_ERROR(ParseSkeleton(bytes, request));
  const bool device = request.kind() == v1::REGION_KIND_DEVICE;
  if (!device && request.kind() != v1::REGION_KIND_HOST) {
    return Invalid("kind", "expected HOST or DEVICE, got ", static_cast<int>(request.kind()));
  }
  if (request.size() == 0) return Invalid("size", "expected at least 1 byte");
  if (request.channel_slots() > 0) {
    QMM_RETURN_IF_ERROR(CheckChannel(request));
  } else if (request.gpu_caller()) {
    return Invalid("gpu_caller", "expected channel_slots with it");
  }
  if (device && !SharesDeviceMemory(api.engine.backend.info())) {
    return absl::UnimplementedError("kind: this back end has no device memory to share");
  }
  QMM_RETURN_IF_ERROR(api.engine.scheduler->status());
  const bool populate = request.channel_slots() == 0;  // most of a channel's slots are never used
  QMM_ASSIGN_OR_RETURN(const std::shared_ptr<Region> region,
                       api.engine.regions.Open(device ? Memory::kDevice : Memory::kPinned,
                                               request.size(), populate));
  return DescribeRegion(api, region, request);
}

absl::StatusOr<Reply> Answer(const Api& api, const Call& call, const Rope& request) {
  QMM_RETURN_IF_ERROR(call.caller.liveness.Check(Clock::now()));
  switch (call.record.method) {
    case Method::kListWeights:
      return ListWeights(api, request);
    case Method::kDeleteWeights:
      return DeleteWeights(api, request);
    case Method::kOpenRegion:
      return OpenRegion(api, request, call.caller.local);
    default:
      return GetServerInfo(api, call.caller.local);
  }
}

}  // namespace

void ServeControl(const Api& api, Method method, Request request, Caller caller, Respond respond) {
  const auto call =
      std::make_shared<Call>(api.telemetry, method, std::move(caller), std::move(respond));
  // A waiting list counts at about its size, so that a flood of long lists is shed here and does
  // not keep the background threads from their other work.
  constexpr int64_t kListEntryBytes = 64;
  absl::StatusOr<Quota::Share> waiting = nullptr;
  if (method == Method::kListWeights && request->size() == 0) {
    waiting =
        api.engine.CountMetadata(api.engine.weights.count() * kListEntryBytes, Priority::kLow);
  }
  if (!waiting.ok()) return call->Finish(waiting.status());
  api.engine.background.Post(
      [&api, call, request = std::move(request), share = *std::move(waiting)]() mutable {
        share.reset();
        absl::StatusOr<Reply> reply = Answer(api, *call, *request);
        if (!reply.ok()) return call->Finish(api.engine.scheduler->Report(reply.status()));
        call->Finish(absl::OkStatus(), *std::move(reply));
      });
}

}  // namespace qmm::server
