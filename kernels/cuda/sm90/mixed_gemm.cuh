// The consumers for BF16 activations by packed FP8 or FP4 weights.
//
// They compute the transposed product: the weights, widened in registers, are the instruction's 64
// rows, and the activations are its columns, of which there may be as few as 16. A warpgroup widens
// half a K step while the tensor cores multiply the half before. For decode requests the blocks of
// a cluster split K, and add their sums in rank order through shared memory.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/cuda/sm90/epilogue.cuh"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/sm90/widen.cuh"

namespace qmm::cuda {

QMM_DEVICE float4 LoadPairs(const float* row, int2 cols) {
  const float2 low = *reinterpret_cast<const float2*>(row + cols.x);
  const float2 high = *reinterpret_cast<const float2*>(row + cols.y);
  return {low.x, low.y, high.x, high.y};
}

// Four sums, added over the cluster's blocks in rank order.
QMM_DEVICE float4 AddSplits(const float* local, int splits) {
  float4 parts[kMostSplits];
  QMM_UNROLL
  for (int rank = 0; rank < kMostSplits; ++rank) {
    parts[rank] = rank < splits ? LoadSharedCluster(local, rank) : float4{};
  }
  float4 sum = {};
  QMM_UNROLL
  for (const float4& part : parts) {
    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  }
  return sum;
}

template <const auto& kTiles, int kIndex, Format kFormat>
struct MixedConfig {
  static constexpr MixedTile kTile = kTiles[kIndex];
  static constexpr bool kBlockScaled = kFormat == Format::kFp8_128x128;
  static constexpr int kM = kTile.m;
  static constexpr int kN = kTile.n;
  static constexpr int kSteps = 1;
  static constexpr int kBoxesPerStep = 2;
  static constexpr int kBlocks = kTile.blocks_per_multiprocessor;
  static constexpr int kClusterM = 1;
  static constexpr int kClusterN = 1;
  static constexpr bool kMaySplit = kTile.splits;
  static constexpr int kWarps = kN / 16;
  static constexpr int kConsumers = 32 * kWarps;
  static constexpr bool kMovesRegisters = kWarps == 8 && kM > 96;
  static_assert(kM <= kConsumers, "a thread fetches one row's scale");

  using Stage = cuda::Stage<kM, kN, kSteps, kBoxesPerStep, kFormat>;
  static constexpr int kStages =
      std::min<int>(kMaySplit ? 8 : 16, (SharedBytesPerBlock(kBlocks) - 2048) / sizeof(Stage));
  // A step's last products usually run on into the next step, which then releases their stage.
  // Block scales need the products at once, and with only two stages the refill cannot wait.
  static constexpr bool kFinishesSteps = kBlockScaled || kStages < 3;
  // One set is widened while the other is multiplied, unless two blocks leave no registers for it.
  static constexpr int kFragmentSets = kBlockScaled && kBlocks * kWarps > 8 && kM >= 32 ? 1 : 2;

  // Sums are transposed through shared memory, in rows that are padded against bank conflicts. A
  // block that may split K has one tile, and uses the whole ring for that. Any other block holds on
  // to its last stage, and passes the sums through it in chunks while the next tile is being
  // loaded.
  using SumsRow = float[kN + 4];
  static constexpr int kChunks = kMaySplit || kM * sizeof(SumsRow) <= sizeof(Stage) ? 1 : 2;
  static constexpr int kChunkRows = kM / kChunks;
  // How many rows a thread finishes at once, so that their latencies overlap.
  static constexpr int kBatch = kMaySplit              ? 1
                                : kChunkRows % 32 == 0 ? 4
                                : kChunkRows % 24 == 0 ? 3
                                                       : 2;
  static_assert(kChunkRows % (8 * kBatch) == 0);
  static_assert(kChunkRows * sizeof(SumsRow) <= sizeof(Stage) * (kMaySplit ? kStages : 1));

