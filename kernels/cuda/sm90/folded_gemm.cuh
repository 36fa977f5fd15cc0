// The consumers for FP8 activations by MXFP4 weights whose scales fold (fold.h).
//
// Like the mixed kernel's, they compute the transposed product, with the weights in registers. Like
// the FP8 kernel's, they add each K step's partial sums to float32 ones. While one warpgroup adds,
// and folds its next weights, the other has the tensor cores.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/cuda/sm90/fold.h"
#include "kernels/cuda/sm90/transposed.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace qmm::cuda {

// A lane's share of one warp's 16 rows of one K step.
class FoldableStep {
 public:
  // `row` is the warp's first within the tile whose codes and scales are given.
  QMM_DEVICE FoldableStep(const uint8_t* codes, const uint8_t* scales, int row) {
    const int lane = LaneIndex();
    const auto* chunks = reinterpret_cast<const uint4*>(codes + row * (kStepK / 2));
    QMM_UNROLL
    for (int i = 0; i < 2; ++i) {
      scales_[i] = reinterpret_cast<const uint32_t*>(scales)[row + lane / 4 + 8 * i];
      pairs_[i] = chunks[Fp4Chunk(lane / 4, lane % 4 * 2 + i)];
    }
  }

  // Makes a fragment of each block of 32 columns. `tables` are those of the lane's two rows.
  QMM_DEVICE void Fold(const FoldTables (&tables)[2], uint32_t (&fragments)[4][4]) const {
    const auto* words = reinterpret_cast<const uint32_t*>(pairs_);
    QMM_UNROLL
    for (int block = 0; block < 4; ++block) {
      QMM_UNROLL
      for (int i = 0; i < 2; ++i) {
        // The low nibbles are four adjacent columns of row i, and the high ones lie 16 further on.
        const uint32_t codes = Prmt(words[block], words[4 + block], i == 0 ? 0x6420 : 0x7531);
        const FoldTable table = tables[i].For(Prmt(scales_[i], 0, 0x4440 + block));
        const uint32_t magnitudes = codes & 0x77777777;
        const uint32_t first = Prmt(table.low, table.high, magnitudes);
        const uint32_t second = Prmt(table.low, table.high, magnitudes >> 16);
        fragments[block][i] = Prmt(first, second, 0x6420) | (codes << 4 & 0x80808080);
        fragments[block][2 + i] = Prmt(first, second, 0x7531) | (codes & 0x80808080);
      }
    }
  }

 private:
  uint4 pairs_[2];
  uint32_t scales_[2];
};

// kDense is whether the scheduler and the epilogue are those of a single product.
template <const auto& kTiles, int kIndex, bool kDense>
struct FoldedConfig {
  static constexpr MixedTile kTile = kTiles[kIndex];
  static constexpr int kM = kTile.m;
  static constexpr int kN = kTile.n;
  static constexpr int kSteps = 1;
  static constexpr int kBoxesPerStep = 1;
  static constexpr int kBlocks = kTile.blocks_per_multiprocessor;
  static constexpr int kMulticast = 1;
  static constexpr bool kMaySplit = kTile.splits;
  static constexpr bool kStoresFragments = kDense && !kMaySplit;
  static constexpr bool kStagesScales = false;
  static constexpr int kWarps = kN / 16;
  static constexpr bool kMovesRegisters = kWarps == 8 && kM > 96;
  // The partial sums of all of a tall tile's rows would not fit in registers.
  static constexpr int kSlabs = kM > (kBlocks * kWarps > 8 ? 48 : 160) ? 2 : 1;
  static constexpr int kSlabRows = kM / kSlabs;

  using Stage = cuda::Stage<kM, kN, kSteps, kBoxesPerStep, Format::kMxFp4>;
  // With these, each warp stores its 16 columns by itself.
  struct alignas(256) WarpMemory {
    uint16_t output[kM * 16];
    float row_scales[kM];
  };
  static constexpr int kWarpMemories = kStoresFragments ? kWarps : 0;
  static constexpr int kStages = std::min<int>(
      kMaySplit ? 8 : 16,
      (SharedBytesPerBlock(kBlocks) - 2048 - kWarpMemories * sizeof(WarpMemory)) / sizeof(Stage));

  struct Shared {
    Stage stages[kStages];
    std::array<WarpMemory, kWarpMemories> of_warps;
    float row_scales[kM];
    RingBarriers<kStages> ring;
  };

  // A place in the ring. Were the descriptor worked out from the stage's number, the compiler would
  // do so just before each step's products, which would then wait for it.
  struct Cursor {
    QMM_DEVICE void Advance() {
      at.Advance();
      a = a.Skip(at.stage == 0 ? 1 - kStages : 1, sizeof(Stage));
    }

    MatrixDescriptor a;
    RingCursor<kStages> at;
  };

  static QMM_DEVICE float ColumnScale(const gpu::PackedWeights& matrix, int col) {
    return matrix.fold_scales[col];
  }

