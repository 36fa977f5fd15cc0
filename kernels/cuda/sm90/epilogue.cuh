// Epilogues: what becomes of a tile's results once the kernel has applied their scales and bias.
//
// An epilogue is a kernel parameter. The FP8 kernel hands it a warp's 16 rows as a wgmma fragment,
// and the other kernels quads: four columns of a row. This file has the epilogue that stores them.
#pragma once

#include <cstdint>
#include <numeric>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/output.cuh"
#include "kernels/cuda/sm90/ptx.cuh"
#include "kernels/gpu/gemm.h"

namespace qmm::cuda {

// The width of the boxes in which TMA stores a fragment of `cols` columns.
constexpr int StoreBoxCols(int cols) { return std::gcd(cols, 64); }

// Two of a fragment's sums, for one store. They are copied, by an addition that changes nothing.
// The store needs an even and an odd register, which would put each sum in the same bank as the
// partial sum that the main loop adds to it, and slow that loop by 3%.
QMM_DEVICE float2 PairToStore(float low, float high) {
  return {__fadd_rn(low, -0.0f), __fadd_rn(high, -0.0f)};
}

class StoreEpilogue {
 public:
  // `fragment_cols` is the width of the fragments to come, or 0 if there will be none.
  static absl::StatusOr<StoreEpilogue> Create(void* output, DType dtype, Extent extent,
                                              const gpu::RowOutput* row_outputs,
                                              int fragment_cols) {
    StoreEpilogue epilogue;
    epilogue.output_ = static_cast<char*>(output);
    epilogue.row_outputs_ = row_outputs;
    epilogue.m_ = static_cast<int>(extent.rows);
    epilogue.n_ = static_cast<int>(extent.cols);
    epilogue.dtype_ = dtype;
    epilogue.has_map_ =
        fragment_cols > 0 && row_outputs == nullptr && dtype != DType::kF32 && extent.cols % 8 == 0;
    if (epilogue.has_map_) {
      QMM_ASSIGN_OR_RETURN(epilogue.map_,
                           MakeTensorMap(output, 2, extent, {16, StoreBoxCols(fragment_cols)}));
    }
    return epilogue;
  }

  // StoreQuads takes two pairs of a tile's columns. These are the first columns of the pairs.
  QMM_DEVICE int2 QuadColumns(int quad) const { return {4 * quad, 4 * quad + 2}; }

  // Stores one quad of the rows `row`, `row + step` and so on, of which the first `rows` are to be
  // stored. `col` is the tile's first column.
  template <int kRows>
  QMM_DEVICE void StoreQuads(int row, int step, int rows, int col, int quad,
                             const float4 (&y)[kRows]) const {
    col += 4 * quad;
    if (row_outputs_ == nullptr && dtype_ == DType::kBF16 && n_ % 4 == 0) {
      auto* to = reinterpret_cast<uint2*>(output_) + (int64_t{row} * n_ + col) / 4;
      QMM_UNROLL
      for (int i = 0; i < kRows; ++i, to += int64_t{step} * (n_ / 4)) {
        const uint2 packed = {gpu::device::PackBF16(y[i].x, y[i].y),
                              gpu::device::PackBF16(y[i].z, y[i].w)};
        if (i < rows && col < n_) *to = packed;
      }
      return;
    }
    QMM_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (i < rows) StoreQuad(OutputOf(row + i * step), n_, col, y[i]);
    }
  }

  // Stores the 16 rows from `row`, of which `rows` exist. `buffer` is the warp's own shared memory,
  // with room for the fragment in a 16-bit type.
  template <int kCount>
  QMM_DEVICE void StoreFragment(int row, int rows, int col, const float (&y)[kCount],
                                uint16_t* buffer) const {
    if (col >= n_) return;
    if (LaneIndex() == 0) TmaStoreWaitRead();
    __syncwarp();
    // TMA drops rows past the end of the matrix, but would overwrite those of another tile.
    if (has_map_ && (rows >= 16 || row + rows == m_)) {
      StoreByTma(row, col, y, buffer);
    } else if (row_outputs_ == nullptr && dtype_ == DType::kF32 && n_ % 2 == 0 && rows >= 16 &&
               col + 2 * kCount <= n_) {
      auto* upper = reinterpret_cast<float2*>(OutputOf(row + LaneIndex() / 4).data) + col / 2 +
                    LaneIndex() % 4;
      float2* lower = upper + int64_t{4} * n_;
      QMM_UNROLL
      for (int i = 0; i < kCount; i += 2) {
        (i % 4 ? lower : upper)[i / 4 * 4] = PairToStore(y[i], y[i + 1]);
      }
    } else {
      StoreByRows(row, rows, col, y, reinterpret_cast<float*>(buffer));
    }
  }

  QMM_DEVICE bool stores_by_tma() const { return has_map_; }

