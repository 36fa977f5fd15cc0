#include "kernels/cpu/thread_pool.h"

#include <pthread.h>

#include <algorithm>

namespace qmm::cpu {

ThreadPool::ThreadPool(int threads) : shares_(kMostLoops * threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back(&ThreadPool::Work, this, thread);
    }
  } catch (...) {
    Stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { Stop(); }

void ThreadPool::Stop() {
  stopping_ = true;
  started_.Wake(threads());
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Run(std::span<const Loop> loops) {
  std::unique_lock turn(turn_, std::defer_lock);
  int64_t done = 0;  // of the first loop
  while (true) {
    if (loops.empty()) return;
    const int64_t left = loops.front().count - done;
    if (left > 1 && !workers_.empty() && turn.try_lock()) break;
    if (left > 0) {
      loops.front().body(done++, 0);
    } else {
      if (loops.front().leave) (*loops.front().leave)(0);
      loops = loops.subspan(1);
      done = 0;
    }
  }

  int64_t longest = 0;
  for (size_t i = 0; i < loops.size(); ++i, done = 0) {
    const int64_t left = loops[i].count - done;
    const std::span<Share> shares = SharesOf(loops, i);
    for (int64_t s = 0, count = std::ssize(shares); s < count; ++s) {
      const int64_t end = done + left * (s + 1) / count;
      shares[s].begin = done + left * s / count;
      shares[s].end.store(end, std::memory_order_relaxed);
      shares[s].left.store(end - shares[s].begin, std::memory_order_relaxed);
    }
    longest = std::max(longest, left);
  }
  open_ = &loops;
  started_.SetYielding(false);
  ++turns_started_;
  started_.Wake(longest - 1);
  TakePart(loops, 0);
  // A worker joins helpers_ before it reads open_, so it is either waited for or finds null there.
  open_ = nullptr;
  finished_.Await([this] { return helpers_ == 0; });
}

std::span<ThreadPool::Share> ThreadPool::SharesOf(std::span<const Loop> loops, size_t index) {
  const size_t threads = shares_.size() / kMostLoops;
  return std::span(shares_).subspan(index * threads, loops[index].shares ? threads : 1);
}

void ThreadPool::TakePart(std::span<const Loop> loops, int thread) {
  for (size_t i = 0; i < loops.size(); ++i) {
    const std::span<Share> shares = SharesOf(loops, i);
    for (size_t s = 0; s < shares.size(); ++s) {
      Share& share = shares[(thread + s) % shares.size()];
      // Looking first spares the other threads a write to a share that is finished.
      for (int64_t own = share.begin; share.left.load(std::memory_order_relaxed) > 0; ++own) {
        const int64_t left = share.left--;
        if (left <= 0) break;
        if (loops[i].shares) {
          loops[i].body(s == 0 ? own : --share.end, thread);
        } else {
          loops[i].body(share.end - left, thread);
        }
      }
    }
    if (loops[i].leave) (*loops[i].leave)(thread);
  }
}

void ThreadPool::Work(int thread) {
  pthread_setname_np(pthread_self(), "qmm-cpu");
  for (uint64_t seen = 0;;) {
    started_.Await([&] { return turns_started_ != seen || stopping_; });
    if (stopping_) return;
    seen = turns_started_;
    ++helpers_;
    if (const std::span<const Loop>* loops = open_) TakePart(*loops, thread);
    if (--helpers_ == 0) finished_.Wake(1);
  }
}

}  // namespace qmm::cpu
