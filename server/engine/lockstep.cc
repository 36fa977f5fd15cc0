#include "server/engine/lockstep.h"

#include <algorithm>

namespace qmm::server {
namespace {

// It outlasts the pause between two tokens, and soon runs out once the load has changed.
constexpr Duration kMostBudget = std::chrono::milliseconds(250);

// Callers who are apart have saved nothing yet. So each time that one has to queue for a stream, a
// part of its call's time is staked on bringing them together. The part shrinks from 1/16 to 1/256
// while the stakes are lost, as they are when a batch costs as much as its calls would alone.
Duration Stake(Duration call, int64_t lost) {
  return call / std::min<int64_t>(16 + lost / 64, 256);
}

}  // namespace

void Lockstep::Start(StopId id, TimePoint due, TimePoint now) {
  walks_.Start(id, now);
  if (!walks_.OnWalk(id)) return;
  settled_ = now;
  if (idle_since_.empty()) return;
  const Duration idle = due - idle_since_.front();
  idle_since_.erase(idle_since_.begin());
  budget_ += idle >= Duration{} ? -idle : Stake(walks_.TimeAlone(id), stakes_++);
  budget_ = std::clamp(budget_, Duration{}, kMostBudget);
}

void Lockstep::Finish(StopId id, int64_t calls, Duration took, TimePoint now) {
  walks_.Finish(id, calls, took, now);
  if (!walks_.OnWalk(id)) return;
  settled_ = now;
  if (std::ssize(idle_since_) < streams_) idle_since_.push_back(now);
  if (calls == 1) return;
  const Duration saved = calls * walks_.TimeAlone(id) - took;
  budget_ += std::max(saved, Duration{});
  if (saved > took / 4) stakes_ = 0;
}

TimePoint Lockstep::HoldUntil(StopId id) const {
  if (!walks_.OnWalk(id)) return walks_.RegularsDue(id);
  if (budget_ == Duration{}) return TimePoint::min();
  const std::optional<Walks::Followers> followers = walks_.FollowersOf(id);
  const Duration affordable = budget_ / streams_;
  if (!followers || followers->pause > affordable) return TimePoint::min();
  return std::min(followers->overdue, settled_ + affordable);
}

}  // namespace qmm::server
