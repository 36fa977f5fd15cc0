#include "server/engine/walks.h"

#include <algorithm>
#include <utility>

namespace qmm::server {
namespace {

// A lane whose first call comes as predicted adds one to a stop's evidence, and any call that does
// not halves it. So a well-known stop survives one surprise, such as a new caller.
constexpr int kEnoughEvidence = 4;
constexpr int kMostEvidence = 2 * kEnoughEvidence;
// Random traffic gives a stop enough evidence now and then, but hardly ever this many in a row.
constexpr int kChainLength = 5;

}  // namespace

void Walks::Arrive(StopId id, TimePoint now) {
  if (stops_.size() >= kMaxStops) MakeRoom(now);
  Stop& stop = stops_[id];
  stop.regulars.Arrive(now);
  const bool first = !std::exchange(stop.waiting, true);
  if (first) stop.arrived_before = std::exchange(stop.arrived, now);

  Stop* previous = Find(stop.previous);
  // Any stop of a walk has a caller away sooner or later, so a guess must also predict the time.
  if (previous == nullptr || previous->away == 0 ||
      (stop.evidence < kEnoughEvidence && now > previous->overdue())) {
    stop.evidence /= 2;
    if (stop.evidence < kEnoughEvidence) stop.on_walk = false;
    if (stop.evidence == 0) GuessPrevious(id, stop, now);
    return;
  }
  --previous->away;
  previous->pause +=
      (std::min(now, previous->overdue()) - previous->finished - previous->pause) / 4;
  if (!first) return;
  stop.evidence = std::min(stop.evidence + 1, kMostEvidence);
  stop.on_walk = EndsChain(stop);
  if (stop.evidence >= kEnoughEvidence && stop.trail != previous->trail) {
    sightings_[stop.trail % sightings_.size()] = {stop.trail, id, stop.started};
  }
}

void Walks::Start(StopId id, TimePoint now) {
  Stop* stop = Find(id);
  if (stop == nullptr) return;
  // A batch that leaves some of its callers behind starts a new trail, for them to follow.
  const Stop* previous = Find(stop->previous);
  const bool whole = previous != nullptr && previous->running == 0 && previous->away == 0;
  stop->trail = whole && stop->evidence >= kEnoughEvidence ? previous->trail : ++trail_count_;
  stop->started = now;
  ++stop->running;
  stop->regulars.Start();
}

void Walks::Finish(StopId id, int64_t calls, Duration took, TimePoint now) {
  Stop* stop = Find(id);
  if (stop == nullptr || stop->running == 0) return;  // It was forgotten meanwhile.
  --stop->running;
  stop->away = calls + (now <= stop->overdue() ? stop->away : 0);
  answers_[answer_count_++ % answers_.size()] = {id, std::exchange(stop->finished, now)};
  // A batch is often slow by accident, and above all the first, so the average distrusts long
  // times.
  if (stop->alone == Duration{}) stop->alone = took / calls;
  if (calls == 1) stop->alone += (std::min(took, 4 * stop->alone) - stop->alone) / 4;
  stop->alone = std::min(stop->alone, calls == 1 ? 4 * took : took);
  stop->regulars.Finish(calls, took, stop->alone, now);
}

void Walks::Vacate(StopId id) {
  if (Stop* stop = Find(id)) stop->waiting = false;
}

bool Walks::OnWalk(StopId id) const {
  const Stop* stop = Find(id);
  return stop != nullptr && stop->on_walk;
}

Duration Walks::TimeAlone(StopId id) const {
  const Stop* stop = Find(id);
  return stop == nullptr ? Duration{} : stop->alone;
}

std::optional<Walks::Followers> Walks::FollowersOf(StopId id) const {
  const Stop* stop = Find(id);
  if (stop == nullptr || !stop->on_walk) return std::nullopt;
  const Stop* behind = Find(stop->previous);
  if (behind == nullptr) return std::nullopt;
  if (behind->running > 0) return Followers{behind->pause, TimePoint::max()};
  if (behind->away > 0 && behind->overdue() > stop->arrived) {
    return Followers{behind->pause, behind->overdue()};
  }

  // The fresher a trail, the closer those who laid it.
  const Sighting& sighting = sightings_[behind->trail % sightings_.size()];
  if (sighting.trail != behind->trail || sighting.laid <= stop->started) return std::nullopt;
  behind = Find(sighting.stop);
  if (behind == nullptr || behind == stop) return std::nullopt;
  if (behind->waiting || behind->running > 0) return Followers{behind->pause, TimePoint::max()};
  if (behind->away > 0) return Followers{behind->pause, behind->overdue()};
  return std::nullopt;
}

TimePoint Walks::RegularsDue(StopId id) const {
  const Stop* stop = Find(id);
  return stop == nullptr ? TimePoint::min() : stop->regulars.HoldUntil();
}

const Walks::Stop* Walks::Find(StopId id) const {
  const auto found = stops_.find(id);
  return found == stops_.end() ? nullptr : &found->second;
}

Walks::Stop* Walks::Find(StopId id) { return const_cast<Stop*>(std::as_const(*this).Find(id)); }

// Whether kChainLength different stops in a row, up to `last`, have enough evidence.
bool Walks::EndsChain(const Stop& last) const {
  std::array<const Stop*, kChainLength> chain{};
  for (int i = 0; i < kChainLength; ++i) {
    const Stop* stop = i == 0 ? &last : Find(chain[i - 1]->previous);
    if (stop == nullptr || stop->evidence < kEnoughEvidence) return false;
    if (std::ranges::find(chain, stop) != chain.end()) return false;
    chain[i] = stop;
  }
  return true;
}

// Of the stops that have just answered, takes the one that also answered most shortly before the
// previous visit to this stop.
void Walks::GuessPrevious(StopId id, Stop& stop, TimePoint now) {
  stop.previous = 0;
  Stop* best = nullptr;
  TimePoint latest;
  for (const auto& [candidate, finished_before] : answers_) {
    if (finished_before <= latest || finished_before > stop.arrived_before) continue;
    Stop* other = Find(candidate);
    if (other == nullptr || other->away == 0 || candidate == id) continue;
    best = other;
    latest = finished_before;
    stop.previous = candidate;
  }
  if (best == nullptr) return;
  --best->away;
  best->pause = std::min(now - best->finished, stop.arrived_before - latest);
}

// Forgets at least half of the stops, so that the cost for each call is constant.
void Walks::MakeRoom(TimePoint now) {
  std::erase_if(stops_, [now](const auto& entry) {
    return entry.second.evidence == 0 || entry.second.arrived < now - std::chrono::minutes(1);
  });
  if (stops_.size() > kMaxStops / 2) stops_.clear();
}

}  // namespace qmm::server
