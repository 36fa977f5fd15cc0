#include "server/edge/reactors.h"

#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/core/errors.h"

namespace qmm::server {
namespace {

using grpc::ByteBuffer;
using Lock = std::unique_lock<std::mutex>;

// Takes over a message's slices, so that gRPC gets its memory back as soon as they are staged
// rather than when the call ends.
class Received {
 public:
  explicit Received(const ByteBuffer* message) {
    if (!message->Dump(&slices_).ok()) return;
    const_cast<ByteBuffer*>(message)->Clear();
    for (const grpc::Slice& slice : slices_) {
      rope_.Append({reinterpret_cast<const char*>(slice.begin()), slice.size()});
    }
  }
  const Rope& rope() const { return rope_; }

 private:
  std::vector<grpc::Slice> slices_;
  Rope rope_;
};

// The slices of tensors point at their pinned memory, and keep it leased until they are sent.
ByteBuffer ToByteBuffer(const Reply& reply) {
  using Owner = std::shared_ptr<void>;
  std::vector<grpc::Slice> slices;
  slices.reserve(2 * reply.splices.size() + 1);
  size_t done = 0;
  for (const auto& [at, bytes] : reply.splices) {
    slices.emplace_back(reply.text.data() + done, at - done);
    slices.emplace_back(
        const_cast<char*>(bytes.data()), bytes.size(),
        [](void* owner) { delete static_cast<Owner*>(owner); }, new Owner(reply.owner));
    done = at;
  }
  slices.emplace_back(reply.text.data() + done, reply.text.size() - done);
  return {slices.data(), slices.size()};
}

absl::Status ShuttingDown() { return absl::UnavailableError("the server is shutting down"); }

template <typename GrpcReactor>
class Reactor : public GrpcReactor, public LiveCalls::Member {
 public:
  Reactor(Site& site, Rpc rpc, grpc::CallbackServerContext* context)
      : site_(site), rpc_(rpc), context_(*context) {
    caller_.cancelled = cancelled_;
    caller_.trace_id = TraceId(Header("traceparent"));
    if (const auto due = context->deadline(); due != std::chrono::system_clock::time_point::max()) {
      caller_.deadline = Clock::now() + (due - std::chrono::system_clock::now());
    }
    if (rpc == Rpc::kOpenRegion || rpc == Rpc::kGetServerInfo) {
      caller_.local = IsLocalAddress(context->peer());
    }
  }

  void Cancel() final { context_.TryCancel(); }
  void OnCancel() override { *cancelled_ = true; }
  void OnDone() override {
    site_.live.Remove(*this);
    delete this;
  }

 protected:
  absl::Status Admit() {
    absl::Status status = site_.tokens.Check(
        Header("authorization"), rpc_ == Rpc::kPutWeights || rpc_ == Rpc::kDeleteWeights);
    if (status.ok() && !site_.live.Add(*this)) status = ShuttingDown();
    if (!status.ok()) site_.api.telemetry.RecordCall({rpc_, caller_.trace_id}, status);
    return status;
  }

  // The reactor may be gone by the time that this returns.
  void End(const absl::Status& status) {
    if (absl::IsResourceExhausted(status)) {
      const std::optional<Overload> overload = GetOverload(status);
      context_.AddTrailingMetadata("grpc-retry-pushback-ms",
                                   overload ? std::to_string(overload->retry_after.count()) : "-1");
    }
    this->Finish({static_cast<grpc::StatusCode>(status.code()), WireMessage(status)});
  }

  // For an RPC with a single response.
  Respond RespondInto(ByteBuffer* response) {
    return [this, response](const absl::Status& status, const Reply& reply) {
      if (status.ok()) *response = ToByteBuffer(reply);
      StartWaitingForClient();
      End(status);
    };
  }

  // Whether a worker has taken `serve` over, for a request that is quick to stage.
  bool HandedOver(const Received& request, const std::function<void()>& serve) {
    constexpr size_t kSmallRequestBytes = 64 << 10;
    return request.rope().size() <= kSmallRequestBytes &&
           site_.api.engine.scheduler->TryPrepareOnWorker(serve);
  }

  Site& site_;
  const Rpc rpc_;
  grpc::CallbackServerContext& context_;
  Caller caller_;

 private:
  std::string_view Header(const char* name) const {
    const auto found = context_.client_metadata().find(name);
    if (found == context_.client_metadata().end()) return {};
    return {found->second.data(), found->second.size()};
  }

