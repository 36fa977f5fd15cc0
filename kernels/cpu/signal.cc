#include "kernels/cpu/signal.h"

#include <algorithm>
#include <chrono>
#include <thread>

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

void Signal::Await(absl::FunctionRef<bool()> ready, std::span<const uint8_t> upcoming) {
  auto give_up = std::chrono::steady_clock::now() + kSpinTime;
  bool yields = false;
  do {
    if (ready()) return;
    // The gap between two calls starts here, however long the last task of the first one took.
    if (!yields && yielding_.load(std::memory_order_relaxed)) {
      yields = true;
      give_up = std::chrono::steady_clock::now() + kSpinTime;
    }
    if (upcoming.empty()) yields ? std::this_thread::yield() : hwy::Pause();
    const size_t step = std::min(kPrefetchStep, upcoming.size());
    for (size_t i = 0; i < step; i += kCacheLine) __builtin_prefetch(&upcoming[i], 0, 2);
    upcoming = upcoming.subspan(step);
  } while (std::chrono::steady_clock::now() < give_up);

  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, ready);
  --sleepers_;
}

void Signal::Wake(int64_t threads) {
  const int sleepers = sleepers_;
  if (sleepers == 0) return;
  // A sleeper holds the lock until it waits, so taking the lock ensures that it gets the signal.
  mutex_.lock();
  mutex_.unlock();
  if (threads >= sleepers) return changed_.notify_all();
  while (threads-- > 0) changed_.notify_one();
}

}  // namespace qmm::cpu
