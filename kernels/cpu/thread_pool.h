// A fixed set of threads that share the iterations of loops, for one caller at a time.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/cpu/signal.h"

namespace qmm::cpu {

class ThreadPool {
 public:
  // `thread` is below threads(). One caller's calls that run at once have different `thread`s.
  using Body = absl::FunctionRef<void(int64_t index, int thread)>;

  // Calls `body`, which must not throw, once for each index below `count`.
  struct Loop {
    int64_t count;
    Body body;
    // Each thread starts on its own share of consecutive indices, and then helps with the others'
    // from their ends, which leaves their runs unbroken. Otherwise the threads go through all the
    // indices together.
    bool shares = false;
    // Called by each thread after its last `body`, and perhaps by threads that had none.
    std::optional<absl::FunctionRef<void(int thread)>> leave = std::nullopt;
  };

  // The caller of a loop counts as one of the threads. Throws std::system_error.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Runs loops with no barrier between them. A thread starts on a loop once every index of the loop
  // before has been taken, so a body may wait for the work of an earlier loop. Allocates nothing.
  //
  // Thread-safe: while another caller has the workers, this one starts alone. It never waits for a
  // worker that has not yet joined it, so neither a long loop nor a busy machine slows it past the
  // caller's own pace.
  template <size_t kCount>
  void ParallelFor(const Loop (&loops)[kCount]) {
    static_assert(kCount <= kMostLoops);
    Run(loops);
  }
  void ParallelFor(int64_t count, Body body, bool shares = false) {
    ParallelFor({Loop{count, body, shares}});
  }

  // Says that a call's last loop is over. Until the next loop, an idle worker gives way to any
  // thread that wants its core, as the call's local client is about to.
  void Yield() { started_.SetYielding(true); }

 private:
  static constexpr size_t kMostLoops = 3;

  // The indices that no thread has taken yet, from one thread's share or from the whole loop.
  // Counting `left` down earns a thread one of them.
  struct alignas(64) Share {
    std::atomic<int64_t> left;
    int64_t begin;
    std::atomic<int64_t> end;
  };

  void Run(std::span<const Loop> loops);
  std::span<Share> SharesOf(std::span<const Loop> loops, size_t index);
  void TakePart(std::span<const Loop> loops, int thread);
  void Work(int thread);
  void Stop();

  std::mutex turn_;
  std::vector<Share> shares_;  // by loop and thread, lent to the caller that has the turn
  Signal started_;
  Signal finished_;
  std::atomic<const std::span<const Loop>*> open_ = nullptr;  // the loops that workers may join
  std::atomic<uint64_t> turns_started_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> helpers_ = 0;  // workers that may be looking at open_
  std::vector<std::thread> workers_;
};

}  // namespace qmm::cpu
