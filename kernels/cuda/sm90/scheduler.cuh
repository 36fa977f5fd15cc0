// Tile schedulers: which tiles a block computes, and where their rows and weights are.
//
// A scheduler is a kernel parameter. A block takes the tiles first(), first() + stride() and so on,
// below count(). This file has the scheduler of a single product.
#pragma once

#include <cstdint>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/sm90/divisor.h"
#include "kernels/cuda/sm90/layout.h"
#include "kernels/cuda/sm90/ptx.cuh"
#include "kernels/gpu/gemm.h"

namespace qmm::cuda {

// Activations move in boxes: this many bytes of each of a tile's rows, swizzled as wgmma reads
// them.
inline constexpr int kBoxBytes = 128;

// What every scheduler knows of its operands.
struct Operands {
  Operands(const gpu::GemmShape& shape, const gpu::Activations& a)
      : a(a), layout(shape.pair.weights, shape.n, shape.k), n(static_cast<int>(shape.n)) {}

  gpu::Activations a;
  WeightsLayout layout;
  int n;
};

// Consecutive rows of one matrix of weights.
struct WeightsSlice {
  const gpu::PackedWeights* matrix;
  int row;
};

// A tile's weights are kSlices slices of equal width, side by side.
template <int kSlices>
struct Tile {
  int row;   // the first in the output
  int rows;  // that exist from there on: may be more than a tile's, or none
  int col;   // the first in the output
  int first_step;
  int end_step;
  WeightsSlice slices[kSlices];
};

// Tiles go down the columns of one band of rows after another, so that a band's activations stay in
// L2 while the weights stream past them once. The blocks of a cluster take either neighbouring
// tiles, whose loads they share by multicast, or parts of one tile's K. `C` is the kernel's Config.
template <typename C>
class DenseScheduler : public Operands {
 public:
  static constexpr int kSlices = 1;
  static constexpr int kLoaderThreads = 1;  // that load activations

  static absl::StatusOr<DenseScheduler> Create(const gpu::GemmCall& call, int splits) {
    DenseScheduler scheduler(call, splits);
    const int64_t row_bytes = int64_t{scheduler.layout.steps} * C::kBoxesPerStep * kBoxBytes;
    // TMA is slow to fill in rows that lie outside a matrix, so the last rows get a shorter box.
    for (const int rows : {kShare, scheduler.m_ % kShare}) {
      if (rows == 0 || rows > scheduler.m_) continue;
      QMM_ASSIGN_OR_RETURN(
          scheduler.maps_[rows < kShare],
          MakeTensorMap(call.a.values, 1, {call.shape.m, row_bytes}, {rows, kBoxBytes}));
    }
    return scheduler;
  }

  constexpr int splits() const { return C::kMaySplit ? splits_ : 1; }
  constexpr int cluster() const { return kMulticast * splits(); }
  uint32_t band_height() const { return last_height_.value(); }  // in tiles, of the last band
  uint32_t max_blocks() const { return count() * cluster(); }

  QMM_DEVICE uint32_t first() const { return blockIdx.x / cluster(); }
  QMM_DEVICE uint32_t stride() const { return gridDim.x / cluster(); }
  constexpr uint32_t count() const { return down_ * across_; }

  QMM_DEVICE Tile<1> operator[](uint32_t index) const {
    const uint32_t top = index / band_tiles_ * kBand;
    const Divisor height = top + kBand < down_ ? Divisor(kBand) : last_height_;
    const uint32_t within = index - top * across_;
    const int row = (top + within % height) * C::kM;
    const int col = (within / height * kMulticast + Rank()) * C::kN;
    const int split = blockIdx.x % splits();
    return {.row = row,
            .rows = m_ - row,
            .col = col,
            .first_step = layout.steps * split / splits(),
            .end_step = layout.steps * (split + 1) / splits(),
            .slices = {{&weights_, col}}};
  }

  // The row of `a` that a tile's row multiplies. Rows that do not exist get the last one.
  QMM_DEVICE int SourceRow(const Tile<1>& tile, int row) const {
    return min(tile.row + row, m_ - 1);
  }

  // Loads one tile's activations.
  class Loader {
   public:
    QMM_DEVICE Loader(const DenseScheduler& scheduler, const Tile<1>& tile, int /*thread*/)
        : scheduler_(scheduler),
          tile_(tile),
          row_(tile.row + Rank() * kShare),
          rows_left_(scheduler.m_ - row_),
          box_bytes_(max(0, min(C::kM, tile.rows)) * kBoxBytes),
          map_(scheduler.maps_[rows_left_ < kShare]) {
      if (rows_left_ > 0) PrefetchTensorMap(map_);
    }

    // Arrives at `full` once. Rows that do not exist are left stale, and their sums are not stored.
    template <typename Boxes>
    QMM_DEVICE void Load(Boxes& to, int first_box, int boxes, Mbarrier& full) const {
      full.ArriveExpectTx(boxes * box_bytes_);
      for (int i = 0; i < boxes && rows_left_ > 0; ++i) {
        TmaLoad2D<(kMulticast > 1)>(to[i][Rank() * kShare], map_, row_, (first_box + i) * kBoxBytes,
                                    full, (1 << kMulticast) - 1);
      }
    }

    // Where the float32 block scales of the tile's row `first + down` start, in bytes.
    QMM_DEVICE uint64_t ScalesOffset(int first, int down) const {
      const uint32_t row_bytes = scheduler_.layout.steps * sizeof(float);
      return uint64_t{row_bytes} * static_cast<uint32_t>(scheduler_.SourceRow(tile_, first + down));
    }

   private:
    const DenseScheduler& scheduler_;
    const Tile<1>& tile_;
    int row_;        // the first of this block's share
    int rows_left_;  // from there on
    int box_bytes_;  // of all shares
    const CUtensorMap& map_;
  };

 private:
  static constexpr uint32_t kMulticast = C::kMulticast;
  static constexpr uint32_t kBand = 2048 / C::kM;  // its height in tiles
  // The rows that each block loads for the blocks beside it.
  static constexpr int kShare = C::kM / kMulticast;
  static_assert(kShare % 8 == 0, "a share keeps the swizzle");

  DenseScheduler(const gpu::GemmCall& call, int splits)
      : Operands(call.shape, call.a),
        weights_(call.weights),
        m_(static_cast<int>(call.shape.m)),
        down_(CeilDiv(call.shape.m, C::kM)),
        across_(CeilDiv(call.shape.n, C::kN * kMulticast)),
        band_tiles_(kBand * across_),
        last_height_((down_ - 1) % kBand + 1),
        splits_(splits) {}

  static QMM_DEVICE int Rank() { return blockIdx.x % kMulticast; }

  gpu::PackedWeights weights_;
  int m_;
  uint32_t down_;
  uint32_t across_;
  Divisor band_tiles_;
  Divisor last_height_;  // of the last band
  // Not a Divisor, or the compiler would work out a tile's range of steps again in every step.
  uint32_t splits_;
  CUtensorMap maps_[2] = {};  // for whole shares, and for the last rows
};

}  // namespace qmm::cuda
