#include "client/src/replicas.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "qmm/v1/qmm.pb.h"

namespace qmm::client {
namespace {

// A replica that is silent for this long counts as frozen.
constexpr absl::Duration kPatience = absl::Seconds(5);

Outcome Silence(const std::string& replica) {
  return {absl::UnavailableError(
      absl::StrCat(replica, " did not answer in ", absl::FormatDuration(kPatience)))};
}

// An empty name asks for all.
Outcome AskForListing(const Connection& connection, const std::string& name, absl::Time deadline,
                      Replicas::Listing& listing) {
  v1::ListWeightsRequest request;
  request.set_name(name);
  v1::ListWeightsResponse reply;
  Outcome outcome = Ask(connection, "ListWeights", request, deadline, reply);
  for (const v1::WeightsInfo& weights : reply.weights()) {
    if (weights.shape().empty()) continue;
    listing[weights.name()] = {weights.digest(), weights.write_id(),
                               static_cast<int64_t>(weights.shape(0))};
  }
  return outcome;
}

}  // namespace

Outcome AskWhatIsHeld(const Connection& connection, const std::string& name, absl::Time deadline,
                      Held& held) {
  Replicas::Listing listing;
  Outcome outcome = AskForListing(connection, name, deadline, listing);
  held = listing[name];
  return outcome;
}

std::vector<std::string> Replicas::List() {
  std::vector<std::string> replicas = dialer_.address.ListReplicas();
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_,
                [&](const auto& entry) { return std::ranges::count(replicas, entry.first) == 0; });
  return replicas;
}

Outcome Replicas::Visit(const std::vector<std::string>& replicas, const std::string& name,
                        absl::Time deadline, Missed& missed, const Action& action) {
  missed.clear();
  Outcome outcome;
  bool reached = false;
  for (const std::string& replica : replicas) {
    outcome = VisitOne(replica, name, deadline, action);
    if (outcome.status.ok()) {
      reached = true;
    } else if (absl::IsUnavailable(outcome.status)) {
      missed[replica] = outcome.status;
    } else {
      return outcome;
    }
  }
  return reached ? Outcome{} : outcome;
}

Outcome Replicas::ListWeights(const std::vector<std::string>& replicas, absl::Time deadline,
                              std::map<std::string, Listing>& listings) {
  const auto list = [&](const std::string& replica, const Connection& connection, const Held&) {
    Listing listing;
    Outcome outcome = AskForListing(connection, "", deadline, listing);
    if (outcome.status.ok()) listings[replica] = std::move(listing);
    return outcome;
  };
  Missed missed;
  // Asking about any one name shows quickly whether a replica is frozen.
  return Visit(replicas, "any", deadline, missed, list);
}

Connection Replicas::ConnectionTo(const std::string& replica) {
  const std::lock_guard lock(mutex_);
  return EntryOf(replica).connection;
}

Replicas::Entry& Replicas::EntryOf(const std::string& replica) {
  if (!entries_.contains(replica)) entries_.emplace(replica, Entry{{dialer_, replica}});
  return entries_.at(replica);
}

Outcome Replicas::VisitOne(const std::string& replica, const std::string& name, absl::Time deadline,
                           const Action& action) {
  std::unique_lock lock(mutex_);
  Entry& entry = EntryOf(replica);
  if (entry.frozen && !entry.connection.TryConnect()) return Silence(replica);
  entry.frozen = false;
  const Connection connection = entry.connection;
  lock.unlock();

  const bool single = dialer_.address.single;
  const absl::Time start = absl::Now();
  const absl::Time limit = single ? deadline : std::min(deadline, start + kPatience);
  Held held;
  Outcome outcome = AskWhatIsHeld(connection, name, limit, held);
  const bool silent = absl::IsDeadlineExceeded(outcome.status) && limit < deadline;
  if (silent) outcome = Silence(replica);
  if (outcome.status.ok()) outcome = action(replica, connection, held);
  if (!absl::IsUnavailable(outcome.status)) return outcome;

  // A new connection tries at once, where the old one would wait out gRPC's backoff.
  const Entry fresh = {{dialer_, replica}, !single && (silent || absl::Now() > start + kPatience)};
  if (fresh.frozen) fresh.connection.TryConnect();
  lock.lock();
  entries_.insert_or_assign(replica, fresh);
  return outcome;
}

}  // namespace qmm::client
