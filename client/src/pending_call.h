// A call from its start to its callback, through however many attempts.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "client/src/attempt.h"

namespace qmm::client {

inline absl::Status TraceparentNeedsRpc() {
  return absl::FailedPreconditionError("no channel: only an RPC can carry a traceparent");
}

class PendingCall : public std::enable_shared_from_this<PendingCall> {
 public:
  using Callback = std::function<void(absl::StatusOr<Result>&&)>;

  // With `caller_waits`, the first attempt may take the channel, and then `done` may run on this
  // thread before Start returns.
  static CallHandle Start(Session& session, Request&& request, CallOptions&& options, Callback done,
                          bool caller_waits);

  PendingCall(Session& session, Request&& request, CallOptions&& options, Callback done);

  // Ends the call with `status`, unless it has ended. Thread-safe, even after the session's end.
  void Abort(absl::Status status);

 private:
  // Looks at the calls' deadlines again and again, while there are any. Needs the session's lock.
  static void WatchLater(Session& session);
  void WatchDeadline();
  void ArmIfDueSoon(absl::Time now);

  // Makes an attempt. `slot` is one that the call has waited for. The functions that Send calls
  // return what cancels the attempt, or null if it has ended.
  void Send(bool caller_waits = false, Channel::Lease slot = nullptr);
  Canceller SendRpc();
  Canceller InsistOnChannel(bool caller_waits, Channel::Lease slot);
  // If the channel can carry the call just now, posts it there. Null otherwise.
  std::shared_ptr<Attempt> TryChannel();
  absl::Status Post(const Attempt& attempt);
  Canceller AwaitSlot(std::shared_ptr<Attempt> attempt, bool caller_waits);
  void OnSlotAnswer(const Attempt& attempt);
  // If the call's layer has matrices of others whose digests the catalog lacks, has them listed
  // and the call sent afterwards. Returns whether it does.
  bool AwaitListing();
  void OnAnswer(const Attempt& attempt, const RawReply& answer);
  // After a server refused the call for lack of its weights: has them restored if that is possible.
  void AwaitWeights(const Outcome& refusal);
  void OnRestored(const absl::Status& refusal, const Catalog::Restoration& restore);
  void RetryOrFail(const Outcome& failure);
  void SendAt(absl::Time time);

  // The answer, the deadline and a cancellation race to claim the call. The winner delivers.
  bool Claim();
  bool claimed();
  void Deliver(absl::StatusOr<Result>&& result);

  Session& session_;
  Request request_;
  const CallOptions options_;
  Transport transport_;
  const absl::Time deadline_;
  Callback done_;
  RetryPolicy retry_;
  int renewals_ = 0;
  std::shared_ptr<const Connection> replica_;  // that the next attempt goes to, if not null
  bool asked_for_shapes_ = false;
  bool asked_for_listing_ = false;
  std::list<std::shared_ptr<PendingCall>>::iterator entry_;  // among the session's calls

  std::mutex mutex_;  // guards the rest
  bool claimed_ = false;
  std::optional<TimerThread::Ticket> deadline_ticket_;
  int attempts_ = 0;
  Canceller cancel_attempt_;
};

}  // namespace qmm::client