  // Stores a fragment of the transposed product: 16 columns from `col`, of the rows from `row`.
  // Only if stores_by_tma, with fragments of 16 columns, and where no other tile has any of those
  // rows.
  template <int kCount>
  QMM_DEVICE void StoreTransposed(int row, int col, const float (&y)[kCount],
                                  uint16_t* buffer) const {
    const int lane = LaneIndex();
    if (lane == 0) TmaStoreWaitRead();
    __syncwarp();
    const auto write = [&](DType dtype) {
      QMM_UNROLL
      for (int down = 0; down < 2 * kCount; down += 16) {
        uint32_t fragment[4];
        QMM_UNROLL
        for (int i = 0; i < 4; ++i) {
          fragment[i] = PackPair(dtype, y[down / 2 + 2 * i], y[down / 2 + 2 * i + 1]);
        }
        const int chunk = (lane / 16 * 8 + lane % 8) * 2 + lane / 8 % 2;
        StmatrixTransposed(buffer + 16 * down + 8 * (chunk ^ chunk / 8 % 2), fragment);
      }
    };
    dtype_ == DType::kF16 ? write(DType::kF16) : write(DType::kBF16);
    FenceProxyAsync();
    __syncwarp();
    if (lane != 0 || col >= n_) return;
    QMM_UNROLL
    for (int down = 0; down < 2 * kCount; down += 16) {
      if (row + down < m_) TmaStore2D(map_, row + down, col, buffer + 16 * down);
    }
  }

 private:
  QMM_DEVICE gpu::RowOutput OutputOf(int row) const {
    if (row_outputs_ != nullptr) return row_outputs_[row];
    return {output_ + int64_t{row} * n_ * SizeOf(dtype_), nullptr, dtype_};
  }

  // Serves any output, in a loop that stays short: with few rows, fetching a long epilogue's code
  // would take longer than running it. Eight rows at a time go through shared memory.
  template <int kCount>
  QMM_DEVICE void StoreByRows(int first_row, int rows, int first_col, const float (&y)[kCount],
                              float* buffer) const {
    constexpr uint32_t kQuads = kCount / 2;
    const int lane = LaneIndex();
    // Columns go in groups of eight, and a group's rows are permuted against bank conflicts.
    const auto at = [&](int row, int col) {
      return buffer + (col / 8 * 8 + (row ^ col / 8 % 4)) * 8 + col % 8;
    };
    QMM_NO_UNROLL
    for (int top = 0; top < min(rows, 16); top += 8) {
      QMM_UNROLL
      for (int i = 0; i < kCount; i += 4) {
        *reinterpret_cast<float2*>(at(lane / 4, 2 * i) + lane % 4 * 2) =
            top == 0 ? PairToStore(y[i], y[i + 1]) : PairToStore(y[i + 2], y[i + 3]);
      }
      __syncwarp();
      QMM_NO_UNROLL
      for (uint32_t i = lane; i < min(rows - top, 8) * kQuads; i += 32) {
        const int col = i % kQuads * 4;
        StoreQuad(OutputOf(first_row + top + i / kQuads), n_, first_col + col,
                  *reinterpret_cast<const float4*>(at(i / kQuads, col)));
      }
      __syncwarp();
    }
  }

  // The rows go through shared memory, and drain while the next tile is multiplied.
  template <int kCount>
  QMM_DEVICE void StoreByTma(int row, int first_col, const float (&y)[kCount],
                             uint16_t* buffer) const {
    constexpr int kBoxCols = StoreBoxCols(2 * kCount);
    const int lane = LaneIndex();
    const auto write = [&](DType dtype) {
      QMM_UNROLL
      for (int col = 0; col < 2 * kCount; col += 16) {
        uint32_t fragment[4];
        QMM_UNROLL
        for (int i = 0; i < 4; ++i) {
          fragment[i] = PackPair(dtype, y[col / 2 + 2 * i], y[col / 2 + 2 * i + 1]);
        }
        const int chunk = (lane % 16 * kBoxCols + col % kBoxCols) / 8 + lane / 16;
        const int swizzled = chunk ^ (chunk / 8 % (kBoxCols / 8));
        Stmatrix(buffer + 16 * (col - col % kBoxCols) + 8 * swizzled, fragment);
      }
    };
    dtype_ == DType::kF16 ? write(DType::kF16) : write(DType::kBF16);
    FenceProxyAsync();
    __syncwarp();
    if (lane != 0) return;
    QMM_UNROLL
    for (int col = 0; col < 2 * kCount; col += kBoxCols) {
      TmaStore2D(map_, row, first_col + col, buffer + 16 * col);
    }
  }

  CUtensorMap map_;  // only if has_map_
  char* output_;
  const gpu::RowOutput* row_outputs_;
  int m_;
  int n_;
  DType dtype_;
  bool has_map_;
};

}  // namespace qmm::cuda
