#include "kernels/base/scratch_tally.h"

#include <atomic>
#include <utility>

namespace qmm {
namespace {

std::atomic<int64_t> scratch_total = 0;

}  // namespace

void ScratchTally::Set(int64_t bytes) {
  if (bytes != bytes_) scratch_total += bytes - std::exchange(bytes_, bytes);
}

int64_t ScratchTally::Total() { return scratch_total; }

}  // namespace qmm
