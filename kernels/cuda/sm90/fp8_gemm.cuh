// The consumers for FP8 by FP8, with row, tensor or 128-block scales.
//
// One or two warpgroups multiply a K step of 128 into a partial sum, of which the tensor cores keep
// only about 14 bits, and add that to float32 sums, as DeepGEMM does. While one warpgroup adds, the
// other has the tensor cores. K is never split, so every tile shape gives the same bits.
#pragma once

#include <array>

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
  static constexpr bool kStoresFragments = true;
  static constexpr bool kStagesScales = kBlockScaled;
  static constexpr int kWarpgroups = kM > 64 ? 2 : 1;
  static constexpr int kSlabs = kM > 128 ? 2 : 1;  // of 64 rows, in each warpgroup
  static constexpr int kWarps = 4 * kWarpgroups;
  static constexpr bool kMovesRegisters = kWarpgroups == 2;
  static_assert(kN % 16 == 0);
  static_assert(kRoundSteps % kSteps == 0, "a stage lies within one round of block scales");

  // With fewer than 64 rows, wgmma reads on past `a`, for rows that are never stored.
  using Stage = cuda::Stage<kM, kN, kSteps, kBoxesPerStep, Format::kFp8Row>;
  using Output = uint16_t[kM / kSlabs / 16][16 * kN];  // for each warp that has rows
  using Columns = float2[kWarpgroups][kN];             // scale and bias
  static constexpr int kStepScaleBytes = kBlockScaled ? sizeof(StepScales<kM>) : 0;
  static constexpr int kScaleLead = kWarpgroups == 2 ? 2 * kLongCopySteps : kRoundSteps;
  static constexpr int kStages = (SharedBytesPerBlock(kBlocks) - sizeof(Output) - sizeof(Columns) -
                                  256 - ScaleRingSteps(0, kSteps, kScaleLead) * kStepScaleBytes) /
                                 (sizeof(Stage) + kSteps * kStepScaleBytes);
  static constexpr int kScaleSlots = ScaleRingSteps(kStages, kSteps, kScaleLead);
  static_assert(sizeof(RingBarriers<kStages>) <= 256);

  struct Shared {
    Stage stages[kStages];
    Output output;
    Columns columns;
    RingBarriers<kStages> ring;
    std::array<StepScales<kM>, kBlockScaled ? kScaleSlots : 0> scales;
  };
  using Cursor = RingCursor<kStages>;
  using Sums = float[kSlabs][kN / 2];

  static constexpr int NextScaleSlot(int slot) {
    return slot + kSteps < kScaleSlots ? slot + kSteps : 0;
  }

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
    QMM_DEVICE void Advance() {
      at.Advance();
      a = a.Skip(at.stage == 0 ? 1 - kStages : 1, sizeof(Stage));
      b = b.Skip(at.stage == 0 ? 1 - kStages : 1, sizeof(Stage));
      scale_slot = NextScaleSlot(scale_slot);
    }

    MatrixDescriptor a;  // of its rows in the stage `at`
    MatrixDescriptor b;
    int warp_row;  // this warp's first within the tile
    Cursor at;
    int scale_slot = 0;
    bool known_full = false;  // of the stage `at`
  };

  // One slab's products of one stage.
  template <int kSlices>
  struct Products {
    float partials[kSteps][kN / 2];
    StepFactors<kN, kSlices> factors[kSteps];
  };

  template <int kSlices>
  static QMM_DEVICE void Start(Shared& shared, const Progress& p, int slab,
                               Products<kSlices>& products) {
    if (slab == 0 && !p.known_full) shared.ring.WaitFull(p.at);
    if constexpr (kBlockScaled) {
      QMM_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        products.factors[i].Load(shared.scales[p.scale_slot + i], p.warp_row + 64 * slab);
      }
    }
    WgmmaFence();
    QMM_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      QMM_UNROLL
      for (int k = 0; k < kStepK; k += kWgmmaBytes) {
        WgmmaE4M3(products.partials[i], p.a.At((i * kM + slab * 64) * kStepK + k),
                  p.b.At(i * kN * kStepK + k), k > 0);
      }
      WgmmaCommitGroup();
    }
  }

  // Finishes a stage whose first slab has been started, and of which `steps` steps are not stale.
  // From the end of a warpgroup's products to the start of its next ones, the tensor cores have
  // only the other warpgroup's work. So that span holds little but the additions.
  template <bool kUsual, int kSlices>
  static QMM_DEVICE void FinishStage(Shared& shared, Progress& p, const Tile<kSlices>& tile,
                                     int steps, Products<kSlices>& products, Sums& sums) {
    const int stage = p.at.stage;
    QMM_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (slab > 0) Start(shared, p, slab, products);
      if (slab == kSlabs - 1) p.Advance();
      QMM_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        auto& partial = products.partials[i];
        WgmmaWaitGroup(kSteps - 1 - i);
        FenceRegisters(partial);
        if (slab == kSlabs - 1 && i == kSteps - 1) {
          shared.ring.template Release<kCluster>(stage);
          p.known_full = shared.ring.IsFull(p.at);
        }
        if (!kUsual && i > 0 && i >= steps) continue;
        if constexpr (kBlockScaled) {
          products.factors[i].template Add<kUsual>(tile.col, partial, sums[slab]);
        } else {
          QMM_UNROLL
          for (int j = 0; j < kN / 2; ++j) sums[slab][j] += partial[j];
        }
      }
      // Without this the compiler puts the additions off, and keeps two slabs' partial sums.
      FenceRegisters(sums[slab]);
    }
  }

  // Whether the round from `slot` needs no care in kRows rows from `first_row`. For a whole warp.
  template <int kSlices, int kRows>
  static QMM_DEVICE bool RoundIsUsual(const Shared& shared, int slot, int first_row) {
    slot += LaneIndex() % kRoundSteps;
    return StepFactors<kN, kSlices>::template AreUsual<kRows>(
        shared.scales[slot < kScaleSlots ? slot : slot - kScaleSlots], first_row);
  }

  // The answer is the same in a whole warpgroup, whose warps must run the very same wgmma.
  template <typename Scheduler>
  static QMM_DEVICE bool RoundIsUsual(const Shared& shared, const Progress& p) {
    if constexpr (kProducerChecksScales<Fp8Config, Scheduler>) {
      return __shfl_sync(~0u, shared.scales[p.scale_slot].round_is_usual, 0);
    } else {
      constexpr int kRows = kM / kWarpgroups;
      return RoundIsUsual<Scheduler::kSlices, kRows>(shared, p.scale_slot,
                                                     kM > 64 ? p.warp_row / kRows * kRows : 0);
    }
  }

  // The main loop. It takes a round of block scales at a time, or else a stage. A usual one is
  // whole and has usual scales, which is found out while the tensor cores are at work.
  template <typename Scheduler, int kSlices>
  static QMM_DEVICE void Multiply(Shared& shared, Progress& p, const Tile<kSlices>& tile,
                                  Sums& sums) {
    constexpr int kAtOnce = kBlockScaled ? kRoundSteps : kSteps;
    int left = tile.end_step;
    QMM_NO_UNROLL
    do {
      Products<kSlices> products;
      Start(shared, p, 0, products);
      bool usual = kAtOnce == 1 || left >= kAtOnce;
      if constexpr (kBlockScaled) usual &= RoundIsUsual<Scheduler>(shared, p);
      if (usual) {
        QMM_UNROLL
        for (int done = 0; done < kAtOnce; done += kSteps) {
          if (done > 0) Start(shared, p, 0, products);
          FinishStage<true>(shared, p, tile, kSteps, products, sums);
        }
      } else {
        __syncwarp();  // or the compiler would wait for the products before it branches
        FinishStage<false>(shared, p, tile, left, products, sums);
        QMM_NO_UNROLL
        for (int done = kSteps; done < min(left, kAtOnce); done += kSteps) {
          Start(shared, p, 0, products);
          FinishStage<false>(shared, p, tile, left - done, products, sums);
        }
      }
      left -= kAtOnce;
    } while (left > 0);
  }

  template <typename Scheduler, typename Epilogue>
  static QMM_DEVICE void Consume(const Scheduler& scheduler, const Epilogue& epilogue,
                                 Shared& shared, int warp) {
    const int warpgroup = warp / 4;
    const int warp_row = warpgroup * kSlabs * 64 + warp % 4 * 16;
    const int own_row = warp_row + LaneIndex() / 4;
    auto& columns = shared.columns[warpgroup];
    const uint32_t count = scheduler.count();
    Progress progress = {MatrixDescriptor(shared.stages[0].a[0][warpgroup * kSlabs * 64]),
                         MatrixDescriptor(shared.stages[0].weights), warp_row};
    const Cursor& at = progress.at;
    for (uint32_t index = scheduler.first(); index < count; index += scheduler.stride()) {
      const auto tile = scheduler[index];
      // The shuffle tells the compiler that whole warps take this branch.
      if (__shfl_sync(~0u, tile.rows, 0) <= warpgroup * kSlabs * 64) {
        for (int step = 0; step < tile.end_step; step += kSteps, progress.Advance()) {
          shared.ring.WaitFull(at);
          __syncwarp();
          shared.ring.template Release<kCluster>(at.stage);
        }
        progress.known_full = false;
        continue;
      }

      gpu::device::GridDependencyWait();
      NamedBarrierSync(1 + warpgroup, kWarpgroupThreads);  // the last tile's columns have been read
      FetchColumns(tile, scheduler.n, columns);
      float row_scales[kSlabs][2];
      QMM_UNROLL
      for (int i = 0; i < 2 * kSlabs; ++i) {
        const int row = scheduler.SourceRow(tile, own_row + i / 2 * 64 + i % 2 * 8);
        row_scales[i / 2][i % 2] = kBlockScaled ? 1.0f : RowScale(scheduler.a, row);
      }
      Sums sums = {};
      Multiply<Scheduler>(shared, progress, tile, sums);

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
