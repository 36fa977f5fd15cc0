// The warp-specialized kernel that every Hopper GEMM is an instance of. Its structure follows
// DeepGEMM's: persistent blocks, producer warps that fill a ring of stages in shared memory and run
// ahead into the next tile, and consumer warpgroups that multiply.
//
// It has three parameters:
//   C          the tile's shape and the consumers' code: fp8_, mixed_ or folded_gemm.cuh
//   Scheduler  the tiles, and the loading of their activations: see scheduler.cuh
//   Epilogue   what becomes of a tile's results: see epilogue.cuh
#pragma once

#include <cstdint>

#include "kernels/cuda/sm90/block_scales.cuh"
#include "kernels/cuda/sm90/scheduler.cuh"
#include "kernels/cuda/sm90/tiles.h"

namespace qmm::cuda {

// One slot of the ring: kSteps steps of K, for kM rows of activations and kN rows of weights.
template <int kM, int kN, int kSteps, int kBoxesPerStep, Format kWeights>
struct alignas(1024) Stage {
  static constexpr int kCodeBytes = StepCodeBytes(kWeights);
  static constexpr int kScaleBytes = StepScaleBytes(kWeights);

  uint8_t a[kSteps * kBoxesPerStep][kM][kBoxBytes];
  uint8_t weights[kSteps][kN * (kCodeBytes + kScaleBytes)];  // the codes, and then their scales
};

// A place in the ring. The parity flips on each lap.
template <int kStages>
struct RingCursor {
  QMM_DEVICE void Advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }

  int stage = 0;
  uint32_t parity = 0;
};

template <int kStages>
struct RingBarriers {
  // Waits until the consumers are done with a stage, and returns the barrier for its next loads.
  QMM_DEVICE Mbarrier& Acquire(RingCursor<kStages> at) {
    empty[at.stage].Wait(at.parity ^ 1);
    return full[at.stage];
  }
  QMM_DEVICE void WaitFull(RingCursor<kStages> at) { full[at.stage].Wait(at.parity); }
  QMM_DEVICE bool IsFull(RingCursor<kStages> at) { return full[at.stage].TestWait(at.parity); }

  // Each consumer warp calls this when it has read a stage. All kCluster blocks are told, since all
  // of them multicast into it.
  template <int kCluster = 1>
  QMM_DEVICE void Release(int stage) {
    if (LaneIndex() >= kCluster) return;
    kCluster > 1 ? empty[stage].ArriveAtRank(LaneIndex()) : empty[stage].Arrive();
  }

  Mbarrier full[kStages];
  Mbarrier empty[kStages];
};

// One thread. No kernel in flight writes weights, so this does not wait for the previous kernel.
template <typename C, typename Scheduler>
QMM_DEVICE void LoadWeights(const Scheduler& scheduler, typename C::Shared& shared) {
  constexpr int kCodeBytes = C::Stage::kCodeBytes;
  constexpr int kScaleBytes = C::Stage::kScaleBytes;
  constexpr int kWidth = C::kN / Scheduler::kSlices;
  const WeightsLayout& layout = scheduler.layout;
  const auto scale_bytes = [&](auto rows) {
    return (rows >> layout.scale_row_shift) * kScaleBytes;
  };

  RingCursor<C::kStages> at;
  const uint32_t count = scheduler.count();
  for (uint32_t index = scheduler.first(); index < count; index += scheduler.stride()) {
    const auto tile = scheduler[index];
    const uint8_t* packed[Scheduler::kSlices];
    int stored = 0;
    QMM_UNROLL
    for (int s = 0; s < Scheduler::kSlices; ++s) {
      packed[s] = static_cast<const uint8_t*>(tile.slices[s].matrix->data);
      stored += layout.StoredRows(tile.slices[s].row, kWidth);
    }
    for (int step = tile.first_step; step < tile.end_step; step += C::kSteps, at.Advance()) {
      const int steps = min(C::kSteps, tile.end_step - step);
      Mbarrier& full = shared.ring.Acquire(at);
      full.ArriveExpectTx(steps * (stored * kCodeBytes + scale_bytes(stored)));
      for (int i = 0; i < steps; ++i) {
        uint8_t* to = shared.stages[at.stage].weights[i];
        QMM_UNROLL
        for (int s = 0; s < Scheduler::kSlices; ++s) {
          const int row = tile.slices[s].row;
          const int rows = layout.StoredRows(row, kWidth);
          if (rows == 0) continue;
          const int64_t from = layout.RowIndex(step + i, row);
          TmaLoad1D(to + s * kWidth * kCodeBytes, packed[s] + from * kCodeBytes, rows * kCodeBytes,
                    full);
          if constexpr (kScaleBytes > 0) {
            TmaLoad1D(to + C::kN * kCodeBytes + scale_bytes(s * kWidth),
                      packed[s] + layout.scales_offset + scale_bytes(from), scale_bytes(rows),
                      full);
          }
        }
      }
    }
  }
}

