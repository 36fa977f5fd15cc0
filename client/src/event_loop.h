// Threads that serve a completion queue. gRPC's own callback threads would do, but they cannot be
// sized, and older releases let them sleep through the first answer after a pause.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "client/src/scheduler.h"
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

  // 0 threads chooses by the machine.
  explicit EventLoop(int threads) {
    if (threads == 0) threads = std::clamp<int>(std::thread::hardware_concurrency() / 4, 1, 4);
    for (int i = 0; i < threads; ++i) {
      threads_.emplace_back([this] {
        on_client_thread = true;
        void* tag = nullptr;
        for (bool ok = false; queue_.Next(&tag, &ok);) static_cast<Event*>(tag)->Happen(ok);
      });
    }
  }

  // Waits for every Use to end.
  ~EventLoop() {
    std::unique_lock lock(mutex_);
    unused_.wait(lock, [this] { return uses_ == 0; });
    queue_.Shutdown();
    for (std::thread& thread : threads_) thread.join();
  }

 private:
  grpc::CompletionQueue queue_;
  std::mutex mutex_;
  std::condition_variable unused_;
  int uses_ = 0;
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