  const std::shared_ptr<std::atomic<bool>> cancelled_ = std::make_shared<std::atomic<bool>>();
};

class UnaryReactor final : public Reactor<grpc::ServerUnaryReactor> {
 public:
  UnaryReactor(Site& site, Rpc rpc, grpc::CallbackServerContext* context, const ByteBuffer* request,
               ByteBuffer* response)
      : Reactor(site, rpc, context) {
    absl::Status status = Admit();
    if (status.ok() && !request->Valid())
      status = absl::CancelledError("the request never arrived");
    if (!status.ok()) {
      End(status);
      return;
    }
    const auto received = std::make_shared<Received>(request);
    const std::function<void()> serve = [this, received, response] {
      (IsCompute(rpc_) ? ServeCompute : ServeControl)(site_.api, rpc_, received->rope(),
                                                      std::move(caller_), RespondInto(response));
    };
    if (!IsCompute(rpc) || !HandedOver(*received, serve)) serve();
  }

  // OnDone and OnCancel are trivial, so as for gRPC's default reactor they need no other thread.
  bool InternalInlineable() override { return true; }
};

class UploadReactor final : public Reactor<grpc::ServerReadReactor<ByteBuffer>> {
 public:
  UploadReactor(Site& site, grpc::CallbackServerContext* context, ByteBuffer* response)
      : Reactor(site, Rpc::kPutWeights, context) {
    if (const absl::Status status = Admit(); !status.ok()) {
      End(status);
      return;
    }
    upload_ = Upload::Start(site.api, caller_, RespondInto(response));
    Read();
  }

  void OnReadDone(bool ok) override {
    StopWaitingForClient();
    const absl::Status status = ok ? upload_->Add(Received(&message_).rope())
                                : context_.IsCancelled()
                                    ? absl::CancelledError("the upload was abandoned")
                                    : absl::OkStatus();
    if (!status.ok()) {
      upload_->Abandon(status);
    } else if (ok) {
      Read();
    } else {
      upload_->Commit();
    }
  }

 private:
  void Read() {
    StartWaitingForClient();
    StartRead(&message_);
  }

  std::unique_ptr<Upload> upload_;
  ByteBuffer message_;
};

// A reactor that several threads act on. gRPC never runs a reaction within a call that starts an
// operation, so those may be made with the lock held.
template <typename GrpcReactor>
class LockedReactor : public Reactor<GrpcReactor> {
 public:
  using Reactor<GrpcReactor>::Reactor;

  void Drain() final { Close(ShuttingDown()); }
  void OnCancel() final {
    Reactor<GrpcReactor>::OnCancel();
    Close(absl::CancelledError("the call was cancelled"));
  }
  void OnDone() final {
    mutex_.lock();  // the thread that finished the call may still hold it
    mutex_.unlock();
    Reactor<GrpcReactor>::OnDone();
  }

 protected:
  // The call ends with the first status given, once it is idle.
  void Close(const absl::Status& status) {
    Lock lock(mutex_);
    if (!closing_) closing_ = status;
    Advance(lock);
  }

  // Needs the lock.
  void EndIfClosing() {
    if (closing_ && !std::exchange(ended_, true)) this->End(*closing_);
  }

  // Starts whatever can start, and may release the lock. The reactor may be gone after that.
  virtual void Advance(Lock& lock) = 0;

  std::mutex mutex_;  // guards these, and the subclass's state
  std::optional<absl::Status> closing_;
  bool ended_ = false;
};

class RegionReactor final : public LockedReactor<grpc::ServerWriteReactor<ByteBuffer>> {
 public:
  RegionReactor(Site& site, grpc::CallbackServerContext* context, const ByteBuffer* request)
      : LockedReactor(site, Rpc::kOpenRegion, context) {
    if (const absl::Status status = Admit(); !status.ok()) {
      OnOpened(status, {});
      return;
    }
    ServeOpenRegion(
        site.api, Received(request).rope(), caller_,
        [this](const absl::Status& status, Reply reply) { OnOpened(status, std::move(reply)); });
  }

  bool is_region() const override { return true; }

 private:
  void OnOpened(const absl::Status& status, Reply reply) {
    Lock lock(mutex_);
    opening_ = false;
    if (status.ok()) {
      description_ = ToByteBuffer(reply);
      region_ = std::move(reply.owner);
      StartWrite(&description_);
    } else {
      closing_ = status;
    }
    Advance(lock);
  }

  void Advance(Lock& /*lock*/) override {
    if (!opening_) EndIfClosing();
  }

