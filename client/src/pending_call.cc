#include "client/src/pending_call.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace qmm::client {
namespace {

// How often a call is sent again, beyond its attempts, after its weights or regions were renewed.
// Each time it may meet another replica that needs the same.
constexpr int kMaxRenewals = 16;
// How long a call waits for a restore before it tries another replica.
constexpr absl::Duration kRestorePatience = absl::Milliseconds(250);
// Most calls end long before their deadline, so a call gets a timer only when that is this near.
constexpr absl::Duration kDueSoon = absl::Seconds(1);

// Whether the answer surely fits in a channel's slot.
bool HasSmallAnswer(const Request& request) {
  constexpr size_t kMaxProducts = 64;
  const auto* multi = std::get_if<MultiGemmRequest>(&request);
  return multi != nullptr ? multi->products.size() <= kMaxProducts
                          : !std::holds_alternative<RunOpRequest>(request);
}

}  // namespace

void Session::Shutdown() {
  std::unique_lock lock(mutex);
  *dialer.closed = true;
  const auto unfinished = calls;
  lock.unlock();
  for (const auto& call : unfinished) call->Abort(ClientClosed());
}

void Session::AwaitCallbacks() {
  std::unique_lock lock(mutex);
  idle.wait(lock, [this] { return calls.empty(); });
}

CallHandle PendingCall::Start(Session& session, Request&& request, CallOptions&& options,
                              Callback done, bool caller_waits) {
  const auto call = std::make_shared<PendingCall>(session, std::move(request), std::move(options),
                                                  std::move(done));
  absl::Status status;
  if (!std::ranges::all_of(call->options_.traceparent, absl::ascii_isgraph)) {
    status.Update(absl::InvalidArgumentError("traceparent: expected printable ASCII"));
  }
  std::list<std::shared_ptr<PendingCall>> entry = {call};  // allocated outside the lock
  call->entry_ = entry.begin();
  {
    const std::lock_guard lock(session.mutex);
    session.calls.splice(session.calls.end(), entry);
    if (*session.dialer.closed) status.Update(ClientClosed());
  }
  if (status.ok()) {
    // The first attempt keeps to the deadline for as long as it holds this thread.
    call->Send(caller_waits);
    call->WatchDeadline();
  } else {
    call->Abort(std::move(status));
  }
  return CallHandle(call);
}

PendingCall::PendingCall(Session& session, Request&& request, CallOptions&& options, Callback done)
    : session_(session),
      request_(std::move(request)),
      options_(std::move(options)),
      transport_(options_.transport.value_or(session.dialer.options.transport)),
      deadline_(session.Deadline(options_)),
      done_(std::move(done)),
      retry_(session.dialer.options.max_attempts, deadline_) {}

void PendingCall::WatchLater(Session& session) {
  session.watching = true;
  session.timers.At(absl::Now() + kDueSoon / 2, [&session] {
    const absl::Time now = absl::Now();
    const std::lock_guard lock(session.mutex);
    for (const auto& call : session.calls) call->ArmIfDueSoon(now);
    session.watching = false;
    if (!session.calls.empty()) WatchLater(session);
  });
}

void PendingCall::WatchDeadline() {
  if (claimed()) return;
  ArmIfDueSoon(absl::Now());
  if (session_.watching) return;
  const std::lock_guard lock(session_.mutex);
  if (!session_.watching) WatchLater(session_);
}

// gRPC's own deadline does not cover a streamed call, nor one stuck behind a full socket.
void PendingCall::ArmIfDueSoon(absl::Time now) {
  if (deadline_ - now > kDueSoon) return;
  const std::lock_guard lock(mutex_);
  if (claimed_ || deadline_ticket_) return;
  deadline_ticket_ = session_.timers.At(deadline_, [self = shared_from_this()] {
    self->Abort(absl::DeadlineExceededError("the server did not answer by the call's deadline"));
  });
}

void PendingCall::Abort(absl::Status status) {
  if (!Claim()) return;
  session_.timers.Post([self = shared_from_this(), status = std::move(status)] {
    std::unique_lock lock(self->mutex_);
    const Canceller cancel = std::move(self->cancel_attempt_);
    lock.unlock();
    if (cancel) cancel();
    self->Deliver(status);
  });
}

void PendingCall::Send(bool caller_waits, Channel::Lease slot) {
  std::unique_lock lock(mutex_);
  if (claimed_) return;
  const int number = ++attempts_;
  lock.unlock();

  const absl::Status taken = TakeInputs(session_, request_, transport_, deadline_);
  if (!taken.ok()) return RetryOrFail({taken});
  if (AwaitListing()) return;
  Canceller cancel;
  if (transport_ == Transport::kChannel) {
    cancel = InsistOnChannel(caller_waits, std::move(slot));
  } else if (auto posted =
                 caller_waits && transport_ == Transport::kAuto ? TryChannel() : nullptr) {
    cancel = AwaitSlot(std::move(posted), caller_waits);
  } else {
    cancel = SendRpc();
  }
  if (!cancel) return;

  lock.lock();
  if (claimed_) {
    lock.unlock();
    cancel();
  } else if (number == attempts_) {
    cancel_attempt_ = std::move(cancel);
  }
}

