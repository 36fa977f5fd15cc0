// How weights lie in device memory: by K step, then by row, so that any range of rows of one step
// is one bulk copy, whatever the tile.
//
//   FP8 codes     [step][row][128], a row's 16-byte chunks swizzled as wgmma reads them
//   FP4 codes     [step][row / 16][Fp4Chunk][block of 32 columns] words
//   byte scales   [step][row][one for each block of the step]; NVFP4_16X16 has a row for 16 rows
//   f32 scales    as on the wire
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/fp4_bits.h"
#include "kernels/gpu/gemm.h"
#include "qmm/format.h"

namespace qmm::cuda {

using gpu::kStepK;

constexpr int StepCodeBytes(Format format) { return IsFp4(format) ? kStepK / 2 : kStepK; }
constexpr int StepScaleBytes(Format format) {
  return HasFloatScales(format) ? 0 : kStepK / BlockCols(format);
}

// In 16 rows of FP4 codes, the 16-byte chunk that has the rows `row` and `row + 8`, at the columns
// 2 * `pair` and the next of every 16. A lane of a BF16 fragment needs the pairs l and l + 4, and
// one of an E4M3 fragment 2 l and 2 l + 1. The swizzle spares both any bank conflict.
constexpr int Fp4Chunk(int row, int pair) { return row * 8 + (pair ^ row % 2 * 5); }

// Which of its word's four pairs of codes (fp4_bits.h) a row has at a column.
constexpr int Fp4PairInWord(int row, int col) { return row / 8 % 2 * 2 + col / 16 % 2; }

struct WeightsLayout {
  constexpr WeightsLayout() = default;
  constexpr WeightsLayout(Format format, int64_t n, int64_t k)
      : steps(static_cast<int>(CeilDiv(k, kStepK))),
        rows(static_cast<int>(RoundUp(n, 32))),  // keeps each step's scales aligned to 16 bytes
        scale_row_shift(format == Format::kNvFp4_16x16 ? 4 : 0),
        scales_offset(RowIndex(steps, 0) * StepCodeBytes(format)),
        bytes(scales_offset +
              (format == Format::kFp8_128x128
                   ? ScaleBytes(format, n, k)
                   : (RowIndex(steps, 0) >> scale_row_shift) * StepScaleBytes(format))) {}

  constexpr int64_t RowIndex(int step, int row) const { return int64_t{step} * rows + row; }

  // How many of the `count` rows from `first` are stored. A tile copies only those rows. For the
  // others it multiplies stale shared memory, into sums that are never stored.
  constexpr int StoredRows(int first, int count) const {
    return std::max(0, std::min(count, rows - first));
  }

  // Where one of FP8_128X128's scales is, counting floats from the start of the weights.
  constexpr int64_t FloatScaleIndex(int block, int step) const {
    return scales_offset / 4 + int64_t{block} * steps + step;
  }

  int steps = 0;
  int rows = 0;
  int scale_row_shift = 0;
  int64_t scales_offset = 0;
  int64_t bytes = 0;
};

}  // namespace qmm::cuda
