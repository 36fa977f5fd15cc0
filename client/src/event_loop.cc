#include "client/src/event_loop.h"

#include <algorithm>
#include <chrono>

#include "client/src/scheduler.h"

namespace qmm::client {

EventLoop::EventLoop(const ClientOptions& options)
    : wanted_(options.threads > 0 ? options.threads : std::clamp(SpareCores(), 1, 4)) {
  threads_.emplace_back(&EventLoop::Lead, this,
                        SpareCores() > 0 ? options.spin : absl::ZeroDuration());
  for (int rank = 1; rank < std::ssize(wanted_); ++rank) {
    threads_.emplace_back(&EventLoop::Help, this, rank);
  }
}

EventLoop::~EventLoop() {
  std::unique_lock lock(mutex_);
  unused_.wait(lock, [this] { return uses_ == 0; });
  closed_ = true;
  lock.unlock();
  queue_.Shutdown();
  for (std::condition_variable& wanted : wanted_) wanted.notify_one();
  for (std::thread& thread : threads_) thread.join();
}

int EventLoop::AddLoad(int change) {
  const int load = load_ += change;
  const int threads = std::min<int>(SharesOf(load), wanted_.size());
  for (int rank = std::max(SharesOf(load - change), 1); rank < threads; ++rank) {
    const std::lock_guard lock(mutex_);
    wanted_[rank].notify_one();
  }
  return load;
}

void EventLoop::Lead(absl::Duration spin) {
  on_client_thread = true;
  auto spin_until = std::chrono::steady_clock::time_point::min();
  while (true) {
    const gpr_timespec patience = std::chrono::steady_clock::now() < spin_until
                                      ? gpr_time_0(GPR_CLOCK_MONOTONIC)
                                      : gpr_inf_future(GPR_CLOCK_MONOTONIC);
    void* tag = nullptr;
    bool ok = false;
    const auto next = queue_.AsyncNext(&tag, &ok, patience);
    if (next == grpc::CompletionQueue::SHUTDOWN) return;
    if (next == grpc::CompletionQueue::TIMEOUT) continue;
    static_cast<Event*>(tag)->Happen(ok);
    spin_until = std::chrono::steady_clock::now() + absl::ToChronoNanoseconds(spin);
  }
}

void EventLoop::Help(int rank) {
  on_client_thread = true;
  const gpr_timespec patience = gpr_time_from_millis(100, GPR_TIMESPAN);
  while (true) {
    // It stays until the load is well under its mark, so as not to come and go with each call.
    if (load_ <= rank * kShare - kShare / 2) {
      std::unique_lock lock(mutex_);
      wanted_[rank].wait(lock, [&] { return closed_ || SharesOf(load_) > rank; });
    }
    void* tag = nullptr;
    bool ok = false;
    const auto next =
        queue_.AsyncNext(&tag, &ok, gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), patience));
    if (next == grpc::CompletionQueue::SHUTDOWN) return;
    if (next == grpc::CompletionQueue::GOT_EVENT) static_cast<Event*>(tag)->Happen(ok);
  }
}

}  // namespace qmm::client
