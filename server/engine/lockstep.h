// Brings callers who walk the same weights into step, so that their calls share launches.
//
// There is one rule: a lane is held while callers are on their way to it from behind. That lets a
// follower catch up with its leader, and then keeps the two together, as whichever calls first
// waits for the other. Other lanes run meanwhile.
//
// Holding may leave the streams idle, so it has a budget. The time that walkers' batches save, over
// running their calls one by one, is paid in. The time that a stream has no walker to run is taken
// out. So calls are held only while the walkers get about as much done as they could at best
// without batching, and not on a device that has time to spare.
//
// Callers who stay with one lane have a rule of their own, in regulars.h.
#pragma once

#include <cstdint>
#include <vector>

#include "server/base/clock.h"
#include "server/engine/walks.h"

namespace qmm::server {

class Lockstep {
 public:
  // `streams` is how many of these batches run at once.
  explicit Lockstep(int streams) : streams_(streams), idle_since_(streams) {}

  // These are as in Walks. `due` is when the batch could have started, had a stream been free.
  void Arrive(StopId id, TimePoint now) { walks_.Arrive(id, now); }
  void Start(StopId id, TimePoint due, TimePoint now);
  void Finish(StopId id, int64_t calls, Duration took, TimePoint now);
  void Vacate(StopId id) { walks_.Vacate(id); }

  // Until when the lane of `id` should wait, as things stand. TimePoint::min() if it should not.
  TimePoint HoldUntil(StopId id) const;

 private:
  const int streams_;
  Walks walks_;
  Duration budget_{};                  // of idle time, summed over the streams
  int64_t stakes_ = 0;                 // paid since a batch last saved much
  std::vector<TimePoint> idle_since_;  // when streams last finished a walker's batch, oldest first
  TimePoint settled_;                  // when a walker's batch last started or finished
};

}  // namespace qmm::server
