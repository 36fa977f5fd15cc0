#include "server/engine/regulars.h"

#include <algorithm>

namespace qmm::server {
namespace {

// A batch that confirms the count adds one, and any other halves it. So regulars survive one
// surprise, and random traffic hardly ever passes for them.
constexpr int kEnoughEvidence = 16;
constexpr int kMostEvidence = 2 * kEnoughEvidence;
// Callers who are always too slow are waited for once in about this many batches.
constexpr int kMostPenalty = 256;

}  // namespace

void Regulars::Arrive(TimePoint now) {
  ++queued_;
  if (now <= deadline_) ++present_;
}

void Regulars::Finish(int64_t calls, Duration took, Duration alone, TimePoint now) {
  if (HoldUntil() != TimePoint::min()) {
    penalty_ = std::min(2 * penalty_, kMostPenalty);
    evidence_ -= penalty_;
  } else if (present_ >= count_) {
    penalty_ = 1;
  }
  if (calls + queued_ == count_) {
    evidence_ = std::min(evidence_ + 1, kMostEvidence);
  } else {
    evidence_ = std::min(evidence_, evidence_ / 2);
    if (evidence_ <= 0) count_ = calls + queued_;
  }

  // Two callers who take turns never show what a batch costs, so an old figure fades.
  further_call_ = calls > 1 ? std::max(took - alone, Duration{}) / (calls - 1)
                            : further_call_ - further_call_ / 64;
  // The wait is for a quarter of the time that joining two batches saves.
  deadline_ = now + (alone - further_call_) / 4;
  present_ = queued_;
}

TimePoint Regulars::HoldUntil() const {
  return evidence_ >= kEnoughEvidence && present_ < count_ ? deadline_ : TimePoint::min();
}

}  // namespace qmm::server
