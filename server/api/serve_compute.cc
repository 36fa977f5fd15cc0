// The life of a compute call: decode, admit, place and copy, queue, and encode the reply.
#include <algorithm>
#include <memory>
#include <utility>

#include "kernels/base/status_macros.h"
#include "proto/codec/arena_message.h"
#include "proto/codec/stream_limits.h"
#include "proto/transport/channel_layout.h"
#include "server/api/api.h"
#include "server/api/fields.h"
#include "server/api/prepared_call.h"
#include "server/base/errors.h"

namespace qmm::server {
namespace {

// It decides what a reply is: the method's response, a StreamCallsResponse or a TaggedAnswer. The
// last two carry errors too.
enum class Transport { kUnary, kStream, kChannel };

class ComputeJob final : public Job, public std::enable_shared_from_this<ComputeJob> {
 public:
  ComputeJob(const Api& api, Transport transport, std::shared_ptr<PreparedCall> prepared,
             Caller caller, Respond respond)
      : api_(api),
        transport_(transport),
        prepared_(std::move(prepared)),
        call_(api.telemetry, prepared_->method, std::move(caller), std::move(respond)) {
    liveness = call_.caller.liveness;
    spin = call_.caller.spin;
    call_.record.on_channel = transport == Transport::kChannel;
  }

  // Submits the job, or finishes it if it was not `decoded` or is shed. The call's inline bytes
  // count from `offset` in `request`.
  void Start(const absl::Status& decoded, const Request& request = nullptr, size_t offset = 0) {
    const absl::Status admitted = decoded.ok() ? Admit() : decoded;
    admitted.ok() ? PlaceAndSubmit(request, offset, /*may_allocate=*/false) : Finish(admitted);
  }

  const Caller& caller() const { return call_.caller; }

 private:
  // What the reply keeps until it has been sent.
  struct ReplyMemory {
    Quota::Share metadata;
    Lease pinned;
  };

  absl::Status Admit() {
    plan = prepared_->plan;
    priority = prepared_->priority;
    QMM_RETURN_IF_ERROR(api_.engine.scheduler->Admit(*this));
    QMM_ASSIGN_OR_RETURN(memory_->metadata,
                         api_.engine.CountMetadata(prepared_->metadata_bytes(), priority));
    return absl::OkStatus();
  }

  // Whether `lease` has the bytes now. If not, the pool has to allocate first.
  absl::StatusOr<bool> Borrow(BufferPool& pool, int64_t bytes, bool may_allocate, Lease& lease) {
    if (bytes == 0 || lease) return true;
    QMM_ASSIGN_OR_RETURN(
        lease, may_allocate ? pool.Acquire(bytes, priority) : pool.TryAcquire(bytes, priority));
    return lease != nullptr;
  }

  void PlaceAndSubmit(const Request& request, size_t offset, bool may_allocate) {
    Engine& engine = api_.engine;
    const Placement placement(*plan, prepared_->sources.shared);
    CountQueued(placement.host_bytes());
    absl::StatusOr<bool> placed =
        Borrow(engine.pinned, placement.host_bytes(), may_allocate, memory_->pinned);
    if (placed.value_or(false)) {
      placed = Borrow(engine.device_scratch, placement.device_bytes(), may_allocate, scratch_);
    }
    if (!placed.ok()) return Finish(engine.scheduler->Report(placed.status()));
    if (!*placed) {
      return engine.background.Post([self = shared_from_this(), request, offset] {
        self->PlaceAndSubmit(request, offset, /*may_allocate=*/true);
      });
    }
    bindings = placement.Bind({memory_->pinned.get(), Memory::kPinned}, scratch_.get());
    if (request) CopyInlineInputs(engine, prepared_->sources, bindings.buffers, *request, offset);
    engine.scheduler->Submit(shared_from_this());
  }

  void CountQueued(int64_t bytes) {
    const int64_t change = bytes - std::exchange(queued_bytes_, bytes);
    if (call_.caller.queued_bytes != nullptr) *call_.caller.queued_bytes += change;
  }

  void OnFinish(const absl::Status& status, const JobStats& stats) override {
    const TimePoint finished = Clock::now();
    Reply reply = status.ok() ? Encode(stats) : EncodeError(status);
    call_.record.method = prepared_->method;
    call_.record.subject = prepared_->subject;
    call_.record.decode = submitted - call_.arrived;
    call_.record.stats = stats;
    call_.record.encode = Clock::now() - finished;
    CountQueued(0);
    call_.Record(status);
    call_.Send(transport_ == Transport::kStream ? absl::OkStatus() : status, std::move(reply));
  }

  Reply Encode(const JobStats& stats) {
    PreparedCall& prepared = *prepared_;
    prepared.Complete(*this, stats);
    std::vector<std::string_view> payloads;
    payloads.reserve(prepared.sources.inline_outputs.size());
    for (const SlotId slot : prepared.sources.inline_outputs) {
      payloads.emplace_back(static_cast<const char*>(bindings.buffers[slot].data),
                            plan->slots()[slot].bytes);
    }
    Reply reply = SerializeSkeleton(
        transport_ == Transport::kUnary ? *prepared.response : Envelope(*prepared.streamed),
        payloads);
    reply.owner = std::move(memory_);
    return reply;
  }