  bool opening_ = true;
  ByteBuffer description_;
  std::shared_ptr<void> region_;
};

class StreamReactor final : public LockedReactor<grpc::ServerBidiReactor<ByteBuffer, ByteBuffer>> {
 public:
  StreamReactor(Site& site, grpc::CallbackServerContext* context)
      : LockedReactor(site, Rpc::kStreamCalls, context) {
    caller_.staged_bytes = &staged_bytes_;
    if (const absl::Status status = Admit(); !status.ok()) {
      Close(status);
      return;
    }
    Lock lock(mutex_);
    Advance(lock);
  }

  void OnReadDone(bool ok) override {
    if (!ok) return Close(absl::OkStatus());
    const auto request = std::make_shared<Received>(&request_);
    Lock lock(mutex_);
    if (ended_) return;  // by a drain, which the client will retry
    ++unanswered_;
    bytes_ += static_cast<int64_t>(request->rope().size());
    lock.unlock();

    // Either way, the next message is read while this one is staged.
    const std::function<void()> serve = [this, request] { Serve(request->rope()); };
    const bool handed_over = HandedOver(*request, serve);
    lock.lock();
    reading_ = false;
    Advance(lock);
    if (lock) lock.unlock();
    if (!handed_over) serve();
  }

  void OnWriteDone(bool ok) override {
    StopWaitingForClient();
    Lock lock(mutex_);
    writing_ = false;
    bytes_ -= static_cast<int64_t>(unsent_.front().Length());
    unsent_.pop_front();
    if (!ok) {
      broken_ = true;
      closing_ = absl::CancelledError("the client stopped reading");
    }
    Advance(lock);
  }

 private:
  void Serve(const Rope& request) {
    const auto bytes = static_cast<int64_t>(request.size());
    const absl::Status parsed = ServeStreamed(
        site_.api, request, caller_, [this, bytes](const absl::Status&, const Reply& reply) {
          Answer(bytes, ToByteBuffer(reply));
        });
    if (parsed.ok()) return;
    site_.api.telemetry.RecordCall({rpc_, caller_.trace_id}, parsed);
    Lock lock(mutex_);
    --unanswered_;
    closing_ = parsed;
    Advance(lock);
  }

  void Answer(int64_t request_bytes, ByteBuffer response) {
    Lock lock(mutex_);
    --unanswered_;
    bytes_ += static_cast<int64_t>(response.Length()) - request_bytes;
    unsent_.emplace_back().Swap(&response);
    Advance(lock);
  }

  void Advance(Lock& lock) override {
    if (broken_) unsent_.clear();
    const int64_t calls = unanswered_ + std::ssize(unsent_);
    if (!closing_ && !reading_ && calls < site_.max_stream_calls &&
        bytes_ + staged_bytes_ < site_.max_stream_bytes) {
      reading_ = true;
      StartRead(&request_);
    }
    if (calls == 0) EndIfClosing();
    if (writing_ || unsent_.empty()) return;
    writing_ = true;
    StartWaitingForClient();
    const ByteBuffer* response = &unsent_.front();
    grpc::WriteOptions options;
    if (unsent_.size() > 1) options.set_buffer_hint();  // so that they share a system call
    lock.unlock();                                      // a write may go all the way to the socket
    StartWrite(response, options);
  }

  ByteBuffer request_;
  std::deque<ByteBuffer> unsent_;  // the first is being written
  int64_t unanswered_ = 0;
  int64_t bytes_ = 0;  // of unanswered requests and unsent responses
  std::atomic<int64_t> staged_bytes_ = 0;
  bool reading_ = false;
  bool writing_ = false;
  bool broken_ = false;
};

}  // namespace

grpc::ServerUnaryReactor* StartUnary(Site& site, Rpc rpc, grpc::CallbackServerContext* context,
                                     const ByteBuffer* request, ByteBuffer* response) {
  return new UnaryReactor(site, rpc, context, request, response);
}

grpc::ServerBidiReactor<ByteBuffer, ByteBuffer>* StartStreamCalls(
    Site& site, grpc::CallbackServerContext* context) {
  return new StreamReactor(site, context);
}

grpc::ServerReadReactor<ByteBuffer>* StartPutWeights(Site& site,
                                                     grpc::CallbackServerContext* context,
                                                     ByteBuffer* response) {
  return new UploadReactor(site, context, response);
}

grpc::ServerWriteReactor<ByteBuffer>* StartOpenRegion(Site& site,
                                                      grpc::CallbackServerContext* context,
                                                      const ByteBuffer* request) {
  return new RegionReactor(site, context, request);
}

}  // namespace qmm::server