  struct Shared {
    Stage stages[kStages];
    float row_scales[kM];
    RingBarriers<kStages> ring;
  };
  using Cursor = RingCursor<kStages>;

  // The main loop. Returns the last stage, which it has not released.
  template <int kSlices>
  static QMM_DEVICE int Multiply(const Operands& operands, const Tile<kSlices>& tile,
                                 Shared& shared, int warp, Cursor& at, float (&sums)[kM / 2]) {
    const float* block_scales = nullptr;
    if constexpr (kBlockScaled) {
      const WeightsSlice slice = warp < 4 ? tile.slices[0] : tile.slices[kSlices - 1];
      block_scales = static_cast<const float*>(slice.matrix->data) +
                     operands.layout.FloatScaleIndex(min(slice.row, operands.n - 1) / 128, 0);
    }
    const MatrixDescriptor first_stage(shared.stages[0].a);
    uint32_t fragment_sets[kFragmentSets][4][4];
    int last_stage = 0;
    int step = tile.first_step;
    FenceRegisters(sums);
    // If the loop could be skipped, the assembler would serialize the products.
    do {
      const float block_scale = kBlockScaled ? block_scales[step] : 1.0f;
      const Stage& stage = shared.stages[at.stage];
      const MatrixDescriptor a = first_stage.Skip(at.stage, sizeof(Stage));
      shared.ring.WaitFull(at);
      const StepWeights<kFormat> weights(stage.weights[0],
                                         stage.weights[0] + kN * Stage::kCodeBytes,
                                         operands.layout.scale_row_shift, warp * 16);
      float partial[kM / 2];
      QMM_UNROLL
      for (int half = 0; half < 2; ++half) {
        auto& fragments = fragment_sets[half % kFragmentSets];
        weights.Widen(half, fragments);
        FenceRegisters(fragments);
        WgmmaFence();
        QMM_UNROLL
        for (int i = 0; i < 4; ++i) {
          WgmmaBF16(kBlockScaled ? partial : sums, fragments[i],
                    a.At(half * sizeof(stage.a[0]) + i * kWgmmaBytes),
                    !kBlockScaled || half > 0 || i > 0);
        }
        WgmmaCommitGroup();
        WgmmaWaitGroup(kFragmentSets - 1);
        if (!kFinishesSteps && half == 0 && step > tile.first_step) shared.ring.Release(last_stage);
      }
      if constexpr (kFinishesSteps) {
        WgmmaWaitGroup(0);
        if (step + 1 < tile.end_step) shared.ring.Release(at.stage);
      }
      if constexpr (kBlockScaled) {
        FenceRegisters(partial);
        QMM_UNROLL
        for (int i = 0; i < kM / 2; ++i) sums[i] = fmaf(partial[i], block_scale, sums[i]);
      }
      last_stage = at.stage;
      at.Advance();
    } while (++step < tile.end_step);
    WgmmaWaitGroup(0);
    FenceRegisters(sums);
    return last_stage;
  }

  // The scales and bias of the four columns that a thread finishes.
  struct Columns {
    template <int kSlices>
    QMM_DEVICE Columns(const Tile<kSlices>& tile, int n, int2 pairs) {
      constexpr int kWidth = kN / kSlices;
      QMM_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int pair = i < 2 ? pairs.x : pairs.y;
        const WeightsSlice slice = pair < kWidth ? tile.slices[0] : tile.slices[kSlices - 1];
        const gpu::PackedWeights& matrix = *slice.matrix;
        const int col = min(slice.row + pair % kWidth + i % 2, n - 1);
        scales[i] = matrix.column_scales != nullptr
                        ? matrix.column_scales[col * matrix.column_scale_stride]
                        : 1.0f;
        bias[i] = matrix.bias != nullptr ? matrix.bias[col] : kNoBias;
      }
    }