  // A fold scale stands for block scales, which apply before the row's.
  static QMM_DEVICE float Output(float sum, float row_scale, float fold_scale, float bias) {
    return __fadd_rn(__fmul_rn(__fmul_rn(sum, fold_scale), row_scale), bias);
  }

  // The main loop. Returns the last stage, which it has not released.
  static QMM_DEVICE int Multiply(int steps, float2 fold_scales, Shared& shared, int warp,
                                 Cursor& cursor, float (&sums)[kM / 2]) {
    const auto read = [&] {
      shared.ring.WaitFull(cursor.at);
      const uint8_t* codes = shared.stages[cursor.at.stage].weights[0];
      return FoldableStep(codes, codes + kN * Stage::kCodeBytes, warp * 16);
    };
    FoldableStep weights = read();
    const FoldTables tables[2] = {FoldTables(fold_scales.x), FoldTables(fold_scales.y)};
    uint32_t fragments[4][4];
    weights.Fold(tables, fragments);
    int stage = 0;
    do {
      FenceRegisters(fragments);
      stage = cursor.at.stage;
      --steps;
      QMM_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        float partial[kSlabRows / 2];
        WgmmaFence();
        QMM_UNROLL
        for (int i = 0; i < 4; ++i) {
          WgmmaE4M3(partial, fragments[i],
                    cursor.a.At(slab * kSlabRows * kBoxBytes + i * kWgmmaBytes), i > 0);
        }
        WgmmaCommitGroup();
        const bool moves_on = slab == kSlabs - 1 && steps > 0;
        if (moves_on) {
          cursor.Advance();
          weights = read();
        }
        WgmmaWaitGroup(0);
        FenceRegisters(partial);
        if (moves_on) shared.ring.Release(stage);
        QMM_UNROLL
        for (int i = 0; i < kSlabRows / 2; ++i) sums[slab * kSlabRows / 2 + i] += partial[i];
        FenceRegisters(sums);
      }
      weights.Fold(tables, fragments);
    } while (steps > 0);
    cursor.Advance();
    return stage;
  }

  template <typename Scheduler, typename Epilogue>
  static QMM_DEVICE void Consume(const Scheduler& scheduler, const Epilogue& epilogue,
                                 Shared& shared, int warp) {
    using Finish = TransposedFinish<FoldedConfig, Scheduler, Epilogue>;
    const int lane = LaneIndex();
    const uint32_t count = scheduler.count();
    Cursor cursor = {MatrixDescriptor(shared.stages[0].a)};
    for (uint32_t index = scheduler.first(); index < count; index += scheduler.stride()) {
      const auto tile = scheduler[index];
      // One of the weights' arrays, at this lane's two rows.
      const WeightsSlice slice = SliceOf(tile, warp);
      const auto fetch = [&](const float* values) {
        const int row = slice.row + warp * 16 % (kN / Scheduler::kSlices) + lane / 4;
        return float2{values[min(row, scheduler.n - 1)], values[min(row + 8, scheduler.n - 1)]};
      };
      const float2 fold_scales = fetch(slice.matrix->fold_scales);
      if (index == scheduler.first()) gpu::device::GridDependencyWait();
      float sums[kM / 2] = {};
      const auto multiply = [&] {
        return Multiply(tile.end_step - tile.first_step, fold_scales, shared, warp, cursor, sums);
      };

      if constexpr (!kStoresFragments) {
        const Finish finish(scheduler, epilogue, tile);
        finish.Store(shared, multiply(), warp, sums);
        if (kMaySplit) break;
      } else {
        WarpMemory& own = shared.of_warps[warp];
        QMM_UNROLL
        for (int row = 0; row < kM; row += 32) {
          const int source = scheduler.SourceRow(tile, row + lane);
          CpAsync4(&own.row_scales[row + lane],
                   scheduler.a.row_scales + source * scheduler.a.row_scale_stride);
        }
        const float* biases = slice.matrix->bias;
        const float2 bias = biases != nullptr ? fetch(biases) : float2{kNoBias, kNoBias};
        const int last_stage = multiply();
        CpAsyncWaitAll();
        __syncwarp();
        if (!epilogue.stores_by_tma()) {
          Finish(scheduler, epilogue, tile).Store(shared, last_stage, warp, sums);
          continue;
        }
        shared.ring.Release(last_stage);
        QMM_UNROLL
        for (int i = 0; i < kM / 2; i += 2) {
          const float2 rows = reinterpret_cast<const float2*>(own.row_scales)[i / 4 * 4 + lane % 4];
          const bool upper = i % 4 == 0;
          const float fold_scale = upper ? fold_scales.x : fold_scales.y;
          sums[i] = Output(sums[i], rows.x, fold_scale, upper ? bias.x : bias.y);
          sums[i + 1] = Output(sums[i + 1], rows.y, fold_scale, upper ? bias.x : bias.y);
        }
        epilogue.StoreTransposed(tile.row, tile.col + warp * 16, sums, own.output);
      }
    }
    if (kStoresFragments && lane == 0) TmaStoreWaitRead();
  }
};

}  // namespace qmm::cuda
