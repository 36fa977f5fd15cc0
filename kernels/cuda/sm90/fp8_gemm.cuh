// The consumers for FP8 by FP8, with row, tensor or 128-block scales.
//
// One or two warpgroups multiply a K step of 128 into a partial sum, of which the tensor cores keep
// only about 14 bits, and add that to float32 sums, as DeepGEMM does. While one warpgroup adds, the
// other has the tensor cores. K is never split, so every tile shape gives the same bits.
#pragma once

#include <type_traits>

#include "kernels/cuda/sm90/block_scales.cuh"
#include "kernels/cuda/sm90/epilogue.cuh"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace qmm::cuda {

template <const auto& kTiles, int kIndex, bool kBlockScaled>
struct Fp8Config {
  static constexpr Fp8Tile kTile = kTiles[kIndex];
  static constexpr int kM = kTile.m;
  static constexpr int kN = kTile.n;
  static constexpr int kSteps = kTile.steps_per_stage;
  static constexpr int kBoxesPerStep = 1;
  static constexpr int kBlocks = kTile.blocks_per_multiprocessor;
  static constexpr int kClusterM = kTile.cluster_m;
  static constexpr int kClusterN = kTile.cluster_n;
  static constexpr int kCluster = kClusterM * kClusterN;
  static constexpr bool kMaySplit = false;
  static constexpr int kWarpgroups = kM > 64 ? 2 : 1;
  static constexpr int kSlabs = kM > 128 ? 2 : 1;  // of 64 rows, in each warpgroup
  static constexpr int kWarps = 4 * kWarpgroups;
  static constexpr bool kMovesRegisters = kWarpgroups == 2;
  static_assert(kN % 16 == 0);
  static_assert(4 % kSteps == 0, "a stage lies within one round of block scales");

  // With fewer than 64 rows, wgmma reads on past `a`, for rows that are never stored.
  using Stage = cuda::Stage<kM, kN, kSteps, kBoxesPerStep, Format::kFp8Row>;
  using Output = uint16_t[kM / kSlabs / 16][16 * kN];  // for each warp that has rows
  using Columns = float2[kWarpgroups][kN];             // scale and bias
  static constexpr int kStages =
      (SharedBytesPerBlock(kBlocks) - sizeof(Output) - RoundUp(sizeof(Columns) + 256, 1024)) /
      sizeof(Stage);
  static_assert(sizeof(RingBarriers<kStages>) <= 256);

  struct Shared {
    Stage stages[kStages];
    Output output;
    Columns columns;
    RingBarriers<kStages> ring;
  };
  using Cursor = RingCursor<kStages>;
  using Sums = float[kSlabs][kN / 2];

  // Starts copying a tile's column scales and bias for one warpgroup.
  template <int kSlices>
  static QMM_DEVICE void FetchColumns(const Tile<kSlices>& tile, int n, float2 (&columns)[kN]) {
    const auto fetch = [](float& to, const float* values, int index, float absent) {
      if (values == nullptr) {
        to = absent;
      } else {
        CpAsync4(&to, values + index);
      }
    };
    constexpr int kWidth = kN / kSlices;
    for (int i = threadIdx.x % kWarpgroupThreads; i < kN; i += kWarpgroupThreads) {
      const WeightsSlice slice = i < kWidth ? tile.slices[0] : tile.slices[kSlices - 1];
      const gpu::PackedWeights& matrix = *slice.matrix;
      const int col = min(slice.row + i % kWidth, n - 1);
      fetch(columns[i].x, matrix.column_scales, col * matrix.column_scale_stride, 1.0f);
      fetch(columns[i].y, matrix.bias, col, kNoBias);
    }
  }

  // A warpgroup's place in the main loop.
  struct Progress {
    MatrixDescriptor a;  // of its rows in the first stage
    MatrixDescriptor b;
    Cursor at;
    int step = 0;
    int steps = 0;
    bool known_full = false;  // of the stage `at`
  };

