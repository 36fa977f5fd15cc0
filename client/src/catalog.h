// The calls that manage a server, and what the client remembers of the weights that they touch.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "client/src/connection.h"

namespace qmm::client {

// Thread-safe. Every function that takes a deadline waits for the server.
class Catalog {
 public:
  Catalog(const ClientOptions& options, const Address& address);

  // If any replica refuses the upload, none takes it.
  absl::StatusOr<WeightsInfo> Put(PutWeightsRequest request, absl::Time deadline);
  absl::Status Delete(const std::string& name, absl::Time deadline);
  absl::StatusOr<std::vector<WeightsInfo>> List(absl::Time deadline);
  absl::StatusOr<ServerInfo> GetServerInfo(absl::Time deadline);
  absl::Status CheckHealth(absl::Time deadline);

  // Of this client's latest upload under the name, or of what the name held before an upload that
  // failed and may have stayed somewhere. Empty if there was neither.
  std::string DigestOf(const std::string& name);

  // N of the weights, asked for only if it is not remembered.
  absl::StatusOr<int64_t> RowsOf(const std::string& name, absl::Time deadline);

  // Sends this client's upload to a replica that has nothing under the name, or has content that
  // the upload replaced; anyone else's content stays. `present` is whether the replica now has it.
  Outcome Restore(const std::string& name, const std::string& replica, bool& present);

  // Makes uploads, running and later, fail soon.
  void Close() { closed_ = true; }

 private:
  struct Upload {
    // Whether a replica that holds this digest has someone else's content.
    bool IsForeign(const std::string& held) const {
      return !held.empty() && held != digest && !superseded.contains(held);
    }

    std::string digest;
    int64_t rows = 0;
    std::set<std::string> superseded;                  // digests
    std::shared_ptr<const PutWeightsRequest> request;  // if weights are to be restored
  };

  using Missed = std::map<std::string, absl::Status>;  // by replica
  using ChangeLock = std::unique_lock<std::timed_mutex>;

  // What the attempts at one upload have found out.
  struct Delivery {
    WeightsInfo staged;
    Upload earlier;                  // what a replica had under the name
    std::set<std::string> replaced;  // the digests that any had
    bool may_be_held = false;        // a commit was sent
    Missed missed;                   // by the latest attempt
  };

  Outcome Deliver(const PutWeightsRequest& request, absl::Time deadline, Delivery& delivery);
  bool WasReplaced(const std::string& name, const Upload& upload) const;
  Connection ConnectTo(const std::string& replica) const;
  absl::StatusOr<ChangeLock> LockName(const std::string& name, absl::Time deadline);
  Upload Recall(const std::string& name);
  void Remember(const std::string& name, Upload upload);
  void Forget(const std::string& name);
  template <typename Visit>
  Outcome OnEveryReplica(Missed& missed, Visit visit);
  void Report(const Missed& missed) const;

  const ClientOptions& options_;
  const Address& address_;
  const Connection queries_;
  const Connection uploads_connection_;
  std::atomic<bool> closed_ = false;

  // Changes to one name go one at a time, so that a restore never undoes a later upload.
  std::array<std::timed_mutex, 31> change_mutexes_;
  std::mutex mutex_;  // guards the rest
  std::map<std::string, Upload> uploads_;
  std::map<std::string, int64_t> listed_rows_;
};

}  // namespace qmm::client
