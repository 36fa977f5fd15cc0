#include "server/edge/stream_call.h"

#include <deque>

#include "proto/wire/stream_limits.h"
#include "server/edge/service_call.h"

namespace qmm::server {
namespace {

constexpr size_t kQuickToStageBytes = 64 << 10;

struct Response : Outgoing {
  int answers = 0;
};

class StreamCall final : public LastingCall {
 public:
  StreamCall(Inlet inlet, Site& site) : LastingCall(inlet, site, Rpc::kStreamCalls) {}

 private:
  void Request(void* tag) override {
    site_.service.RequestStreamCalls(&context_, &stream_, &queue_, &queue_, tag);
  }

  void OnArrival() override {
    const absl::Status status = Admit();
    caller_ = Describe();
    caller_.staged_bytes = &staged_bytes_;
    Lock lock(mutex_);
    if (!status.ok()) closing_ = status;
    arrived_ = true;
    Advance(lock);
  }

  void OnRead(bool ok) {
    if (!ok) return Close(absl::OkStatus());
    const Received request(request_);
    const size_t bytes = request.rope().size();
    Lock lock(mutex_);
    if (ended_) return;  // by a drain, which the client will retry
    // The next message is read while this one is staged. But starting a read writes a window update
    // to the socket, which a lone call need not wait for.
    const bool read_ahead = calls_ > 0 || bytes > kQuickToStageBytes;
    calls_ += kMaxCallsPerMessage;  // until they have been counted
    bytes_ += bytes;
    if (read_ahead) {
      reading_ = false;
      Advance(lock);
    }
    if (lock) lock.unlock();

    const absl::StatusOr<int> calls = ServeStreamed(
        site_.api, request.rope(), caller_,
        [self = Share(this)](const absl::Status&, const Reply& reply) { self->Send(reply); });
    if (!calls.ok()) Record(calls.status());

    lock.lock();
    if (!calls.ok()) closing_ = calls.status();
    if (!read_ahead) reading_ = false;
    calls_ += calls.value_or(0) - kMaxCallsPerMessage;
    bytes_ -= bytes;
    Advance(lock);
  }

  void Send(const Reply& reply) {
    Outgoing response(reply);
    Lock lock(mutex_);
    bytes_ += response.bytes;
    if (unsent_.empty() || unsent_.back().bytes + response.bytes > kMaxSharedMessageBytes) {
      unsent_.emplace_back();
    }
    unsent_.back().Join(std::move(response));
    ++unsent_.back().answers;
    Advance(lock);
  }

  void OnWrite(bool ok) {
    StopWaitingForClient();
    Lock lock(mutex_);
    if (const auto sent = std::exchange(being_sent_, std::nullopt)) Forget(*sent);
    if (!ok) {
      broken_ = true;
      closing_ = absl::CancelledError("the client stopped reading");
    }
    Advance(lock);
  }

  // Reads and writes may go all the way to the socket, so they start without the lock.
  void Advance(Lock& lock) override {
    if (!arrived_) return;
    for (; broken_ && !unsent_.empty(); unsent_.pop_front()) Forget(unsent_.front());
    if (calls_ == 0) EndIfClosing(stream_);
    const bool read = !closing_ && !reading_ && calls_ < site_.max_stream_calls &&
                      std::cmp_less(bytes_ + staged_bytes_, site_.max_stream_bytes);
    const bool write = !being_sent_ && !unsent_.empty();
    reading_ |= read;
    std::vector<grpc::Slice> slices;
    if (write) {
      slices = std::move(unsent_.front().slices);
      being_sent_ = std::move(unsent_.front());
      unsent_.pop_front();
      StartWaitingForClient();
    }
    lock.unlock();
    if (write) stream_.Write({slices.data(), slices.size()}, write_.Tag(Share(this)));
    if (read) stream_.Read(&request_, read_.Tag(Share(this)));
  }

  void Forget(const Response& response) {
    calls_ -= response.answers;
    bytes_ -= response.bytes;
  }

  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_{&context_};
  Caller caller_;
  grpc::ByteBuffer request_;
  std::deque<Response> unsent_;
  std::optional<Response> being_sent_;  // without its slices, which gRPC has
  int calls_ = 0;                       // that were read, and whose answers are not yet written
  size_t bytes_ = 0;                    // of requests not yet staged, and answers not yet written
  std::atomic<int64_t> staged_bytes_ = 0;
  bool arrived_ = false;
  bool reading_ = false;
  bool broken_ = false;
  Completion<StreamCall, &StreamCall::OnRead> read_;
  Completion<StreamCall, &StreamCall::OnWrite> write_;
};

}  // namespace

std::shared_ptr<ServerCall> MakeStreamCall(Inlet inlet, Site& site) {
  return std::make_shared<StreamCall>(inlet, site);
}

}  // namespace qmm::server
