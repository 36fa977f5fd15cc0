// BF16 activations by packed FP8 or FP4 weights, on wgmma.
//
// It computes the transposed product: the weights, widened in registers, are the instruction's 64
// rows, and the activations its columns, of which there may be as few as 16. One thread feeds a
// ring of stages by TMA. While one of two warpgroups widens, the other has the tensor cores. For
// small M the blocks of a cluster split K, and add their sums in rank order through shared memory.
#include <algorithm>
#include <array>
#include <utility>

#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/gemms.h"
#include "kernels/cuda/tiles.h"
#include "kernels/cuda/wgmma.cuh"
#include "kernels/cuda/widen.cuh"
#include "kernels/plugin/status_macros.h"

namespace qmm::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kConsumers = 32 * kWarps;

struct Params {
  CUtensorMap a;
  gpu::GemmCall call;
  WeightsLayout layout;
  TileOrder order;
  int splits;
};

template <int kTileIndex, Format kWeightsFormat>
struct Config {
  static constexpr MixedTile kTile = kMixedTiles[kTileIndex];
  static constexpr Format kFormat = kWeightsFormat;
  static constexpr bool kBlockScaled = kFormat == Format::kFp8_128x128;
  static constexpr int kM = kTile.m;
  // Float32 block scales need partial sums, which leave no registers for a second slab.
  static constexpr int kN = kBlockScaled ? 128 : kTile.n;
  static constexpr int kSlabs = kN / 128;  // of 64 rows of weights, in each warpgroup
  static constexpr int kBlocks = kTile.blocks_per_multiprocessor;
  // Registers move between whole warpgroups, so where that is needed the producer is one.
  static constexpr bool kMovesRegisters = kBlocks == 1;
  static constexpr int kThreads = kConsumers + (kMovesRegisters ? kWarpgroupThreads : 32);
  static constexpr int kCodeBytes = kN * StepCodeBytes(kFormat);
  static constexpr int kScaleBytes = kN * StepScaleBytes(kFormat);
  static constexpr int kActivationBytes = kM * kStepK * 2;
  static constexpr int kStages =
      std::min(kTile.stages,
               (kMaxSharedBytes / kBlocks - 1024) / (kActivationBytes + kCodeBytes + kScaleBytes));

  struct Stages {
    uint16_t a[kStages][2][kM][kStepK / 2];
    uint8_t codes[kStages][kCodeBytes];
    uint8_t scales[kStages][std::max(kScaleBytes, 16)];
  };
  struct Shared {
    union {
      Stages stages;
      float sums[kM][kN + 4];  // padded against bank conflicts
    };
    Pipeline<kStages> pipeline;
  };
  using Cursor = typename Pipeline<kStages>::Cursor;
};

// A block's share of the product.
struct Work {
  QMM_DEVICE Work(const Params& params, int tile_m, int tile_n) : rank(blockIdx.x % params.splits) {
    const TileIndex tile = params.order[blockIdx.x / params.splits];
    row = tile.m * tile_m;
    col = tile.n * tile_n;
    first_step = params.layout.steps * rank / params.splits;
    end_step = params.layout.steps * (rank + 1) / params.splits;
  }

  int rank;
  int row;
  int col;
  int first_step;
  int end_step;
};

template <typename C>
QMM_DEVICE void Produce(const Params& params, typename C::Shared& shared, const Work& work) {
  const WeightsLayout& layout = params.layout;
  const auto* weights = static_cast<const uint8_t*>(params.call.weights);
  const int scale_bytes = C::kScaleBytes >> layout.scale_row_shift;
  const auto copy_weights = [&](int step, typename C::Cursor at) {
    Barrier& full =
        shared.pipeline.BeginFill(at, C::kActivationBytes + C::kCodeBytes + scale_bytes);
    const int64_t index = layout.RowIndex(step, work.col);
    CopyBytes(shared.stages.codes[at.stage], weights + index * StepCodeBytes(C::kFormat),
              C::kCodeBytes, full);
    if constexpr (C::kScaleBytes > 0) {
      const int64_t offset = (index >> layout.scale_row_shift) * StepScaleBytes(C::kFormat);
      CopyBytes(shared.stages.scales[at.stage], weights + layout.scales_offset + offset,
                scale_bytes, full);
    }
  };

  // No kernel in flight writes weights, so they can be on their way while the last one finishes.
  PrefetchMap(params.a);
  const int early_end = min(work.end_step, work.first_step + C::kStages);
  for (int step = work.first_step; step < early_end; ++step) {
    copy_weights(step, {step - work.first_step});
  }
  gpu::device::AwaitEarlierKernels();

  typename C::Cursor at;
  for (int step = work.first_step; step < work.end_step; ++step, at.Advance()) {
    if (step >= early_end) copy_weights(step, at);
    QMM_UNROLL
    for (int half = 0; half < 2; ++half) {
      CopyBox(shared.stages.a[at.stage][half], params.a, work.row,
              step * kStepK + half * kStepK / 2, shared.pipeline.full[at.stage]);
    }
  }
}

