#include "kernels/cpu/tiling.h"

#include <algorithm>

namespace qmm::cpu {
namespace {

constexpr int64_t kWaveOperands = 4 << 20;
constexpr int64_t kMinWaveRows = 32;
// With fewer rows than this, decoding the weights again costs more than another thread gains.
constexpr int64_t kMinSharedRows = 24;
// In multiply-adds: some tens of microseconds, which is what it takes to wake a thread.
constexpr int64_t kMinTaskWork = 1 << 18;
constexpr int kTasksPerThread = 4;

}  // namespace

int64_t RowsPerWave(int64_t k) {
  const int64_t row = RoundUp(k, kChunk);
  // Long rows may take more than the usual memory, so that several still share the weights.
  return std::max(kWaveOperands / row,
                  std::clamp(8 * kWaveOperands / row, int64_t{1}, kMinWaveRows));
}

Tiling ChooseTiling(int64_t m, int64_t n, int64_t k, const KernelShape& shape, int threads) {
  const int64_t strips = CeilDiv(n, shape.strip_cols);
  // Rows are split only as far as it takes to give every thread work.
  const int64_t to_fill_threads = threads == 1 ? 1 : CeilDiv(kTasksPerThread * threads, strips);
  const int64_t groups =
      std::max(CeilDiv(m, kMaxTaskRows), std::min(to_fill_threads, m / kMinSharedRows));
  const int64_t rows = std::min(m, RoundUp(CeilDiv(m, groups), shape.tile_rows));
  const int64_t task_strips = std::min(strips, CeilDiv(kMinTaskWork, rows * shape.strip_cols * k));
  return {.rows = static_cast<int>(rows),
          .strips = task_strips,
          .row_groups = CeilDiv(m, rows),
          .strip_groups = CeilDiv(strips, task_strips)};
}

}  // namespace qmm::cpu
