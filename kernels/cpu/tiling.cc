#include "kernels/cpu/tiling.h"

#include <algorithm>
#include <cmath>

namespace qmm::cpu {
namespace {

constexpr int64_t kWaveOperands = 4 << 20;
constexpr int64_t kMinWaveRows = 32;
// With fewer rows than this, decoding the weights again costs more than another thread gains.
constexpr int64_t kMinSharedRows = 24;
// In multiply-adds: some tens of microseconds, which is what it takes to wake a thread.
constexpr int64_t kMinTaskWork = 1 << 17;
// In a loop that wakes every thread anyway, a task need only outweigh its own overhead.
constexpr int64_t kMinBusyTaskWork = 1 << 15;
constexpr int kTasksPerThread = 4;

}  // namespace

int64_t RowsPerWave(int64_t k) {
  const int64_t row = RoundUp(k, kChunk);
  // Long rows may take more than the usual memory, so that a pass over the weights serves several.
  return std::max(kWaveOperands / row,
                  std::clamp(8 * kWaveOperands / row, int64_t{1}, kMinWaveRows));
}

Tiling ChooseTiling(int64_t m, int64_t n, int64_t k, const KernelShape& shape, int threads,
                    double share) {
  const int64_t strips = CeilDiv(n, shape.strip_cols);
  const int64_t wanted_tasks = threads == 1 ? 1 : std::ceil(kTasksPerThread * threads * share);
  // Rows are split only as far as it takes to give every thread work.
  const int64_t to_fill_threads = CeilDiv(wanted_tasks, strips);
  const int64_t groups =
      std::max(CeilDiv(m, kMaxTaskRows), std::min(to_fill_threads, m / kMinSharedRows));
  const int64_t rows = std::min(m, RoundUp(CeilDiv(m, groups), shape.tile_rows));
  const bool busy = static_cast<double>(m) * n * k >= share * threads * kMinTaskWork;
  const int64_t least_strips =
      CeilDiv(busy ? kMinBusyTaskWork : kMinTaskWork, rows * shape.strip_cols * k);
  const int64_t bundle =
      std::min<int64_t>(StripsPerBundle(rows, shape), strips * CeilDiv(m, rows) / wanted_tasks);
  // Tasks of nearly equal width finish together.
  const int64_t task_strips = CeilDiv(strips, CeilDiv(strips, std::max(least_strips, bundle)));
  return {.rows = static_cast<int>(rows),
          .strips = task_strips,
          .row_groups = CeilDiv(m, rows),
          .strip_groups = CeilDiv(strips, task_strips)};
}

}  // namespace qmm::cpu