// Leaves the block's sums in shared.sums.
template <typename C>
QMM_DEVICE void Multiply(const Params& params, typename C::Shared& shared, const Work& work,
                         int warp) {
  const int lane = LaneIndex();
  const auto* block_scales =
      reinterpret_cast<const float*>(static_cast<const char*>(params.call.weights) +
                                     params.layout.scales_offset) +
      int64_t{work.col / 128} * params.layout.steps;
  float sums[C::kSlabs][C::kM / 2] = {};
  typename C::Cursor at;
  for (int step = work.first_step; step < work.end_step; ++step, at.Advance()) {
    const float block_scale = C::kBlockScaled ? block_scales[step] : 1.0f;
    shared.pipeline.AwaitFull(at);
    QMM_UNROLL
    for (int slab = 0; slab < C::kSlabs; ++slab) {
      uint32_t fragments[kFragmentsPerStep][4];
      WidenStep<C::kFormat>(shared.stages.codes[at.stage], shared.stages.scales[at.stage],
                            params.layout.scale_row_shift, slab * 128 + warp * 16, fragments);
      float partial[C::kM / 2];
      auto& target = C::kBlockScaled ? partial : sums[slab];
      Pin(fragments);
      BeginProducts();
      QMM_UNROLL
      for (int i = 0; i < kFragmentsPerStep; ++i) {
        MultiplyBF16(target, fragments[i], Operand(shared.stages.a[at.stage][i / 4]).Slice(i % 4),
                     !C::kBlockScaled || i > 0);
      }
      AwaitProducts();
      Pin(target);
      if constexpr (C::kBlockScaled) {
        QMM_UNROLL
        for (int i = 0; i < C::kM / 2; ++i) {
          sums[slab][i] = fmaf(partial[i], block_scale, sums[slab][i]);
        }
      }
    }
    if (lane == 0) shared.pipeline.empty[at.stage].Arrive();
  }

  NamedBarrier(1, kConsumers);  // the stages have been read
  QMM_UNROLL
  for (int slab = 0; slab < C::kSlabs; ++slab) {
    QMM_UNROLL
    for (int i = 0; i < C::kM / 2; ++i) {
      shared.sums[i / 4 * 8 + lane % 4 * 2 + i % 2]
                 [slab * 128 + warp * 16 + i / 2 % 2 * 8 + lane / 4] = sums[slab][i];
    }
  }
}

