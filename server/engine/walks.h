// Learns where callers are in the models that they walk, from nothing but the times of their calls.
//
// A caller that decodes a model calls on the same weights in the same order for every token, and
// makes each call once the last has been answered. That order is a walk, and each batch key in it
// is a stop. Calls do not say who made them, so a call at one stop is taken to come from a caller
// that was answered at the stop before, and has been away since.
//
// Each batch marks its stop with a trail, which is the number that it left at the stop before. A
// caller that comes upon a trail other than its own is therefore following whoever is laying it.
//
// A mistake here can make a call wait, but never changes what shares a launch.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <unordered_map>

#include "server/base/clock.h"
#include "server/engine/regulars.h"

namespace qmm::server {

using StopId = uint64_t;  // a hash of a lane's key

class Walks {
 public:
  static constexpr size_t kMaxStops = 8192;

  // Callers who are on their way to a stop.
  struct Followers {
    Duration pause;     // how long they usually stay away before their next call
    TimePoint overdue;  // when to give up on them; TimePoint::max() while they are in the server
  };

  // A call has joined the lane of `id`.
  void Arrive(StopId id, TimePoint now);
  // A batch has left that lane to run, and later has been answered.
  void Start(StopId id, TimePoint now);
  void Finish(StopId id, int64_t calls, Duration took, TimePoint now);
  // That lane has become empty.
  void Vacate(StopId id);

  // Whether calls have been coming to `id`, and to the few stops before it, in a steady order.
  bool OnWalk(StopId id) const;
  // How long one call takes there, or zero if that is not known.
  Duration TimeAlone(StopId id) const;
  // The nearest callers behind those who wait at `id`. A walk is a circle, so everyone is behind
  // someone. They count only if they are closer than the callers ahead, so some lane has none.
  std::optional<Followers> FollowersOf(StopId id) const;
  // Until when to wait at `id` for callers who walk nowhere else: see Regulars.
  TimePoint RegularsDue(StopId id) const;

  size_t size() const { return stops_.size(); }

 private:
  struct Stop {
    StopId previous = 0;  // where its callers seem to come from
    int evidence = 0;     // for `previous`
    bool on_walk = false;

    bool waiting = false;
    int running = 0;   // batches
    int64_t away = 0;  // callers who were answered here, and have not called again
    uint64_t trail = 0;

    Duration alone{};
    Duration pause{};          // between an answer here and the caller's next call
    TimePoint arrived;         // the first call of the latest lane
    TimePoint arrived_before;  // and of the lane before
    TimePoint started;
    TimePoint finished;

    Regulars regulars;

    TimePoint overdue() const { return finished + 2 * pause + alone; }
  };
  struct Answer {
    StopId stop = 0;
    TimePoint finished_before;  // when that stop's previous batch did
  };
  // Where a trail was last come upon, and when it had been laid there.
  struct Sighting {
    uint64_t trail = 0;
    StopId stop = 0;
    TimePoint laid;
  };

  const Stop* Find(StopId id) const;
  Stop* Find(StopId id);
  bool EndsChain(const Stop& last) const;
  void GuessPrevious(StopId id, Stop& stop, TimePoint now);
  void MakeRoom(TimePoint now);

  std::unordered_map<StopId, Stop> stops_;
  std::array<Answer, 16> answers_{};  // a ring of the latest batches
  size_t answer_count_ = 0;
  std::array<Sighting, 256> sightings_{};  // by trail, modulo the size
  uint64_t trail_count_ = 0;
};

}  // namespace qmm::server
