// Each replica by itself, for the calls that must reach all of them.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "client/src/connection.h"

namespace qmm::client {

// What a replica has under a name. The digest is empty if it has nothing.
struct Held {
  std::string digest;
  uint64_t write_id = 0;
  int64_t rows = 0;
};

Outcome AskWhatIsHeld(const Connection& connection, const std::string& name, absl::Time deadline,
                      Held& held);

// Thread-safe. A frozen replica is waited for once, and passed over until it answers again.
class Replicas {
 public:
  using Missed = std::map<std::string, absl::Status>;  // by replica
  using Listing = std::map<std::string, Held>;         // by name
  using Action = std::function<Outcome(const std::string& replica, const Connection&, const Held&)>;

  explicit Replicas(const Dialer& dialer) : dialer_(dialer) {}

  // A gRPC target for each replica, as of now.
  std::vector<std::string> List();

  // Asks each replica in turn what it has under the name, and runs `action` with that. Replicas
  // that are out of reach go into `missed`. Fails if all are, and stops at any other failure.
  Outcome Visit(const std::vector<std::string>& replicas, const std::string& name,
                absl::Time deadline, Missed& missed, const Action& action);

  // Puts all that each replica within reach has in `listings`. Fails as Visit does.
  Outcome ListWeights(const std::vector<std::string>& replicas, absl::Time deadline,
                      std::map<std::string, Listing>& listings);

  // The latest connection to the replica.
  Connection ConnectionTo(const std::string& replica);

 private:
  struct Entry {
    Connection connection;
    bool frozen = false;  // until the connection is ready, which takes an answer from the replica
  };

  Entry& EntryOf(const std::string& replica);  // needs the lock
  Outcome VisitOne(const std::string& replica, const std::string& name, absl::Time deadline,
                   const Action& action);

  const Dialer& dialer_;
  std::mutex mutex_;  // guards the rest
  std::map<std::string, Entry> entries_;
};

}  // namespace qmm::client
