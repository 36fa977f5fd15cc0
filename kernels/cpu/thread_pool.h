// A fixed set of threads that share the iterations of one loop at a time.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace qmm::cpu {

class ThreadPool {
 public:
  // `thread` is below threads(). Calls of one loop that run at once have different `thread`s.
  using Body = absl::FunctionRef<void(int64_t index, int thread)>;

  // What helps a loop that is bound by memory. Neither changes what the loop computes.
  struct Hints {
    // Each thread starts on its own share of consecutive indices, and then helps with the others'.
    // Otherwise the threads go through all the indices together.
    bool shares = false;
    // The memory that a thread reads in the next loop, which it prefetches while it has to wait.
    std::optional<absl::FunctionRef<std::span<const uint8_t>(int thread)>> upcoming;
  };

  // Where a thread's share of `count` indices starts.
  static int64_t FirstOfShare(int64_t count, int thread, int threads) {
    return count * thread / threads;
  }

  // The caller of a loop counts as one of the threads. Throws std::system_error.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls `body`, which must not throw, once for each index below `count`, and allocates nothing.
  // Thread-safe: while another loop has the workers, the caller starts alone. It never waits for a
  // worker that has not yet started on the loop, so neither a long loop nor a busy machine slows it
  // past the caller's own pace.
  void ParallelFor(int64_t count, Body body, const Hints& hints);
  void ParallelFor(int64_t count, Body body) { ParallelFor(count, body, {}); }

  // Says that a call's last loop is over. Until the next loop, an idle worker gives way to any
  // thread that wants its core, as the call's local client is about to.
  void Yield() { started_.SetYielding(true); }

 private:
  // Lets threads wait for a change to an atomic: briefly awake, and then asleep.
  class Signal {
   public:
    void Await(absl::FunctionRef<bool()> ready, std::span<const uint8_t> to_prefetch);
    void Wake(int64_t threads);
    // Whether threads that wait awake offer their cores to others.
    void SetYielding(bool yielding) { yielding_.store(yielding, std::memory_order_relaxed); }

   private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<int> sleepers_ = 0;
    std::atomic<bool> yielding_ = false;
  };

  // The indices that no thread has taken yet, from one thread's share or from the whole loop.
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  struct Loop {
    Body body;
    const Hints& hints;
    std::span<Share> shares;

    // Returns what the thread should prefetch.
    std::span<const uint8_t> Run(int thread) const;
  };

  void Work(int thread);
  void Stop();

  std::mutex turn_;
  std::vector<Share> shares_;  // one for each thread, lent to the loop that has the turn
  Signal started_;
  Signal finished_;
  std::atomic<Loop*> loop_ = nullptr;  // open to workers while it is set
  std::atomic<uint64_t> loops_started_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> helpers_ = 0;  // workers that may be looking at loop_
  std::vector<std::thread> workers_;
};

}  // namespace qmm::cpu