  // Multiplies one stage. From the end of a warpgroup's products to the start of its next ones, the
  // tensor cores have only the other warpgroup's work. So that span holds little but the additions.
  template <bool kUsual, typename Scales>
  static QMM_DEVICE void MultiplyStage(Shared& shared, Progress& p, Scales& scales, Sums& sums) {
    const int stage = p.at.stage;
    const MatrixDescriptor a = p.a.Skip(stage, sizeof(Stage));
    const MatrixDescriptor b = p.b.Skip(stage, sizeof(Stage));
    if (!p.known_full) shared.ring.WaitFull(p.at);
    p.at.Advance();
    QMM_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      float partials[kSteps][kN / 2];
      WgmmaFence();
      QMM_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        QMM_UNROLL
        for (int k = 0; k < kStepK; k += kWgmmaBytes) {
          WgmmaE4M3(partials[i], a.At((i * kM + slab * 64) * kStepK + k), b.At(i * kN * kStepK + k),
                    k > 0);
        }
        WgmmaCommitGroup();
      }
      typename Scales::Factors factors[kSteps];
      scales.template FactorsOf<kUsual>(p.step, slab, factors);
      QMM_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        WgmmaWaitGroup(kSteps - 1 - i);
        FenceRegisters(partials[i]);
        if (slab == kSlabs - 1 && i == kSteps - 1) {
          shared.ring.template Release<kCluster>(stage);
          p.known_full = shared.ring.IsFull(p.at);
        }
        if (!kUsual && i > 0 && p.step + i >= p.steps) continue;  // the rest of the stage is stale
        scales.template Add<kUsual>(p.step + i, slab, factors[i], partials[i], sums[slab]);
      }
      // Without this the compiler puts the additions off, and keeps two slabs' partial sums.
      FenceRegisters(sums[slab]);
    }
    p.step += kSteps;
  }

  // The main loop. A usual stage is whole, and its block scales are known to be in range.
  template <typename Scales>
  static QMM_DEVICE void Multiply(Shared& shared, Progress& p, Scales& scales, Sums& sums) {
    QMM_NO_UNROLL
    while (p.step < p.steps) {
      QMM_NO_UNROLL
      while (p.step + kSteps <= p.steps && scales.in_range()) {
        MultiplyStage<true>(shared, p, scales, sums);
      }
      if (!kBlockScaled && kSteps == 1) break;
      if (p.step < p.steps) MultiplyStage<false>(shared, p, scales, sums);
    }
  }

  template <typename Scheduler, typename Epilogue>
  static QMM_DEVICE void Consume(const Scheduler& scheduler, const Epilogue& epilogue,
                                 Shared& shared, int warp) {
    using Scales = std::conditional_t<kBlockScaled, BlockScales<kSlabs, kN, Scheduler::kSlices>,
                                      NoBlockScales>;
    const int warpgroup = warp / 4;
    const int warp_row = warpgroup * kSlabs * 64 + warp % 4 * 16;
    const int own_row = warp_row + LaneIndex() / 4;
    auto& columns = shared.columns[warpgroup];
    const uint32_t count = scheduler.count();
    Progress progress = {MatrixDescriptor(shared.stages[0].a[0][warpgroup * kSlabs * 64]),
                         MatrixDescriptor(shared.stages[0].weights)};
    Cursor& at = progress.at;
    for (uint32_t index = scheduler.first(); index < count; index += scheduler.stride()) {
      const auto tile = scheduler[index];
      // The shuffle tells the compiler that whole warps take this branch.
      if (__shfl_sync(~0u, tile.rows, 0) <= warpgroup * kSlabs * 64) {
        for (int step = 0; step < tile.end_step; step += kSteps, at.Advance()) {
          shared.ring.WaitFull(at);
          __syncwarp();
          shared.ring.template Release<kCluster>(at.stage);
        }
        progress.known_full = false;
        continue;
      }

      Scales scales(scheduler, tile, own_row);
      gpu::device::GridDependencyWait();
      scales.Start();
      NamedBarrierSync(1 + warpgroup, kWarpgroupThreads);  // the last tile's columns have been read
      FetchColumns(tile, scheduler.n, columns);
      float row_scales[kSlabs][2];
      QMM_UNROLL
      for (int i = 0; i < 2 * kSlabs; ++i) {
        const int row = scheduler.SourceRow(tile, own_row + i / 2 * 64 + i % 2 * 8);
        row_scales[i / 2][i % 2] = kBlockScaled ? 1.0f : RowScale(scheduler.a, row);
      }
      Sums sums = {};
      progress.step = 0;
      progress.steps = tile.end_step;
      Multiply(shared, progress, scales, sums);

      CpAsyncWaitAll();
      NamedBarrierSync(1 + warpgroup, kWarpgroupThreads);
      QMM_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int row = warp_row + 64 * slab;
        if (row >= min(kM, tile.rows)) break;
        auto& y = sums[slab];
        QMM_UNROLL
        for (int i = 0; i < kN / 2; i += 2) {
          const auto pair = reinterpret_cast<const float4*>(columns)[i / 4 * 4 + LaneIndex() % 4];
          y[i] = ScaleAndBias(y[i], row_scales[slab][i / 2 % 2], pair.x, pair.y);
          y[i + 1] = ScaleAndBias(y[i + 1], row_scales[slab][i / 2 % 2], pair.z, pair.w);
        }
        epilogue.StoreFragment(tile.row + row, tile.rows - row, tile.col, y, shared.output[warp]);
      }
    }
    if (LaneIndex() == 0) TmaStoreWaitRead();
  }
};

}  // namespace qmm::cuda
