// Lets threads wait for a change to an atomic: briefly awake, and then asleep.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <span>

#include "absl/functional/function_ref.h"

namespace qmm::cpu {

// The change and `ready` must both use sequentially consistent operations.
class Signal {
 public:
  // A thread that has to wait prefetches `upcoming` meanwhile.
  void Await(absl::FunctionRef<bool()> ready, std::span<const uint8_t> upcoming = {});
  // Call this after the change.
  void Wake(int64_t threads = INT64_MAX);
  // Whether threads that wait awake offer their cores to others.
  void SetYielding(bool yielding) { yielding_.store(yielding, std::memory_order_relaxed); }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_ = 0;
  std::atomic<bool> yielding_ = false;
};

}  // namespace qmm::cpu
