// Gathers the regulars of one lane: callers who call on it again as soon as they are answered.
//
// Left alone they split into two groups, one running while the other waits, and each launch reads
// the weights for only some of them. The two groups add up to a steady number, as other traffic
// does not. So after a batch the lane waits briefly for that many calls, as long as they do come.
#pragma once

#include <cstdint>

#include "server/base/clock.h"

namespace qmm::server {

class Regulars {
 public:
  // A call has joined the lane.
  void Arrive(TimePoint now);
  // A batch has left the lane, and later has been answered. `alone` is how long one call takes.
  void Start() { queued_ = 0; }
  void Finish(int64_t calls, Duration took, Duration alone, TimePoint now);

  // Until when the lane should wait for them. TimePoint::min() if it should not.
  TimePoint HoldUntil() const { return Awaits() ? deadline_ : TimePoint::min(); }

 private:
  // Whether some of the regulars are missing.
  bool Awaits() const;

  int64_t queued_ = 0;       // calls since the latest batch started
  TimePoint deadline_;       // soon after the latest batch finished
  int64_t present_ = 0;      // calls that were queued then, or have come by the deadline
  int64_t count_ = 0;        // of the regulars
  bool together_ = false;    // whether the latest batch had them all
  int evidence_ = 0;         // that there are so many, and that they come in time
  int penalty_ = 1;          // off the evidence, if the next wait is in vain
  Duration further_call_{};  // what each call after the first adds to a batch's time
};

}  // namespace qmm::server
