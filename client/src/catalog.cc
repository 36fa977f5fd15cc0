#include "client/src/catalog.h"

#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/src/checks.h"
#include "client/src/reply_reader.h"
#include "client/src/request_writer.h"
#include "google/protobuf/wrappers.pb.h"
#include "kernels/plugin/status_macros.h"
#include "qmm/v1/qmm.pb.h"

namespace qmm::client {
namespace {

using Part = RequestWriter::UploadPart;

constexpr size_t kChunkBytes = 1 << 20;
// No weights have this digest, and the server quotes it when it refuses the call.
constexpr char kFailedUpload[] = "none, as the upload failed";

// An upload's buffers, const or not as the request is.
template <typename PutRequest>
auto PartsOf(PutRequest& request) {
  std::vector<std::pair<Part, decltype(&request.bias->values)>> parts;
  if (auto* dense = std::get_if<Tensor>(&request.weights.source)) {
    parts.emplace_back(Part::kValues, &dense->values);
  } else if (auto* quantized = std::get_if<QuantizedTensor>(&request.weights.source)) {
    parts.emplace_back(Part::kCodes, &quantized->codes);
    parts.emplace_back(Part::kScales, &quantized->scales);
  }
  if (request.bias) parts.emplace_back(Part::kBias, &request.bias->values);
  return parts;
}

absl::Status CheckUpload(const PutWeightsRequest& request) {
  absl::Status status = CheckText("name", request.name);
  if (const auto* dense = std::get_if<Tensor>(&request.weights.source)) {
    status.Update(CheckShape(dense->shape));
  } else if (const auto* quantized = std::get_if<QuantizedTensor>(&request.weights.source)) {
    status.Update(CheckShape(quantized->shape));
  }
  if (request.bias) status.Update(CheckShape(request.bias->shape));
  return status;
}

Outcome Ask(const Connection& connection, const char* method, WireWriter request,
            absl::Time deadline, google::protobuf::MessageLite& reply) {
  BlockingCall call(connection, method, deadline);
  call.Write(std::move(request).Finish(), /*last=*/true);
  return call.FinishWith(reply);
}

// Leaves `found` as it is if the replica has nothing under the name.
Outcome AskFor(const Connection& connection, const std::string& name, absl::Time deadline,
               WeightsInfo& found) {
  WireWriter request;
  request.String(v1::ListWeightsRequest::kNameFieldNumber, name);
  v1::ListWeightsResponse reply;
  Outcome outcome = Ask(connection, "ListWeights", std::move(request), deadline, reply);
  for (const v1::WeightsInfo& weights : reply.weights()) {
    if (weights.name() == name) found = ReadWeightsInfo(weights);
  }
  return outcome;
}

Outcome AskToDelete(const Connection& connection, const std::string& name, absl::Time deadline) {
  WireWriter request;
  request.String(v1::DeleteWeightsRequest::kNameFieldNumber, name);
  v1::DeleteWeightsResponse reply;
  return Ask(connection, "DeleteWeights", std::move(request), deadline, reply);
}

int64_t Rows(const WeightsInfo& weights) { return weights.shape.empty() ? 0 : weights.shape[0]; }

}  // namespace

Catalog::Catalog(const ClientOptions& options, const Address& address)
    : options_(options),
      address_(address),
      queries_(options, address),
      uploads_connection_(options, address) {}

// Passes over replicas that are down, unless all are, and stops at any other failure.
template <typename Visit>
absl::Status Catalog::OnEveryReplica(absl::Time deadline, Visit visit, size_t* count) {
  return RetryPolicy(options_.max_attempts, deadline).Run([&] {
    Outcome outcome;
    bool reached = false;
    const std::vector<std::string> replicas = address_.ListReplicas();
    if (count != nullptr) *count = replicas.size();
    for (const std::string& replica : replicas) {
      outcome = visit(replica);
      if (!outcome.status.ok() && !absl::IsUnavailable(outcome.status)) return outcome;
      reached |= outcome.status.ok();
    }
    return reached ? Outcome{} : outcome;
  });
}

absl::StatusOr<WeightsInfo> Catalog::Put(PutWeightsRequest request, absl::Time deadline) {
  QMM_RETURN_IF_ERROR(CheckUpload(request));
  // What is kept for later must not change, nor hold on to a region.
  for (const auto& [part, bytes] : PartsOf(request)) {
    if (!options_.restore_weights && bytes->placement() != Placement::kDevice) continue;
    const Bytes copy = Bytes::Allocate(bytes->size());
    QMM_RETURN_IF_ERROR(CopyBytes(copy, *bytes));
    *bytes = copy;
  }

  const std::string name = request.name;
  const std::lock_guard changing(ChangeMutex(name));
  Deliveries deliveries;
  WeightsInfo stored;
  const auto deliver = [&](const std::string& replica) {
    const Connection connection = ConnectTo(replica);
    WeightsInfo before;
    Outcome outcome = AskFor(connection, name, deadline, before);
    if (!outcome.status.ok()) return outcome;
    Delivery& delivery = deliveries.try_emplace(replica, Delivery{before}).first->second;
    outcome = Send(connection, request, deadline, stored);
    delivery.taken |= outcome.status.ok();
    delivery.unanswered |=
        absl::IsUnavailable(outcome.status) || absl::IsDeadlineExceeded(outcome.status);
    return outcome;
  };
  size_t replicas = 0;
  if (const absl::Status status = OnEveryReplica(deadline, deliver, &replicas); !status.ok()) {
    const std::string outcome = Withdraw(name, stored.digest, deliveries, replicas);
    return absl::Status(status.code(), absl::StrCat(status.message(), outcome));
  }

  Upload upload = Recall(name);
  for (const auto& [replica, delivery] : deliveries) {
    upload.superseded.insert(delivery.before.digest);
  }
  upload.superseded.insert(std::exchange(upload.digest, stored.digest));
  upload.rows = Rows(stored);
  if (options_.restore_weights) {
    upload.request = std::make_shared<PutWeightsRequest>(std::move(request));
  }
  const std::lock_guard lock(mutex_);
  uploads_[name] = std::move(upload);
  return stored;
}

// Undoes a failed upload, whose digest is known if any replica took it. Returns what to add to the
// error.
std::string Catalog::Withdraw(const std::string& name, const std::string& digest,
                              const Deliveries& deliveries, size_t replicas) {
  int taken = 0;
  int emptied = 0;
  int in_doubt = 0;
  Upload earlier = {.digest = kFailedUpload};
  for (const auto& [replica, delivery] : deliveries) {
    const WeightsInfo& before = delivery.before;
    if (!before.digest.empty()) earlier = {.digest = before.digest, .rows = Rows(before)};
    if (delivery.taken) {
      ++taken;
      const absl::StatusOr<bool> whole = Revert(replica, name, digest, before);
      in_doubt += !whole.ok();
      emptied += !whole.value_or(true);
    } else {
      in_doubt += delivery.unanswered;
    }
  }
  if (in_doubt > 0) {  // calls then insist on what was there before, and put it back if they can
    const std::lock_guard lock(mutex_);
    uploads_.try_emplace(name, std::move(earlier)).first->second.superseded.insert(digest);
  }
  if (replicas == 1 && in_doubt == 0) return "";
  return absl::StrCat(
      "; ", taken, " of ", replicas, " replicas took the upload, and ",
      in_doubt > 0 ? absl::StrCat(in_doubt, " may hold it now") : "none holds it now",
      emptied > 0 ? absl::StrCat("; ", emptied, " lost the weights that it replaced") : "");
}

// Takes the content of `digest` off a replica. Returns false if what it replaced is lost.
absl::StatusOr<bool> Catalog::Revert(const std::string& replica, const std::string& name,
                                     const std::string& digest, const WeightsInfo& before) {
  if (before.digest == digest) return true;
  const Connection connection = ConnectTo(replica);
  WeightsInfo present;
  QMM_RETURN_IF_ERROR(AskFor(connection, name, absl::Now() + options_.timeout, present).status);
  if (present.digest != digest) return true;  // someone else has changed it since

  if (const Upload own = Recall(name); own.request != nullptr && own.digest == before.digest) {
    PutWeightsRequest request = *own.request;
    request.replace = true;
    const absl::Time deadline = absl::Now() + options_.upload_timeout;
    if (Send(connection, request, deadline, present).status.ok()) return true;
  }
  QMM_RETURN_IF_ERROR(AskToDelete(connection, name, absl::Now() + options_.timeout).status);
  return before.digest.empty();
}

absl::Status Catalog::Delete(const std::string& name, absl::Time deadline) {
  QMM_RETURN_IF_ERROR(CheckText("name", name));
  const std::lock_guard changing(ChangeMutex(name));
  absl::Status missing;
  bool deleted = false;
  const absl::Status status = OnEveryReplica(deadline, [&](const std::string& replica) {
    Outcome outcome = AskToDelete(ConnectTo(replica), name, deadline);
    deleted |= outcome.status.ok();
    if (absl::IsNotFound(outcome.status)) missing = std::exchange(outcome.status, {});
    return outcome;
  });
  QMM_RETURN_IF_ERROR(status);
  const std::lock_guard lock(mutex_);
  listed_rows_.erase(name);
  // Weights that calls would have restored were there as far as the caller can tell.
  const auto upload = uploads_.extract(name);
  return deleted || (upload && upload.mapped().request) ? absl::OkStatus() : missing;
}

absl::StatusOr<std::vector<WeightsInfo>> Catalog::List(absl::Time deadline) {
  v1::ListWeightsResponse reply;
  QMM_RETURN_IF_ERROR(RetryPolicy(options_.max_attempts, deadline).Run([&] {
    return Ask(queries_, "ListWeights", {}, deadline, reply);
  }));
  std::vector<WeightsInfo> list;
  std::map<std::string, int64_t> rows;
  for (const v1::WeightsInfo& weights : reply.weights()) {
    rows[weights.name()] = Rows(list.emplace_back(ReadWeightsInfo(weights)));
  }
  const std::lock_guard lock(mutex_);
  listed_rows_.swap(rows);
  return list;
}

absl::StatusOr<ServerInfo> Catalog::GetServerInfo(absl::Time deadline) {
  v1::GetServerInfoResponse reply;
  QMM_RETURN_IF_ERROR(RetryPolicy(options_.max_attempts, deadline).Run([&] {
    return Ask(queries_, "GetServerInfo", {}, deadline, reply);
  }));
  return ReadServerInfo(reply);
}

absl::Status Catalog::CheckHealth(absl::Time deadline) {
  constexpr int kServing = 1;
  google::protobuf::Int32Value reply;  // on the wire, the same as a HealthCheckResponse
  QMM_RETURN_IF_ERROR(Ask(queries_, "/grpc.health.v1.Health/Check", {}, deadline, reply).status);
  if (reply.value() == kServing) return absl::OkStatus();
  return absl::UnavailableError("the server is up but not serving");
}

std::string Catalog::DigestOf(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto upload = uploads_.find(name);
  return upload != uploads_.end() ? upload->second.digest : "";
}

absl::StatusOr<int64_t> Catalog::RowsOf(const std::string& name, absl::Time deadline) {
  for (const bool listed : {false, true}) {
    if (listed) QMM_RETURN_IF_ERROR(List(deadline).status());
    const std::lock_guard lock(mutex_);
    if (const auto own = uploads_.find(name); own != uploads_.end()) return own->second.rows;
    if (const auto rows = listed_rows_.find(name); rows != listed_rows_.end()) return rows->second;
  }
  return absl::NotFoundError(
      absl::StrCat("b.weights: the server has none named \"", absl::Utf8SafeCEscape(name), "\""));
}

absl::StatusOr<bool> Catalog::Restore(const std::string& name, const std::string& replica) {
  const std::lock_guard changing(ChangeMutex(name));
  const Upload upload = Recall(name);
  if (upload.request == nullptr) return false;
  const absl::Time deadline = absl::Now() + options_.upload_timeout;
  const Connection connection = ConnectTo(replica);
  WeightsInfo present;
  QMM_RETURN_IF_ERROR(AskFor(connection, name, absl::Now() + options_.timeout, present).status);
  if (present.digest == upload.digest) return true;
  if (!present.digest.empty() && !upload.superseded.contains(present.digest)) return false;
  if (WasReplaced(name, upload)) return false;

  PutWeightsRequest request = *upload.request;
  request.replace = !present.digest.empty();
  WeightsInfo stored;
  QMM_RETURN_IF_ERROR(Send(connection, request, deadline, stored).status);
  return true;
}

// Whether some replica has another client's content under the name, and none has this upload.
bool Catalog::WasReplaced(const std::string& name, const Upload& upload) const {
  if (address_.single) return false;
  constexpr absl::Duration kPatience = absl::Seconds(2);  // a replica that is silent has no say
  bool replaced = false;
  for (const std::string& replica : address_.ListReplicas()) {
    WeightsInfo present;
    AskFor(ConnectTo(replica), name, absl::Now() + kPatience, present);
    if (present.digest == upload.digest) return false;
    replaced |= !present.digest.empty() && !upload.superseded.contains(present.digest);
  }
  return replaced;
}

Connection Catalog::ConnectTo(const std::string& replica) const {
  if (address_.single || replica.empty() || replica == address_.target) return uploads_connection_;
  return {options_, address_, replica};
}

std::mutex& Catalog::ChangeMutex(const std::string& name) {
  return change_mutexes_[std::hash<std::string>{}(name) % change_mutexes_.size()];
}

Catalog::Upload Catalog::Recall(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto upload = uploads_.find(name);
  return upload != uploads_.end() ? upload->second : Upload{};
}

Outcome Catalog::Send(const Connection& connection, const PutWeightsRequest& request,
                      absl::Time deadline, WeightsInfo& stored) const {
  std::vector<std::pair<Part, Bytes>> chunks;
  for (const auto& [part, bytes] : PartsOf(request)) {
    for (size_t at = 0; at < bytes->size(); at += kChunkBytes) {
      chunks.emplace_back(part, bytes->Slice(at, kChunkBytes));
    }
  }
  BlockingCall call(connection, "PutWeights", deadline);
  bool open = call.Write(RequestWriter().WriteUploadHeader(request), chunks.empty());
  for (size_t i = 0; open && i < chunks.size(); ++i) {
    if (closed_) return {absl::CancelledError("the client is closing")};
    open = call.Write(RequestWriter().WriteUploadChunk(chunks[i].first, chunks[i].second),
                      i + 1 == chunks.size());
  }
  v1::PutWeightsResponse reply;
  Outcome outcome = call.FinishWith(reply);
  if (outcome.status.ok()) stored = ReadWeightsInfo(reply.weights());
  return outcome;
}

}  // namespace qmm::client
