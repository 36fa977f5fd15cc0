// The consumers for FP8 by FP8, with row, tensor or 128-block scales.
//
// Each warpgroup multiplies 64 rows by a K step of 128 into a partial sum, of which the tensor
// cores keep only about 14 bits, and adds that to float32 sums, as DeepGEMM does. While one
// warpgroup adds, another has the tensor cores. K is never split, so every tile shape gives the
// same bits.
#pragma once

#include <array>

#include "kernels/cuda/sm90/block_scales.cuh"
#include "kernels/cuda/sm90/columns.cuh"
#include "kernels/cuda/sm90/epilogue.cuh"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace qmm::cuda {

// kSlices is the scheduler's.
template <const auto& kTiles, int kIndex, bool kBlockScaled, int kSlices>
struct Fp8Config {
  static constexpr Fp8Tile kTile = kTiles[kIndex];
  static constexpr int kM = kTile.m;
  static constexpr int kN = kTile.n;
  static constexpr int kSteps = kTile.steps_per_stage;
  static constexpr int kBoxesPerStep = 1;
  static constexpr int kBlocks = kTile.blocks_per_multiprocessor;
  static constexpr int kMulticast = kTile.multicast;
  static constexpr bool kMaySplit = false;
  static constexpr bool kStoresFragments = true;
  static constexpr bool kStagesScales = kBlockScaled;
  static constexpr int kWarpgroups = CeilDiv(kM, 64);
  // The partial sums of all of a wide tile's columns would not fit in registers beside its sums.
  static constexpr int kSlabs = kN > 192 ? 2 : 1;
  static constexpr int kSlabCols = kN / kSlabs;
  static constexpr int kWarps = 4 * kWarpgroups;
  static constexpr bool kMovesRegisters = kWarpgroups > 1;
  static_assert(kN % 16 == 0);
  static_assert(kRoundSteps % kSteps == 0, "a stage lies within one round of block scales");