// Who copies a kernel's block scales, if it has any. Threads that gather rows copy those rows'. One
// thread cannot, so a whole warp does: one of its own, which keeps TMA's loads prompt, unless that
// would take registers from two blocks' consumers.
enum class ScaleCopiers { kNone, kGatherers, kTmaWarp, kOwnWarp };

template <typename C, typename Scheduler>
inline constexpr ScaleCopiers kScaleCopiers =
    !C::kStagesScales               ? ScaleCopiers::kNone
    : Scheduler::kLoaderThreads > 1 ? ScaleCopiers::kGatherers
    : C::kBlocks > 1                ? ScaleCopiers::kTmaWarp
                                    : ScaleCopiers::kOwnWarp;

// Several warpgroups keep the tensor cores so busy that they have no time to check the scales.
template <typename C, typename Scheduler>
inline constexpr bool kProducerChecksScales =
    kScaleCopiers<C, Scheduler> == ScaleCopiers::kOwnWarp && C::kWarps > 4;

// Loads the activations' values, their block scales, or both. This is not done on the warp of the
// weights, where the first activations would queue behind a whole ring of early weights.
template <typename C, bool kValues, bool kScales, typename Scheduler>
QMM_DEVICE void LoadActivations(const Scheduler& scheduler, typename C::Shared& shared,
                                int thread) {
  constexpr bool kGathers = Scheduler::kLoaderThreads > 1;
  RingCursor<C::kStages> at;
  [[maybe_unused]] int scale_slot = 0;
  const uint32_t count = scheduler.count();
  for (uint32_t index = scheduler.first(); index < count; index += scheduler.stride()) {
    const auto tile = scheduler[index];
    const typename Scheduler::Loader loader(scheduler, tile, thread);
    if (index == scheduler.first()) gpu::device::GridDependencyWait();
    for (int step = tile.first_step; step < tile.end_step; step += C::kSteps, at.Advance()) {
      Mbarrier& full = shared.ring.Acquire(at);
      if constexpr (kScales) {
        if constexpr (kProducerChecksScales<C, Scheduler>) {
          const auto copy = [&](int ahead) {
            CopyScales<kLongCopySteps, 32>(scheduler, tile, loader, step + ahead, shared.scales,
                                           scale_slot + ahead, thread);
          };
          if (step == 0) copy(0);
          if (step % kLongCopySteps == 0) CpAsyncWaitAll();
          __syncwarp();
          if (step % kRoundSteps == 0) {
            const bool usual = C::template RoundIsUsual<C::kM>(shared, scale_slot, 0);
            if (thread == 0) shared.scales[scale_slot].round_is_usual = usual;
          }
          if (thread == 0) full.Arrive();
          if (step % kLongCopySteps == 0) copy(kLongCopySteps);
        } else {
          if (step % kRoundSteps == 0) {
            CopyScales<kRoundSteps, (kGathers ? Scheduler::kLoaderThreads : 32)>(
                scheduler, tile, loader, step, shared.scales, scale_slot, thread);
          }
          if (!kGathers) full.ArriveAfterCpAsync();
        }
        scale_slot = C::NextScaleSlot(scale_slot);
      }
      if (kValues && (kGathers || !kScales || thread == 0)) {
        loader.Load(shared.stages[at.stage].a, step * C::kBoxesPerStep,
                    min(C::kSteps, tile.end_step - step) * C::kBoxesPerStep, full);
      }
    }
  }
  if (kGathers || kScales) CpAsyncWaitAll();
}

template <typename Scheduler, typename Epilogue>
struct GemmParams {
  Scheduler scheduler;
  Epilogue epilogue;
};

// The consumers' warps come first, then the warp that loads weights, then those that load
// activations. Where the consumers need the producers' registers, the producers are a warpgroup.
template <typename C, typename Scheduler>
inline constexpr int kGemmThreads =
    32 * C::kWarps + (C::kMovesRegisters ? kWarpgroupThreads
                      : kScaleCopiers<C, Scheduler> == ScaleCopiers::kOwnWarp
                          ? 3 * 32
                          : 32 + RoundUp(Scheduler::kLoaderThreads, 32));