template <typename C>
QMM_DEVICE void Consume(const Params& params, typename C::Shared& shared, const Work& work,
                        int warp) {
  // In the epilogue a thread has four columns, whose scales and bias it asks for now.
  constexpr int kThreadsPerRow = C::kN / 4;
  constexpr int kRowsAtOnce = kConsumers / kThreadsPerRow;
  const gpu::GemmCall& call = params.call;
  const int tile_col = threadIdx.x % kThreadsPerRow * 4;
  gpu::device::AwaitEarlierKernels();
  float column_scales[4];
  float bias[4];
  QMM_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int col = min(work.col + tile_col + i, static_cast<int>(call.shape.n) - 1);
    column_scales[i] =
        call.column_scales != nullptr ? call.column_scales[col * call.column_scale_stride] : 1.0f;
    bias[i] = call.bias != nullptr ? call.bias[col] : kNoBias;
  }

  Multiply<C>(params, shared, work, warp);
  params.splits > 1 ? ClusterBarrier() : NamedBarrier(1, kConsumers);

  const int rows = min(C::kM, static_cast<int>(call.shape.m) - work.row);
  for (int tile_row = work.rank * kRowsAtOnce + threadIdx.x / kThreadsPerRow; tile_row < rows;
       tile_row += params.splits * kRowsAtOnce) {
    const int row = work.row + tile_row;
    const float row_scale = RowScale(call, row);
    const float* local = &shared.sums[tile_row][tile_col];
    float4 sum = *reinterpret_cast<const float4*>(local);
    if (params.splits > 1) {
      float4 parts[kMostSplits];
      QMM_UNROLL
      for (int rank = 0; rank < kMostSplits; ++rank) {
        parts[rank] = rank < params.splits ? LoadFromBlock(local, rank) : float4{};
      }
      sum = {};
      QMM_UNROLL
      for (const float4& part : parts) {
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
    }
    float y[4] = {sum.x, sum.y, sum.z, sum.w};
    QMM_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (IsNvFp4(C::kFormat)) y[i] *= kNvFp4SumFactor;
      y[i] = Finish(y[i], row_scale, column_scales[i], bias[i]);
    }
    StorePair(call, row, work.col + tile_col, y[0], y[1]);
    StorePair(call, row, work.col + tile_col + 2, y[2], y[3]);
  }
  if (params.splits > 1) ClusterBarrier();  // the others have read this block's sums
}

template <typename C>
QMM_KERNEL(C::kThreads, C::kBlocks)
void MixedGemmKernel(QMM_PARAMS(Params) params) {
  auto& shared = DynamicShared<typename C::Shared>();
  const int warp = WarpIndex();
  const Work work(params, C::kM, C::kN);
  shared.pipeline.Init(kWarps);
  __syncthreads();

  if (warp >= kWarps) {
    if constexpr (C::kMovesRegisters) ReleaseRegistersTo<40>();
    if (warp == kWarps && ElectOne()) Produce<C>(params, shared, work);
  } else {
    if constexpr (C::kMovesRegisters) ClaimRegistersTo<232>();
    Consume<C>(params, shared, work, warp);
  }
}

template <typename C>
absl::Status LaunchTile(gpu::NativeStream stream, const gpu::GemmCall& call, int splits) {
  const gpu::GemmShape& shape = call.shape;
  Params params = {.call = call,
                   .layout = {shape.pair.weights, shape.n, shape.k},
                   .order = {shape, C::kM, C::kN},
                   .splits = splits};
  QMM_ASSIGN_OR_RETURN(
      params.a,
      MakeTensorMap(call.a.values, 2, {shape.m, RoundUp(shape.k, kStepK)}, {C::kM, kStepK / 2}));
  return Launch(reinterpret_cast<const void*>(MixedGemmKernel<C>), stream,
                {.blocks = params.order.count() * splits,
                 .threads = C::kThreads,
                 .cluster = splits,
                 .shared_bytes = sizeof(typename C::Shared)},
                &params);
}

template <Format kFormat, size_t... kTiles>
constexpr auto Launchers(std::index_sequence<kTiles...>) {
  return std::array{LaunchTile<Config<kTiles, kFormat>>...};
}

// Formats that differ only outside the main loop share their kernels.
constexpr auto LaunchersFor(Format weights) {
  constexpr auto kTiles = std::make_index_sequence<kMixedTiles.size()>();
  if (IsNvFp4(weights)) return Launchers<Format::kNvFp4>(kTiles);
  if (weights == Format::kMxFp4) return Launchers<Format::kMxFp4>(kTiles);
  if (weights == Format::kMxFp8) return Launchers<Format::kMxFp8>(kTiles);
  if (weights == Format::kFp8_128x128) return Launchers<Format::kFp8_128x128>(kTiles);
  return Launchers<Format::kFp8Row>(kTiles);
}

}  // namespace

absl::Status LaunchMixedGemm(gpu::NativeStream stream, const gpu::GemmCall& call, int tile,
                             int splits) {
  return LaunchersFor(call.shape.pair.weights)[tile](stream, call, splits);
}

}  // namespace qmm::cuda