Canceller PendingCall::SendRpc() {
  const auto attempt = std::make_shared<Attempt>(session_, request_, transport_, deadline_);
  auto message =
      attempt->status().ok() ? Encode(attempt->request(), options_.priority) : attempt->status();
  if (!message.ok()) {
    RetryOrFail({message.status()});
    return nullptr;
  }
  return session_.dispatcher.Send({*std::move(message), transport_, options_.priority, deadline_,
                                   options_.traceparent,
                                   [self = shared_from_this(), attempt](const RawReply& answer) {
                                     self->OnAnswer(*attempt, answer);
                                   },
                                   std::move(replica_)});
}

Canceller PendingCall::InsistOnChannel(bool caller_waits, Channel::Lease slot) {
  const auto fail = [this](const absl::Status& status) {
    RetryOrFail({status});
    return nullptr;
  };
  if (!options_.traceparent.empty()) return fail(TraceparentNeedsRpc());
  if (slot == nullptr || !slot->channel().IsOpen()) {
    slot.reset();
    const absl::StatusOr<std::shared_ptr<Channel>> channel = session_.channels.Open(deadline_);
    if (!channel.ok()) return fail(channel.status());
    slot = (*channel)->TryTake();
    if (slot == nullptr) {
      return (*channel)->TakeWhenFree([weak = weak_from_this()](Channel::Lease& offered) {
        const auto self = weak.lock();
        if (self == nullptr || self->claimed()) return;
        self->session_.retries.Post(
            [self, taken = std::make_shared<Channel::Lease>(std::move(offered))] {
              self->Send(/*caller_waits=*/false, std::move(*taken));
            });
      });
    }
  }
  auto attempt =
      std::make_shared<Attempt>(session_, request_, transport_, deadline_, std::move(slot));
  if (const absl::Status posted = Post(*attempt); !posted.ok()) return fail(posted);
  return AwaitSlot(std::move(attempt), caller_waits);
}

std::shared_ptr<Attempt> PendingCall::TryChannel() {
  if (!options_.traceparent.empty() || !HasSmallAnswer(request_)) return nullptr;
  Channel::Lease slot = session_.channels.TryTakeSlot();
  if (slot == nullptr) return nullptr;
  auto attempt =
      std::make_shared<Attempt>(session_, request_, transport_, deadline_, std::move(slot));
  // A result of unknown size has no range, and an RPC's answer says best what is wrong.
  const auto has_range = [](const OutputSlot& output) { return !output.slice.empty(); };
  if (!std::ranges::all_of(attempt->outputs(), has_range) || !Post(*attempt).ok()) return nullptr;
  return attempt;
}

absl::Status PendingCall::Post(const Attempt& attempt) {
  QMM_RETURN_IF_ERROR(attempt.status());
  const ArenaMessage<v1::TaggedCall> call;
  QMM_RETURN_IF_ERROR(EncodeSlices(attempt.request(), options_.priority, *call));
  return attempt.slot().Post(*call, deadline_);
}

Canceller PendingCall::AwaitSlot(std::shared_ptr<Attempt> attempt, bool caller_waits) {
  if (caller_waits && attempt->slot().Await(deadline_)) {
    OnSlotAnswer(*attempt);
    return nullptr;
  }
  // Even after the call has ended, the attempt keeps its slot and memory until the server is done.
  Canceller cancel = attempt->slot().MakeCanceller();
  session_.waiters.Start([self = shared_from_this(), attempt = std::move(attempt)] {
    attempt->slot().Await(absl::InfiniteFuture());
    self->OnSlotAnswer(*attempt);
  });
  return cancel;
}

void PendingCall::OnSlotAnswer(const Attempt& attempt) {
  const ArenaMessage<v1::TaggedAnswer> storage;
  OnAnswer(attempt, attempt.slot().ReadAnswer(*storage));
}

bool PendingCall::AwaitListing() {
  Catalog& catalog = session_.catalog;
  const auto* call = std::get_if<FeedForwardRequest>(&request_);
  if (call == nullptr || !call->weights_digest.empty() || std::exchange(asked_for_listing_, true) ||
      catalog.DigestOf(call->layer) != Catalog::kUnlisted) {
    return false;
  }
  // Whatever comes of it, the server says best what is wrong with the call.
  catalog.Restore(WeightsOf(catalog, request_), "", [weak = weak_from_this()](const auto&) {
    const auto self = weak.lock();
    if (self != nullptr && !self->claimed()) self->SendAt(absl::InfinitePast());
  });
  return true;
}