template <typename C, typename Scheduler, typename Epilogue,
          typename Params = GemmParams<Scheduler, Epilogue>>
QMM_KERNEL((kGemmThreads<C, Scheduler>), C::kBlocks)
void GemmKernel(QMM_PARAMS(Params) params) {
  using enum ScaleCopiers;
  constexpr ScaleCopiers kCopiers = kScaleCopiers<C, Scheduler>;
  // Threads that gather rows or copy scales keep addresses in registers. The consumers get the rest
  // of what the block was launched with. Registers are dealt out in eights.
  constexpr int kProducerRegisters = Scheduler::kLoaderThreads > 1 ? 56
                                     : kCopiers != kNone           ? 32
                                                                   : 24;
  constexpr int kWarpgroups = C::kWarps / 4 + 1;
  constexpr int kAllRegisters = 512 / kWarpgroups / 8 * 8 * kWarpgroups;
  constexpr int kConsumerRegisters =
      (kAllRegisters - kProducerRegisters) / (kWarpgroups - 1) / 8 * 8;
  auto& shared = DynamicShared<typename C::Shared>();
  const int warp = WarpIndex();
  if (threadIdx.x < C::kStages) {
    const int scale_threads = kProducerChecksScales<C, Scheduler>            ? 1
                              : kCopiers == kTmaWarp || kCopiers == kOwnWarp ? 32
                                                                             : 0;
    shared.ring.full[threadIdx.x].Init(1 + Scheduler::kLoaderThreads + scale_threads);
    shared.ring.empty[threadIdx.x].Init(C::kWarps * C::kMulticast);
    FenceMbarrierInit();
    FenceProxyAsync();
  }
  C::kMulticast > 1 ? ClusterSync() : __syncthreads();

  if (warp >= C::kWarps) {
    if constexpr (C::kMovesRegisters) SetMaxNRegDec<kProducerRegisters>();
    const int loader = threadIdx.x - 32 * (C::kWarps + 1);
    if (warp == C::kWarps) {
      if (ElectOne()) LoadWeights<C>(params.scheduler, shared);
    } else if constexpr (Scheduler::kLoaderThreads > 1 || kCopiers == kTmaWarp) {
      if (loader < RoundUp(Scheduler::kLoaderThreads, 32)) {
        LoadActivations<C, true, C::kStagesScales>(params.scheduler, shared, loader);
      }
    } else if (warp == C::kWarps + 1) {
      if (ElectOne()) LoadActivations<C, true, false>(params.scheduler, shared, 0);
    } else if constexpr (kCopiers == kOwnWarp) {
      if (warp == C::kWarps + 2)
        LoadActivations<C, false, true>(params.scheduler, shared, loader - 32);
    }
  } else {
    if constexpr (C::kMovesRegisters) SetMaxNRegInc<kConsumerRegisters>();
    C::Consume(params.scheduler, params.epilogue, shared, warp);
    // A block without tiles waits too, or this kernel could end before the previous one.
    gpu::device::GridDependencyWait();
    // The cluster's other blocks use this block's shared memory until they are done.
    if (params.scheduler.cluster() > 1) ClusterSyncRelaxed();
  }
}

// From this many steps, two blocks on one multiprocessor lose more than an early start gains.
inline constexpr int kStepsWorthSpreading = 20;

template <typename C, typename Scheduler, typename Epilogue>
absl::Status LaunchGemm(gpu::NativeStream stream, const Scheduler& scheduler,
                        const Epilogue& epilogue, uint32_t light_period = 1) {
  static_assert(sizeof(typename C::Shared) <= SharedBytesPerBlock(C::kBlocks));
  const GemmParams<Scheduler, Epilogue> params = {scheduler, epilogue};
  return Launch(reinterpret_cast<const void*>(GemmKernel<C, Scheduler, Epilogue>), stream,
                {.blocks = scheduler.max_blocks(),
                 .threads = kGemmThreads<C, Scheduler>,
                 .cluster = scheduler.cluster(),
                 .shared_bytes = sizeof(typename C::Shared),
                 .persistent = !C::kMaySplit,
                 .light_period = light_period,
                 .spread = C::kBlocks > 1 && scheduler.cluster() == 1 &&
                           scheduler.layout.steps >= kStepsWorthSpreading},
                &params);
}

}  // namespace qmm::cuda