  // With fewer than 64 rows, wgmma reads on past `a`, for rows that are never stored.
  using Stage = cuda::Stage<kM, kN, kSteps, kBoxesPerStep, Format::kFp8Row>;
  using Output = uint16_t[kM / 16][16 * kN];  // for each warp that has rows
  using Columns = typename TileColumns<kN, !kBlockScaled>::Buffers[kWarpgroups];
  using Scales = StepScales<kM, kN, kSlices>;
  static constexpr int kStepScaleBytes = kBlockScaled ? sizeof(Scales) : 0;
  static constexpr int kScaleLead = kWarpgroups > 1 ? 2 * kLongCopySteps : kRoundSteps;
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
    std::array<Scales, kBlockScaled ? kScaleSlots : 0> scales;
  };
  using Cursor = RingCursor<kStages>;
  using Sums = float[kN / 2];

  static constexpr int NextScaleSlot(int slot) {
    return slot + kSteps < kScaleSlots ? slot + kSteps : 0;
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
  struct Products {
    float partials[kSteps][kSlabCols / 2];
    StepFactors<Scales> factors[kSteps];
  };

  static QMM_DEVICE void Start(Shared& shared, const Progress& p, int slab, Products& products) {
    if (slab == 0 && !p.known_full) shared.ring.WaitFull(p.at);
    if constexpr (kBlockScaled) {
      QMM_UNROLL
      for (int i = 0; i < kSteps && slab == 0; ++i) {
        products.factors[i].Load(shared.scales[p.scale_slot + i], p.warp_row);
      }
    }
    WgmmaFence();
    QMM_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      QMM_UNROLL
      for (int k = 0; k < kStepK; k += kWgmmaBytes) {
        WgmmaE4M3(products.partials[i], p.a.At(i * kM * kStepK + k),
                  p.b.At((i * kN + slab * kSlabCols) * kStepK + k), k > 0);
      }
      WgmmaCommitGroup();
    }
  }

  // Finishes a stage whose first slab has been started, and of which `steps` steps are not stale.
  // From the end of a warpgroup's products to the start of its next ones, the tensor cores have
  // only the other warpgroups' work. So that span holds little but the additions.
  template <bool kUsual>
  static QMM_DEVICE void FinishStage(Shared& shared, Progress& p, int steps, Products& products,
                                     Sums& sums) {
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
          shared.ring.template Release<kMulticast>(stage);
          p.known_full = shared.ring.IsFull(p.at);
        }
        if (!kUsual && i > 0 && i >= steps) continue;
        QMM_UNROLL
        for (int j = 0, at = slab * kSlabCols / 2; j < kSlabCols / 2; ++j, ++at) {
          sums[at] = kBlockScaled
                         ? products.factors[i].template Add<kUsual>(at, partial[j], sums[at])
                         : sums[at] + partial[j];
        }
      }
      // Without this the compiler puts the additions off, and keeps two slabs' partial sums.
      FenceRegisters(sums);
    }
  }

  // Whether the round from `slot` needs no care in kRows rows from `first_row`. For a whole warp.
  template <int kRows>
  static QMM_DEVICE bool RoundIsUsual(const Shared& shared, int slot, int first_row) {
    slot += LaneIndex() % kRoundSteps;
    if (slot >= kScaleSlots) slot -= kScaleSlots;
    return shared.scales[slot].template AreUsual<kRows>(first_row);
  }

  // The answer is the same in a whole warpgroup, whose warps must run the very same wgmma.
  template <typename Scheduler>
  static QMM_DEVICE bool RoundIsUsual(const Shared& shared, const Progress& p) {
    if constexpr (kProducerChecksScales<Fp8Config, Scheduler>) {
      return __shfl_sync(~0u, shared.scales[p.scale_slot].round_is_usual, 0);
    } else {
      constexpr int kRows = kM / kWarpgroups;
      return RoundIsUsual<kRows>(shared, p.scale_slot, kM > 64 ? p.warp_row / kRows * kRows : 0);
    }
  }

  // The main loop. It takes a round of block scales at a time, or else a stage. A usual one is
  // whole and has usual scales, which is found out while the tensor cores are at work.
  template <typename Scheduler>
  static QMM_DEVICE void Multiply(Shared& shared, Progress& p, int steps, Sums& sums) {
    constexpr int kAtOnce = kBlockScaled ? kRoundSteps : kSteps;
    int left = steps;
    QMM_NO_UNROLL
    do {
      Products products;
      Start(shared, p, 0, products);
      bool usual = kAtOnce == 1 || left >= kAtOnce;
      if constexpr (kBlockScaled) usual &= RoundIsUsual<Scheduler>(shared, p);
      if (usual) {
        QMM_UNROLL
        for (int done = 0; done < kAtOnce; done += kSteps) {
          if (done > 0) Start(shared, p, 0, products);
          FinishStage<true>(shared, p, kSteps, products, sums);
        }
      } else {
        __syncwarp();  // or the compiler would wait for the products before it branches
        FinishStage<false>(shared, p, left, products, sums);
        QMM_NO_UNROLL
        for (int done = kSteps; done < min(left, kAtOnce); done += kSteps) {
          Start(shared, p, 0, products);
          FinishStage<false>(shared, p, left - done, products, sums);
        }
      }
      left -= kAtOnce;
    } while (left > 0);
  }

  template <typename Scheduler, typename Epilogue>
  static QMM_DEVICE void Consume(const Scheduler& scheduler, const Epilogue& epilogue,
                                 Shared& shared, int warp) {
    const int warpgroup = warp / 4;
    const int warp_row = warp * 16;
    const int own_row = warp_row + LaneIndex() / 4;
    TileColumns<kN, !kBlockScaled> columns(shared.columns[warpgroup], warpgroup);
    const uint32_t count = scheduler.count();
    Progress progress = {MatrixDescriptor(shared.stages[0].a[0][warpgroup * 64]),
                         MatrixDescriptor(shared.stages[0].weights), warp_row};
    const Cursor& at = progress.at;
    for (uint32_t index = scheduler.first(); index < count; index += scheduler.stride()) {
      const auto tile = scheduler[index];
      // The shuffle tells the compiler that whole warps take this branch.
      if (__shfl_sync(~0u, tile.rows, 0) <= warpgroup * 64) {
        for (int step = 0; step < tile.end_step; step += kSteps, progress.Advance()) {
          shared.ring.WaitFull(at);
          __syncwarp();
          shared.ring.template Release<kMulticast>(at.stage);
        }
        progress.known_full = false;
        continue;
      }

      gpu::device::GridDependencyWait();
      columns.Fetch(tile, scheduler.n);
      float row_scales[2] = {};
      QMM_UNROLL
      for (int i = 0; i < 2 && !kBlockScaled; ++i) {
        row_scales[i] = RowScale(scheduler.a, scheduler.SourceRow(tile, own_row + 8 * i));
      }
      Sums sums = {};
      Multiply<Scheduler>(shared, progress, tile.end_step, sums);
      columns.Apply(row_scales, sums);
      if (warp_row < min(kM, tile.rows)) {
        epilogue.StoreFragment(tile.row + warp_row, tile.rows - warp_row, tile.col, sums,
                               shared.output[warp]);
      }
    }
    if (LaneIndex() == 0) TmaStoreWaitRead();
  }
};

}  // namespace qmm::cuda
