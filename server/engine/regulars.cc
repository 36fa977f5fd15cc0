#include "server/engine/regulars.h"

#include <algorithm>

namespace qmm::server {
namespace {

// A batch that confirms the count adds one, and any other halves it. So regulars survive one
// surprise, and random traffic hardly ever passes for them.
constexpr int kEvidenceToWait = 16;
constexpr int kEvidenceCap = 2 * kEvidenceToWait;
// Callers who are always too slow are waited for once in about this many batches.
constexpr int kMostPenalty = 256;

}  // namespace

void Regulars::Arrive(TimePoint now) {
  ++queued_;
  if (now <= deadline_) ++present_;
}

void Regulars::Finish(int64_t calls, Duration took, Duration alone, TimePoint now) {
  // How did the wait before this batch end? It is a success only if it kept the regulars together.
  // Gathering them for one batch, to lose one again after it, leaves that caller worse off.
  if (Awaits()) {
    penalty_ = std::min(2 * penalty_, kMostPenalty);
    evidence_ -= penalty_;
  } else if (together_ && present_ >= count_) {
    penalty_ = 1;
  }
  together_ = calls == count_;

  if (calls + queued_ == count_) {
    evidence_ = std::min(evidence_ + 1, kEvidenceCap);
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

bool Regulars::Awaits() const {
  return count_ > 1 && evidence_ >= kEvidenceToWait && present_ < count_;
}

}  // namespace qmm::server
