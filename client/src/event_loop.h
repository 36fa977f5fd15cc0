// Threads that serve a completion queue. gRPC's own callback threads would do, but they cannot be
// sized, and older releases let them sleep through the first answer after a pause.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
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

  explicit EventLoop(int threads) {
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

}  // namespace qmm::client