    QMM_DEVICE float4 Apply(float4 sums, float row_scale) const {
      const auto apply = [&](float sum, int i) {
        if (IsNvFp4(kFormat)) sum *= kNvFp4SumFactor;
        return ScaleAndBias(sum, row_scale, scales[i], bias[i]);
      };
      return {apply(sums.x, 0), apply(sums.y, 1), apply(sums.z, 2), apply(sums.w, 3)};
    }

    float scales[4];
    float bias[4];
  };

  template <typename Scheduler, typename Epilogue>
  static QMM_DEVICE void Consume(const Scheduler& scheduler, const Epilogue& epilogue,
                                 Shared& shared, int warp) {
    // After the main loop, a thread has four columns of every eighth row.
    const int lane = LaneIndex();
    const int quad = threadIdx.x % (kN / 4);
    const int2 pairs = epilogue.QuadColumns(quad);
    const int splits = scheduler.splits();
    const int first_row = blockIdx.x % splits * 8 + threadIdx.x / (kN / 4);
    const uint32_t count = scheduler.count();

    Cursor at;
    for (uint32_t index = scheduler.first(); index < count; index += scheduler.stride()) {
      const auto tile = scheduler[index];
      if (index == scheduler.first()) gpu::device::GridDependencyWait();
      const Columns columns(tile, scheduler.n, pairs);
      const float row_scale = RowScale(scheduler.a, scheduler.SourceRow(tile, threadIdx.x % kM));
      float sums[kM / 2] = {};
      const int last_stage = Multiply(scheduler, tile, shared, warp, at, sums);

      auto* transposed = reinterpret_cast<SumsRow*>(&shared.stages[kMaySplit ? 0 : last_stage]);
      QMM_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        NamedBarrierSync(1, kConsumers);  // the stage, or the previous chunk, has been read
        if (chunk == 0 && threadIdx.x < kM) shared.row_scales[threadIdx.x] = row_scale;
        QMM_UNROLL
        for (int i = 0; i < kChunkRows / 2; ++i) {
          transposed[i / 4 * 8 + lane % 4 * 2 + i % 2][warp * 16 + i / 2 % 2 * 8 + lane / 4] =
              sums[chunk * kChunkRows / 2 + i];
        }
        splits > 1 ? ClusterSync() : NamedBarrierSync(1, kConsumers);

        const int top = chunk * kChunkRows;
        const int rows = min(kChunkRows, tile.rows - top);
        const int step = 8 * splits;
        QMM_NO_UNROLL
        for (int first = first_row; first < rows; first += kBatch * step) {
          float4 y[kBatch];
          QMM_UNROLL
          for (int i = 0; i < kBatch; ++i) {
            const int row = first + i * step;
            const float4 sum = splits > 1 ? AddSplits(transposed[row] + pairs.x, splits)
                                          : LoadPairs(transposed[row], pairs);
            y[i] = columns.Apply(sum, shared.row_scales[top + row]);
          }
          epilogue.StoreQuads(tile.row + top + first, step, (rows - first + 7) / 8, tile.col, quad,
                              y);
        }
      }
      if (kMaySplit) break;
      FenceProxyAsync();
      __syncwarp();
      shared.ring.Release(last_stage);
    }
  }
};

// Calls launch(format), with the format as a constant. Formats that differ only outside the main
// loop share their kernels.
template <typename Launch>
absl::Status WithMixedFormat(Format weights, Launch launch) {
  using enum Format;
  if (IsNvFp4(weights)) return launch(std::integral_constant<Format, kNvFp4>());
  if (weights == kMxFp4) return launch(std::integral_constant<Format, kMxFp4>());
  if (weights == kMxFp8) return launch(std::integral_constant<Format, kMxFp8>());
  if (weights == kFp8_128x128) return launch(std::integral_constant<Format, kFp8_128x128>());
  return launch(std::integral_constant<Format, kFp8Row>());
}

}  // namespace qmm::cuda