  Reply EncodeError(const absl::Status& status) const {
    if (transport_ == Transport::kUnary) return {};
    v1::StreamCallsResponse streamed;
    v1::TaggedAnswer& answer = *streamed.add_answers();
    answer.set_tag(prepared_->answer.tag());
    v1::CallError& error = *answer.mutable_error();
    error.set_code(status.raw_code());
    error.set_message(WireMessage(status));
    if (const auto overload = GetOverload(status)) {
      error.set_retry_after_millis(overload->retry_after.count());
    }
    return SerializeSkeleton(Envelope(streamed));
  }

  const google::protobuf::Message& Envelope(const v1::StreamCallsResponse& streamed) const {
    if (transport_ == Transport::kStream) return streamed;
    return streamed.answers(0);
  }

  const Api& api_;
  const Transport transport_;
  const std::shared_ptr<PreparedCall> prepared_;
  Call call_;
  std::shared_ptr<ReplyMemory> memory_ = std::make_shared<ReplyMemory>();
  Lease scratch_;
  int64_t queued_bytes_ = 0;  // this job's part of the caller's count
};

absl::Status PrepareForChannel(const Api& api, std::string_view request, const Caller& caller,
                               PreparedCall& prepared) {
  const ArenaMessage<v1::TaggedCall> envelope;
  QMM_RETURN_IF_ERROR(ParseSkeleton(Rope(request), *envelope));
  QMM_RETURN_IF_ERROR(prepared.Decode(api, *envelope, caller.liveness));
  if (caller.gpu) QMM_RETURN_IF_ERROR(prepared.sources.exact_outputs);
  for (const BufferSources::InlineInput& input : prepared.sources.inline_inputs) {
    if (input.bytes.size > 0) return Invalid(input.field, "expected a slice, on a channel");
  }
  for (const SlotId slot : prepared.sources.inline_outputs) {
    if (prepared.plan->slots()[slot].bytes == 0) continue;
    return Invalid("output", "expected a slice for every output, on a channel");
  }
  // The answer grows by its statistics, and SerializeSkeleton may widen the lengths in each tensor.
  const size_t answer_bytes =
      prepared.answer.ByteSizeLong() + 64 + 16 * prepared.plan->slots().size();
  if (answer_bytes <= sizeof(ChannelSlot::answer)) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the answer may take ", answer_bytes,
                                                   " bytes, and a channel's slot holds ",
                                                   sizeof(ChannelSlot::answer)));
}

}  // namespace

void ServeCompute(const Api& api, Method method, const Request& request, Caller caller,
                  Respond respond) {
  const auto prepared = std::make_shared<PreparedCall>(method);
  const auto job = std::make_shared<ComputeJob>(api, Transport::kUnary, prepared, std::move(caller),
                                                std::move(respond));
  const ArenaMessage<v1::TaggedCall> envelope;
  const absl::Status parsed = ParseSkeleton(*request, NewRequest(method, *envelope));
  job->Start(parsed.ok() ? prepared->Decode(api, *envelope, job->liveness) : parsed, request);
}

std::shared_ptr<PreparedCall> ServeOnChannel(const Api& api,
                                             const absl::StatusOr<std::string_view>& request,
                                             Caller caller, Respond respond) {
  const auto prepared = std::make_shared<PreparedCall>(Method::kStreamCalls);
  const auto job = std::make_shared<ComputeJob>(api, Transport::kChannel, prepared,
                                                std::move(caller), std::move(respond));
  const absl::Status decoded =
      request.ok() ? PrepareForChannel(api, *request, job->caller(), *prepared) : request.status();
  job->Start(decoded);
  // What a plugin's operation plans may depend on more than its request and its weights.
  return decoded.ok() && prepared->method != Method::kRunOp ? prepared : nullptr;
}

void ServeAgain(const Api& api, std::shared_ptr<PreparedCall> prepared, Caller caller,
                Respond respond) {
  std::make_shared<ComputeJob>(api, Transport::kChannel, std::move(prepared), std::move(caller),
                               std::move(respond))
      ->Start(absl::OkStatus());
}

absl::StatusOr<StreamedCalls> StreamedCalls::Parse(Request request) {
  StreamedCalls calls;
  QMM_ASSIGN_OR_RETURN(calls.calls_, SplitStreamedCalls(*request));
  if (calls.left() < 1 || calls.left() > kMaxCallsPerMessage) {
    return Invalid("calls", "expected 1 to ", kMaxCallsPerMessage, ", got ", calls.left());
  }
  calls.request_ = std::move(request);
  return calls;
}

absl::Status StreamedCalls::ServeNext(const Api& api, Caller caller, Respond respond) {
  const Extent bytes = calls_[next_++];
  const ArenaMessage<v1::TaggedCall> envelope;
  QMM_RETURN_IF_ERROR(ParseSkeleton(request_->Part(bytes.offset, bytes.size), *envelope));
  caller.liveness.deadline =
      std::min(caller.liveness.deadline, DeadlineAfter(arrived_, envelope->timeout_micros()));
  const auto prepared = std::make_shared<PreparedCall>(Method::kStreamCalls);
  const auto job = std::make_shared<ComputeJob>(api, Transport::kStream, prepared,
                                                std::move(caller), std::move(respond));
  job->Start(prepared->Decode(api, *envelope, job->liveness), request_, bytes.offset);
  return absl::OkStatus();
}

}  // namespace qmm::server
