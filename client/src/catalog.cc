#include "client/src/catalog.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/src/encode.h"
#include "client/src/layer.h"
#include "client/src/upload.h"
#include "kernels/base/status_macros.h"
#include "proto/codec/layer_digest.h"

namespace qmm::client {
namespace {

// No weights have this digest, and the server quotes it when it refuses the call.
constexpr char kFailedUpload[] = "none, as the upload failed";

// Far more than any server accepts, so the names of a larger layer are not worth going through.
constexpr uint32_t kMaxExperts = 1 << 16;

// A restore of more names than this starts with one listing of everything that a replica has.
constexpr size_t kMostAskedByName = 8;

uint64_t NewWriteId() {
  std::random_device random;
  return uint64_t{random()} << 32 | random() | 1;  // never 0, which has the server pick one
}

}  // namespace

absl::StatusOr<WeightsInfo> Catalog::Put(PutWeightsRequest request, absl::Time deadline) {
  const ClientOptions& options = dialer_.options;
  QMM_RETURN_IF_ERROR(PrepareUpload(request, options.restore_weights));
  const std::string name = request.name;
  QMM_ASSIGN_OR_RETURN(ChangeLock changing, LockName(name, deadline));
  Delivery delivery = {.write = {.id = NewWriteId()}, .earlier = {kFailedUpload}};
  absl::Status status = RetryPolicy(options.max_attempts, deadline).Run([&] {
    return Deliver(request, deadline, delivery);
  });
  const std::shared_ptr<Write> previous = Find(name);
  if (!status.ok()) {
    if (!delivery.may_be_held) return status;
    // Calls insist on what was there before, so that the failed upload answers none of them.
    const Held& earlier = delivery.earlier;
    if (previous == nullptr)
      Record(name, std::make_shared<Write>(Write{earlier.digest, earlier.rows}));
    return absl::Status(status.code(),
                        absl::StrCat(status.message(), "; a server may hold the upload"));
  }

  const auto write = std::make_shared<Write>(std::move(delivery.write));
  write->digest = delivery.staged.digest;
  write->rows = delivery.staged.shape.empty() ? 0 : delivery.staged.shape[0];
  if (previous != nullptr) {
    write->supersedes.swap(previous->supersedes);  // so that the smaller set is the one merged
    write->supersedes.merge(previous->supersedes);
    write->supersedes.insert(previous->id);
  }
  write->supersedes.erase(0);
  if (options.restore_weights) write->request = std::move(request);
  Record(name, write);
  changing.unlock();
  Report(delivery.missed);
  return std::move(delivery.staged);
}

// One attempt: no replica is told to commit until all that can be reached have staged the upload.
Outcome Catalog::Deliver(const PutWeightsRequest& request, absl::Time deadline,
                         Delivery& delivery) {
  Write& write = delivery.write;
  v1::PutWeightsRequest header = *EncodeUploadHeader(request);
  header.set_write_id(write.id);
  std::map<std::string, StagedUpload> uploads;  // by replica
  const auto stage = [&](const std::string& replica, const Connection& connection,
                         const Held& held) {
    write.supersedes.insert(held.write_id);
    if (!held.digest.empty() && !delivery.may_be_held) delivery.earlier = held;
    const auto [upload, is_new] = uploads.try_emplace(replica, connection, deadline);
    Outcome staging = is_new ? upload->second.Stage(header, request) : Outcome{};
    if (!staging.status.ok()) uploads.erase(upload);
    return staging;
  };
  Outcome outcome =
      replicas_.Visit(replicas_.List(), request.name, deadline, delivery.missed, stage);
  if (!outcome.status.ok()) return outcome;

  delivery.may_be_held = true;
  for (auto& [replica, upload] : uploads) upload.StartCommit();
  for (auto& [replica, upload] : uploads) {
    outcome = upload.FinishCommit();
    if (!outcome.status.ok()) {  // which is no different from a replica that was down
      delivery.missed[replica] = outcome.status;
      continue;
    }
    delivery.staged = upload.weights();
    write.taken_by.insert(upload.server_id());
    write.supersedes.insert(upload.replaced_write_id());
  }
  return write.taken_by.empty() ? outcome : Outcome{};
}

absl::Status Catalog::Delete(const std::string& name, absl::Time deadline) {
  QMM_RETURN_IF_ERROR(CheckText("name", name));
  QMM_ASSIGN_OR_RETURN(ChangeLock changing, LockName(name, deadline));
  v1::DeleteWeightsRequest request;
  request.set_name(name);
  absl::Status missing;
  // Weights that calls would have restored were there as far as the caller can tell.
  const std::shared_ptr<Write> own = Find(name);
  bool deleted = own != nullptr && own->request;
  const auto remove = [&](const std::string&, const Connection& connection, const Held&) {
    v1::DeleteWeightsResponse reply;
    Outcome outcome = Ask(connection, "DeleteWeights", request, deadline, reply);
    deleted |= outcome.status.ok();
    if (absl::IsNotFound(outcome.status)) missing = std::exchange(outcome.status, {});
    return outcome;
  };
  Replicas::Missed missed;
  QMM_RETURN_IF_ERROR(RetryPolicy(dialer_.options.max_attempts, deadline).Run([&] {
    return replicas_.Visit(replicas_.List(), name, deadline, missed, remove);
  }));
  Record(name, nullptr);
  changing.unlock();
  Report(missed);
  return deleted ? absl::OkStatus() : missing;
}

absl::StatusOr<std::set<std::string>> Catalog::ListNames(absl::Time deadline) {
  std::map<std::string, Replicas::Listing> listings;
  QMM_RETURN_IF_ERROR(RetryPolicy(dialer_.options.max_attempts, deadline).Run([&] {
    return replicas_.ListWeights(replicas_.List(), deadline, listings);
  }));
  std::set<std::string> names;
  for (const auto& [replica, listing] : listings) {
    for (const auto& [name, held] : listing) names.insert(name);
  }
  return names;
}

std::string Catalog::DigestOf(const std::string& name) {
  const std::shared_ptr<Write> write = Find(name);
  return write != nullptr ? write->digest : "";
}

std::string Catalog::DigestOf(const FeedForwardLayer& layer) {
  const auto key =
      std::tie(layer.gate, layer.up, layer.down, layer.first_expert, layer.expert_count);
  const std::lock_guard lock(mutex_);
  if (const auto known = layer_digests_.find(key); known != layer_digests_.end())
    return known->second;
  const auto is_others = [&](const std::string& name) { return !writes_.contains(name); };
  if (layer.expert_count > kMaxExperts || ForEachMatrix(layer, is_others))
    return layer_digests_[key] = "";
  LayerDigester digester;
  const bool complete = ForEachMatrix(layer, [&](const std::string& name) {
    if (is_others(name) && !listed_digests_.contains(name)) return false;
    digester.Add(is_others(name) ? listed_digests_[name] : writes_[name]->digest);
    return true;
  });
  return layer_digests_[key] = complete ? digester.Finish() : kUnlisted;
}

absl::StatusOr<int64_t> Catalog::RowsOf(const WeightsRef& weights, absl::Time deadline) {
  const auto& [name, digest] = weights;
  const std::shared_ptr<Write> own = Find(name);
  if (own != nullptr && own->digest == digest) return own->rows;
  std::unique_lock lock(mutex_);
  if (const auto rows = listed_rows_.find(name); rows != listed_rows_.end()) return rows->second;
  lock.unlock();

  QMM_RETURN_IF_ERROR(CheckText("weights", name));
  Held held;
  QMM_RETURN_IF_ERROR(AskWhatIsHeld(queries_, name, deadline, held).status);
  if (held.digest.empty()) return 0;  // the call itself will be refused, and say why
  lock.lock();
  return listed_rows_[name] = held.rows;
}

void Catalog::ForgetRows(const std::string& name) {
  const std::lock_guard lock(mutex_);
  listed_rows_.erase(name);
}

void Catalog::Restore(Wanted wanted, const std::string& peer, Restored done) {
  std::string key = dialer_.address.listable() ? "" : peer;
  absl::StrAppend(&key, "\n", wanted.layer_digest);
  for (const auto& [name, digest] : wanted.weights) absl::StrAppend(&key, "\n", name, "\n", digest);
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = restoring_.try_emplace(std::move(key));
  entry->second.push_back(std::move(done));
  if (!is_new) return;
  restorer_.Post([this, at = entry, wanted = std::move(wanted), peer] {
    const Restoration result = RestoreAll(wanted, peer);
    std::unique_lock finishing(mutex_);
    const auto waiting = restoring_.extract(at);
    finishing.unlock();
    for (const Restored& each : waiting.mapped()) each(result);
  });
}

Catalog::Restoration Catalog::RestoreAll(const Wanted& wanted, const std::string& peer) {
  // Where only gRPC knows the replicas, uploads follow the calls to them.
  const std::vector<std::string> replicas =
      dialer_.address.listable() || peer.empty() ? replicas_.List() : std::vector{peer};
  std::map<std::string, Replicas::Listing> listings;
  if (wanted.weights.size() > kMostAskedByName) {
    const absl::Time deadline = DeadlineAfter(dialer_.options.upload_timeout);
    // A busy server sheds a long listing, but not a name.
    if (!replicas_.ListWeights(replicas, deadline, listings).status.ok()) listings.clear();
  }
  // The replicas that have all the wanted weights so far, each with its digests of them.
  std::map<std::string, std::vector<std::string>> ready;
  for (const std::string& replica : replicas) ready.try_emplace(replica);
  for (const WeightsRef& weights : wanted.weights) {
    Holdings found;
    for (auto& [replica, listing] : listings) found[replica] = listing[weights.name];
    std::string own = DigestOf(weights.name);
    const auto lacks_own = [&](const auto& each) { return each.second.digest != own; };
    Outcome outcome;
    if (listings.empty() || (!own.empty() && std::ranges::any_of(found, lacks_own))) {
      outcome = RestoreOne(weights, replicas, found, own);
    }
    const std::string& digest = weights.digest.empty() ? own : weights.digest;
    for (auto& [replica, digests] : ready) digests.push_back(found[replica].digest);
    std::erase_if(ready, [&](const auto& each) {
      return each.second.back().empty() || (!digest.empty() && each.second.back() != digest);
    });
    if (ready.empty()) return {outcome, nullptr, weights.name};
  }
  for (const auto& [replica, digests] : ready) {
    LayerDigester digester;
    for (const std::string& digest : digests) digester.Add(digest);
    if (!wanted.layer_digest.empty() && digester.Finish() != wanted.layer_digest) continue;
    RecordListed(wanted.weights, digests);
    return {{}, std::make_shared<Connection>(replicas_.ConnectionTo(replica))};
  }
  return {};
}

Outcome Catalog::RestoreOne(const WeightsRef& weights, const std::vector<std::string>& replicas,
                            Holdings& found, std::string& own_digest) {
  found.clear();
  const absl::Time deadline = DeadlineAfter(dialer_.options.upload_timeout);
  const absl::StatusOr<ChangeLock> changing = LockName(weights.name, deadline);
  if (!changing.ok()) return {changing.status()};
  const auto note = [&](const std::string& replica, const Connection&, const Held& held) {
    found[replica] = held;
    return Outcome{};
  };
  Replicas::Missed missed;
  Outcome outcome = replicas_.Visit(replicas, weights.name, deadline, missed, note);
  if (!outcome.status.ok()) found.clear();
  const std::shared_ptr<Write> write = Find(weights.name);
  own_digest = write ? write->digest : "";
  const bool is_wanted = weights.digest.empty() || weights.digest == own_digest;
  if (!outcome.status.ok() || !write || !write->request || !is_wanted) return outcome;
  return PutBack(*write, found, deadline);
}

// Offers the write to the replicas that lack it, and commits it only if none of them shows that
// someone has replaced or deleted it. After such a sign, the write is not offered again.
Outcome Catalog::PutBack(Write& write, Holdings& found, absl::Time deadline) {
  const auto give_up = [&] {
    write.request.reset();
    return Outcome{};
  };
  if (std::ranges::any_of(found, [&](const auto& each) { return write.IsForeign(each.second); }))
    return give_up();
  v1::PutWeightsRequest header = *EncodeUploadHeader(*write.request);
  header.clear_replace();
  header.set_write_id(write.id);
  v1::Restore& restore = *header.mutable_restore();
  for (const uint64_t server : write.taken_by) restore.add_taken_by(server);

  Outcome failure;
  std::map<Held*, StagedUpload> uploads;
  for (auto& [replica, held] : found) {
    if (held.digest == write.digest) continue;
    restore.clear_supersedes();
    if (!held.digest.empty()) restore.add_supersedes(held.write_id);
    const auto upload = uploads.try_emplace(&held, replicas_.ConnectionTo(replica), deadline).first;
    Outcome staging = upload->second.Stage(header, *write.request);
    if (staging.status.ok()) continue;
    if (absl::IsAlreadyExists(staging.status)) return give_up();
    failure = std::move(staging);
    uploads.erase(upload);
  }
  for (auto& [held, upload] : uploads) upload.StartCommit();
  for (auto& [held, upload] : uploads) {
    if (Outcome commit = upload.FinishCommit(); !commit.status.ok()) {
      failure = std::move(commit);
      continue;
    }
    write.taken_by.insert(upload.server_id());
    *held = {write.digest, write.id, write.rows};
  }
  return failure;
}

void Catalog::RecordListed(const std::vector<WeightsRef>& weights,
                           const std::vector<std::string>& digests) {
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < weights.size(); ++i) {
    if (std::exchange(listed_digests_[weights[i].name], digests[i]) != digests[i])
      layer_digests_.clear();
  }
}

absl::StatusOr<Catalog::ChangeLock> Catalog::LockName(const std::string& name,
                                                      absl::Time deadline) {
  ChangeLock lock(change_mutexes_[std::hash<std::string>{}(name) % change_mutexes_.size()],
                  absl::ToChronoTime(deadline));
  if (lock) return lock;
  return absl::DeadlineExceededError("the time ran out behind this client's change to weights");
}

std::shared_ptr<Catalog::Write> Catalog::Find(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto write = writes_.find(name);
  return write != writes_.end() ? write->second : nullptr;
}

void Catalog::Record(const std::string& name, std::shared_ptr<Write> write) {
  const std::lock_guard lock(mutex_);
  writes_.erase(name);
  if (write != nullptr) writes_.emplace(name, std::move(write));
  listed_digests_.erase(name);
  listed_rows_.erase(name);
  layer_digests_.clear();
}

void Catalog::Report(const Replicas::Missed& missed) const {
  if (!dialer_.options.on_missed_replica) return;
  for (const auto& [replica, why] : missed) dialer_.options.on_missed_replica(replica, why);
}

}  // namespace qmm::client
