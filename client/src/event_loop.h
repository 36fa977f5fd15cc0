// Threads that serve a completion queue. gRPC's own callback threads would do, but they cannot be
// sized, and older releases let them sleep through the first answer after a pause.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "client/src/dispatcher.h"
#include "grpcpp/completion_queue.h"

namespace qmm::client {

class EventLoop {
 public:
  // What every tag on the queue points to.
  class Event {
   public:
    virtual void Happen(bool ok) = 0;

   protected:
    ~Event() = default;
  };

  // Held by whatever may yet start an operation on the queue.
  class Use {
   public:
    explicit Use(EventLoop& loop) : loop_(loop) {
      const std::lock_guard lock(loop_.mutex_);
      ++loop_.uses_;
    }
    Use(const Use&) = delete;
    ~Use() {
      const std::lock_guard lock(loop_.mutex_);
      if (--loop_.uses_ == 0) loop_.unused_.notify_one();
    }
    grpc::CompletionQueue* queue() const { return &loop_.queue_; }

   private:
    EventLoop& loop_;
  };

  // The load that one thread or one connection carries before another shares it. Spreading less
  // than this only moves each call to a core whose caches are cold.
  static constexpr int kShare = 8;
  static int LoadOf(size_t call_bytes) { return call_bytes > kLargeBytes ? kShare : 1; }
  static int SharesOf(int load) { return (load + kShare - 1) / kShare; }

  explicit EventLoop(const ClientOptions& options);
  // Waits for every Use to end.
  ~EventLoop();

  // Keeps count of the calls in flight, by which threads join in. Returns the new load.
  int AddLoad(int change);

 private:
  void Lead(absl::Duration spin);
  void Help(int rank);

  grpc::CompletionQueue queue_;
  std::atomic<int> load_ = 0;
  std::mutex mutex_;  // guards uses_ and closed_
  std::condition_variable unused_;
  std::vector<std::condition_variable> wanted_;  // by rank
  int uses_ = 0;
  bool closed_ = false;
  std::vector<std::thread> threads_;
};

// An operation of `Owner` that keeps it alive until `kHandler` has run.
template <typename Owner, void (Owner::*kHandler)(bool ok)>
class Step final : EventLoop::Event {
 public:
  void* Tag(std::shared_ptr<Owner> owner) {
    owner_ = std::move(owner);
    return static_cast<Event*>(this);
  }

 private:
  void Happen(bool ok) override { (std::exchange(owner_, nullptr).get()->*kHandler)(ok); }

  std::shared_ptr<Owner> owner_;
};

}  // namespace qmm::client