void PendingCall::OnAnswer(const Attempt& attempt, const RawReply& answer) {
  if (!answer.settled) attempt.Abandon();
  if (answer.status.ok()) {
    if (Claim()) Deliver(ReadResult(answer, attempt.outputs(), session_.copiers));
    return;
  }
  if (claimed()) return;
  const absl::Status& failure = answer.status;
  if (!answer.settled && attempt.WritesCallersMemory()) {
    // After a second attempt had returned, this one could still overwrite the caller's result.
    return Abort({failure.code(), absl::StrCat(failure.message(),
                                               "; the server may yet write to "
                                               "the call's output, so it was not sent again")});
  }
  if (answer.shared_fault) {
    transport_ = Transport::kUnary;  // an RPC fails only for a fault of its own
    return SendAt(absl::InfinitePast());
  }
  if (absl::IsInternal(failure) || renewals_ == kMaxRenewals) return RetryOrFail(answer);
  const bool about_weights = absl::IsNotFound(failure) || absl::IsFailedPrecondition(failure);
  const bool about_shapes = absl::IsInvalidArgument(failure) || absl::IsOutOfRange(failure);
  if (attempt.LostRegion() || (about_weights && attempt.IsOutdated()) ||
      (about_shapes && !std::exchange(asked_for_shapes_, true) && attempt.ForgetShapes())) {
    ++renewals_;
    return SendAt(absl::InfinitePast());
  }
  about_weights ? AwaitWeights(answer) : RetryOrFail(answer);
}

void PendingCall::AwaitWeights(const Outcome& refusal) {
  Catalog& catalog = session_.catalog;
  Wanted wanted = WeightsOf(catalog, request_);
  const bool single = session_.dialer.address.single;
  const auto is_own = [&](const WeightsRef& each) { return !catalog.DigestOf(each.name).empty(); };
  if (wanted.weights.empty() || (single && std::ranges::none_of(wanted.weights, is_own)))
    return Abort(refusal.status);

  // The restore's end or the patience's, whichever comes first, resumes the call.
  const auto resume = [weak = weak_from_this(), resumed = std::make_shared<std::atomic<bool>>()] {
    const auto call = resumed->exchange(true) ? nullptr : weak.lock();
    return call != nullptr && !call->claimed() ? call : nullptr;
  };
  if (!single) {
    transport_ = Transport::kUnary;  // a stream would stay with the replica that refused
    session_.retries.At(absl::Now() + kRestorePatience, [resume] {
      if (const auto call = resume()) call->Send();
    });
  }
  catalog.Restore(std::move(wanted), refusal.peer,
                  [resume, status = refusal.status](const auto& restore) {
                    if (const auto call = resume()) call->OnRestored(status, restore);
                  });
}

void PendingCall::OnRestored(const absl::Status& refusal, const Catalog::Restoration& restore) {
  if (restore.replica) {
    // Left to take turns with other calls, this one could miss that replica every time.
    if (!session_.dialer.address.single) replica_ = restore.replica;
    ++renewals_;
    return SendAt(absl::InfinitePast());
  }
  if (!restore.status.ok()) {
    const std::string message = absl::StrCat(
        refusal.message(), "; and restoring the weights failed: ", restore.status.message());
    return RetryOrFail({{restore.status.code(), message}, restore.retry_after});
  }
  if (absl::StrContains(refusal.message(), restore.lacking)) return Abort(refusal);
  // A server knows only the digest of a whole layer, and the first name that it misses.
  Abort({refusal.code(),
         absl::StrCat(refusal.message(), "; \"", absl::Utf8SafeCEscape(restore.lacking),
                      "\" is missing or has been replaced")});
}

void PendingCall::RetryOrFail(const Outcome& failure) {
  if (const std::optional<absl::Time> next = retry_.Next(failure)) return SendAt(*next);
  Abort(failure.status);
}

void PendingCall::SendAt(absl::Time time) {
  session_.retries.At(time, [weak = weak_from_this()] {
    if (const auto call = weak.lock()) call->Send();
  });
}

bool PendingCall::Claim() {
  const std::lock_guard lock(mutex_);
  return !std::exchange(claimed_, true);
}

bool PendingCall::claimed() {
  const std::lock_guard lock(mutex_);
  return claimed_;
}

void PendingCall::Deliver(absl::StatusOr<Result>&& result) {
  // The call is claimed, so its ticket no longer changes.
  if (deadline_ticket_) session_.timers.Cancel(*deadline_ticket_);
  std::exchange(done_, nullptr)(std::move(result));
  std::list<std::shared_ptr<PendingCall>> entry;  // freed outside the lock
  const std::lock_guard lock(session_.mutex);
  entry.splice(entry.end(), session_.calls, entry_);
  if (*session_.dialer.closed) session_.idle.notify_one();
}

}  // namespace qmm::client
