#include "server/edge/live_calls.h"

namespace qmm::server {

bool LiveCalls::Add(Member& member) {
  std::list<Member*> node = {&member};  // allocated outside the lock
  const std::lock_guard lock(mutex_);
  if (draining_) return false;
  member.list_ = member.is_region() ? &regions_ : &calls_;
  member.position_ = node.begin();
  member.list_->splice(member.list_->end(), node);
  return true;
}

void LiveCalls::Remove(Member& member) {
  std::list<Member*> node;
  const std::lock_guard lock(mutex_);
  if (member.list_ == nullptr) return;
  node.splice(node.end(), *member.list_, member.position_);
  if (draining_ && member.list_->empty()) emptied_.notify_all();
}

void LiveCalls::CancelWaitingSince(TimePoint time) {
  const std::lock_guard lock(mutex_);
  for (Member* member : calls_) {
    if (member->waiting_since_.load() > time) continue;
    member->StopWaitingForClient();
    member->Cancel();
  }
}

bool LiveCalls::Drain(TimePoint deadline) {
  std::unique_lock lock(mutex_);
  draining_ = true;
  for (std::list<Member*>* members : {&calls_, &regions_}) {
    for (Member* member : *members) member->Drain();
    if (!emptied_.wait_until(lock, deadline, [members] { return members->empty(); })) return false;
  }
  return true;
}

}  // namespace qmm::server
