#include "kernels/cpu/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>

#include "hwy/cache_control.h"
#include "kernels/cpu/kernels.h"

namespace qmm::cpu {
namespace {

// About what it costs to sleep and wake. Spinning this long bridges the gaps between a call's
// loops.
constexpr std::chrono::microseconds kSpinTime(50);
// Few enough that a waiting thread still notices a change at once.
constexpr size_t kPrefetchStep = 16 * kCacheLine;

}  // namespace

void ThreadPool::Signal::Await(absl::FunctionRef<bool()> ready,
                               std::span<const uint8_t> to_prefetch) {
  const auto give_up = std::chrono::steady_clock::now() + kSpinTime;
  do {
    if (ready()) return;
    if (to_prefetch.empty()) {
      yielding_.load(std::memory_order_relaxed) ? std::this_thread::yield() : hwy::Pause();
    }
    const size_t step = std::min(kPrefetchStep, to_prefetch.size());
    for (size_t i = 0; i < step; i += kCacheLine) __builtin_prefetch(&to_prefetch[i], 0, 2);
    to_prefetch = to_prefetch.subspan(step);
  } while (std::chrono::steady_clock::now() < give_up);

  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, ready);
  --sleepers_;
}

void ThreadPool::Signal::Wake(int64_t threads) {
  const int sleepers = sleepers_;
  if (sleepers == 0) return;
  // A sleeper holds the lock until it waits, so taking the lock ensures that it gets the signal.
  mutex_.lock();
  mutex_.unlock();
  if (threads >= sleepers) return changed_.notify_all();
  while (threads-- > 0) changed_.notify_one();
}

std::span<const uint8_t> ThreadPool::Loop::Run(int thread) const {
  for (size_t i = 0; i < shares.size(); ++i) {
    Share& share = shares[(thread + i) % shares.size()];
    // Looking first spares the other threads a write to a share that is finished.
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      if (const int64_t index = share.next++; index < share.end) body(index, thread);
    }
  }
  return hints.upcoming ? (*hints.upcoming)(thread) : std::span<const uint8_t>();
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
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

void ThreadPool::ParallelFor(int64_t count, Body body, const Hints& hints) {
  std::unique_lock turn(turn_, std::defer_lock);
  int64_t done = 0;
  for (; count - done <= 1 || workers_.empty() || !turn.try_lock(); ++done) {
    if (done >= count) return;
    body(done, 0);
  }

  const int64_t left = count - done;
  const int shares = hints.shares ? threads() : 1;
  for (int i = 0; i < shares; ++i) {
    shares_[i].next.store(done + FirstOfShare(left, i, shares), std::memory_order_relaxed);
    shares_[i].end = done + FirstOfShare(left, i + 1, shares);
  }
  Loop loop = {body, hints, std::span(shares_).first(shares)};
  loop_ = &loop;
  started_.SetYielding(false);
  ++loops_started_;
  started_.Wake(left - 1);
  const std::span<const uint8_t> upcoming = loop.Run(0);
  // A worker joins helpers_ before it reads loop_, so it is either waited for or finds null there.
  loop_ = nullptr;
  finished_.Await([this] { return helpers_ == 0; }, upcoming);
}

void ThreadPool::Work(int thread) {
  pthread_setname_np(pthread_self(), "qmm-cpu");
  std::span<const uint8_t> upcoming;  // may be freed meanwhile, which a prefetch does not mind
  for (uint64_t seen = 0;;) {
    started_.Await([&] { return loops_started_ != seen || stopping_; }, upcoming);
    if (stopping_) return;
    seen = loops_started_;
    ++helpers_;
    const Loop* loop = loop_;
    upcoming = loop != nullptr ? loop->Run(thread) : std::span<const uint8_t>();
    if (--helpers_ == 0) finished_.Wake(1);
  }
}

}  // namespace qmm::cpu
