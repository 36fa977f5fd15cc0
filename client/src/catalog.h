// Changes to the weights on every replica, and the memory of them that lets a replica catch up.
// docs/client.md states the rules, which the Python client follows too.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "client/src/replicas.h"
#include "client/src/timer_thread.h"

namespace qmm::client {

// The weights that a call needs. An empty digest in `weights` stands for this client's upload, or
// for any content if it made none.
struct Wanted {
  std::vector<WeightsRef> weights;
  std::string layer_digest;  // of all of them together, if the caller gave one
};

// Thread-safe. Every function that takes a deadline waits for the server.
class Catalog {
 public:
  // No layer has this digest, so a server refuses a call that carries it.
  static constexpr char kUnlisted[] = "none, as a matrix was missing";

  explicit Catalog(const Dialer& dialer) : dialer_(dialer), queries_(dialer), replicas_(dialer) {}

  // If any replica refuses the upload, none takes it.
  absl::StatusOr<WeightsInfo> Put(PutWeightsRequest request, absl::Time deadline);
  absl::Status Delete(const std::string& name, absl::Time deadline);

  // The names that any replica within reach has.
  absl::StatusOr<std::set<std::string>> ListNames(absl::Time deadline);

  // For questions that any replica can answer.
  const Connection& queries() const { return queries_; }

  // What this client's calls insist on: the digest of its latest upload under the name, or of what
  // the name held before an upload that failed and may have stayed. Empty if there was neither.
  std::string DigestOf(const std::string& name);
  // Empty unless some of the layer's matrices have such a digest. The others count with the content
  // that the latest Restore found them to have, and until it has found them this is kUnlisted.
  std::string DigestOf(const FeedForwardLayer& layer);

  // N of the weights, or 0 if there are none. The server is asked once, and again after ForgetRows.
  absl::StatusOr<int64_t> RowsOf(const WeightsRef& weights, absl::Time deadline);
  void ForgetRows(const std::string& name);

  // What came of a restore. It has an error if sending failed, so that another try may help.
  struct Restoration : Outcome {
    std::shared_ptr<const Connection> replica;  // one that now has all that is wanted, if any does
    std::string lacking;  // or else the name, if any, under which none has what is wanted
  };
  using Restored = std::function<void(const Restoration&)>;

  // Starts sending this client's uploads to the replicas that lost or missed them. `peer` is the
  // replica that refused a call. Calls that want the same share one restore. `done` runs on another
  // thread.
  void Restore(Wanted wanted, const std::string& peer, Restored done);

 private:
  // This client's latest upload under a name. Hold LockName(name) to use `taken_by`, `supersedes`
  // or `request`; the other members never change.
  struct Write {
    // Whether a replica has content that this write neither has nor replaced.
    bool IsForeign(const Held& held) const {
      return !held.digest.empty() && held.digest != digest && !supersedes.contains(held.write_id);
    }

    std::string digest;
    int64_t rows = 0;
    uint64_t id = 0;
    std::set<uint64_t> taken_by;               // the servers that committed it
    std::set<uint64_t> supersedes;             // the writes that it is known to replace
    std::optional<PutWeightsRequest> request;  // for as long as it may be restored
  };

  // What the attempts at one upload have found out.
  struct Delivery {
    Write write;
    WeightsInfo staged;
    Held earlier;              // what a replica had under the name
    bool may_be_held = false;  // a commit was sent
    Replicas::Missed missed;   // by the latest attempt
  };

  using Holdings = std::map<std::string, Held>;  // under one name, by replica
  using ChangeLock = std::unique_lock<std::timed_mutex>;
  using LayerKey = std::tuple<std::string, std::string, std::string, uint32_t, uint32_t>;

  Outcome Deliver(const PutWeightsRequest& request, absl::Time deadline, Delivery& delivery);
  Restoration RestoreAll(const Wanted& wanted, const std::string& peer);
  // Tells what the replicas within reach then have, and the name's DigestOf at that moment.
  Outcome RestoreOne(const WeightsRef& weights, const std::vector<std::string>& replicas,
                     Holdings& found, std::string& own_digest);
  Outcome PutBack(Write& write, Holdings& found, absl::Time deadline);
  void RecordListed(const std::vector<WeightsRef>& weights,
                    const std::vector<std::string>& digests);

  absl::StatusOr<ChangeLock> LockName(const std::string& name, absl::Time deadline);
  std::shared_ptr<Write> Find(const std::string& name);
  void Record(const std::string& name, std::shared_ptr<Write> write);  // null forgets the name
  void Report(const Replicas::Missed& missed) const;

  const Dialer& dialer_;
  const Connection queries_;
  Replicas replicas_;

  // Changes to one name go one at a time, so that a restore never undoes a later upload.
  std::array<std::timed_mutex, 31> change_mutexes_;
  std::mutex mutex_;  // guards the maps
  std::map<std::string, std::shared_ptr<Write>> writes_;
  std::map<LayerKey, std::string, std::less<>> layer_digests_;
  std::map<std::string, std::string> listed_digests_;
  std::map<std::string, int64_t> listed_rows_;
  std::map<std::string, std::vector<Restored>> restoring_;  // by what is wanted
  TimerThread restorer_;                                    // last, so that it stops first
};

}  // namespace qmm::client
