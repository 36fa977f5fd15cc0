// The consumers for BF16 activations by packed FP8 or FP4 weights.
//
// They compute the transposed product: the weights, widened in registers, are the instruction's 64
// rows, and the activations are its columns, of which there may be as few as 16. A warpgroup widens
// half a K step while the tensor cores multiply the half before. For decode requests the blocks of
// a cluster split K.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/cuda/sm90/transposed.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/sm90/widen.cuh"

namespace qmm::cuda {

template <const auto& kTiles, int kIndex, Format kFormat>
struct MixedConfig {
  static constexpr MixedTile kTile = kTiles[kIndex];
  static constexpr bool kBlockScaled = kFormat == Format::kFp8_128x128;
  static constexpr int kM = kTile.m;
  static constexpr int kN = kTile.n;
  static constexpr int kSteps = 1;
  static constexpr int kBoxesPerStep = 2;
  static constexpr int kBlocks = kTile.blocks_per_multiprocessor;
  static constexpr int kMulticast = 1;
  static constexpr bool kMaySplit = kTile.splits;
  static constexpr bool kStoresFragments = false;
  static constexpr bool kStagesScales = false;
  static constexpr int kWarps = kN / 16;
  static constexpr bool kMovesRegisters = kWarps == 8 && kM > 96;

  using Stage = cuda::Stage<kM, kN, kSteps, kBoxesPerStep, kFormat>;
  static constexpr int kStages =
      std::min<int>(kMaySplit ? 8 : 16, (SharedBytesPerBlock(kBlocks) - 2048) / sizeof(Stage));
  // A step's last products usually run on into the next step, which then releases their stage.
  // Block scales need the products at once, and with only two stages the refill cannot wait.
  static constexpr bool kFinishesSteps = kBlockScaled || kStages < 3;
  // One set is widened while the other is multiplied, unless two blocks leave no registers for it.
  static constexpr int kFragmentSets = kBlockScaled && kBlocks * kWarps > 8 && kM >= 32 ? 1 : 2;

  // FP4 codes may be read while the previous step's last products start, which hides the latency.
  // That pays where widening takes longer than multiplying, and the registers are there.
  static constexpr bool kReadsAhead = IsFp4(kFormat) && (kWarps == 4 || (kMaySplit && kM <= 32));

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
      const WeightsSlice slice = SliceOf(tile, warp);
      block_scales = static_cast<const float*>(slice.matrix->data) +
                     operands.layout.FloatScaleIndex(min(slice.row, operands.n - 1) / 128, 0);
    }
    const auto read = [&](Cursor from) {
      shared.ring.WaitFull(from);
      const uint8_t* codes = shared.stages[from.stage].weights[0];
      return StepWeights<kFormat>(codes, codes + kN * Stage::kCodeBytes,
                                  operands.layout.scale_row_shift, warp * 16);
    };
    const MatrixDescriptor first_stage(shared.stages[0].a);
    uint32_t fragment_sets[kFragmentSets][4][4];
    StepWeights<kFormat> weights;
    if (kReadsAhead) weights = read(at);
    int last_stage = 0;
    int step = tile.first_step;
    FenceRegisters(sums);
    const auto multiply_step = [&](auto usual) {
      [[maybe_unused]] const float block_scale = kBlockScaled ? block_scales[step] : 1.0f;
      const int stage = at.stage;
      const MatrixDescriptor a = first_stage.Skip(stage, sizeof(Stage));
      at.Advance();
      float partial[kM / 2];
      QMM_UNROLL
      for (int half = 0; half < 2; ++half) {
        auto& fragments = fragment_sets[half % kFragmentSets];
        weights.template Widen<usual()>(half, fragments);
        FenceRegisters(fragments);
        if (kReadsAhead && half == 1 && step + 1 < tile.end_step) weights = read(at);
        WgmmaFence();
        QMM_UNROLL
        for (int i = 0; i < 4; ++i) {
          WgmmaBF16(kBlockScaled ? partial : sums, fragments[i],
                    a.At(half * kM * kBoxBytes + i * kWgmmaBytes),
                    !kBlockScaled || half > 0 || i > 0);
        }
        WgmmaCommitGroup();
        WgmmaWaitGroup(kFragmentSets - 1);
        if (!kFinishesSteps && half == 0 && step > tile.first_step) shared.ring.Release(last_stage);
      }
      if constexpr (kFinishesSteps) {
        WgmmaWaitGroup(0);
        if (step + 1 < tile.end_step) shared.ring.Release(stage);
      }
      if constexpr (kBlockScaled) {
        FenceRegisters(partial);
        QMM_UNROLL
        for (int i = 0; i < kM / 2; ++i) sums[i] = fmaf(partial[i], block_scale, sums[i]);
      }
      last_stage = stage;
    };
    // If the loop could be skipped, the assembler would serialize the products.
    do {
      if (!kReadsAhead) weights = read(at);
      if (weights.usual()) [[likely]] {
        multiply_step(std::true_type());
      } else {
        multiply_step(std::false_type());
      }
    } while (++step < tile.end_step);
    WgmmaWaitGroup(0);
    FenceRegisters(sums);
    return last_stage;
  }

  static QMM_DEVICE float ColumnScale(const gpu::PackedWeights& matrix, int col) {
    return matrix.column_scales != nullptr ? matrix.column_scales[col * matrix.column_scale_stride]
                                           : 1.0f;
  }

  static QMM_DEVICE float Output(float sum, float row_scale, float column_scale, float bias) {
    if (IsNvFp4(kFormat)) sum *= kNvFp4SumFactor;
    return ScaleAndBias(sum, row_scale, column_scale, bias);
  }

  template <typename Scheduler, typename Epilogue>
  static QMM_DEVICE void Consume(const Scheduler& scheduler, const Epilogue& epilogue,
                                 Shared& shared, int warp) {
    const uint32_t count = scheduler.count();
    Cursor at;
    for (uint32_t index = scheduler.first(); index < count; index += scheduler.stride()) {
      const auto tile = scheduler[index];
      if (index == scheduler.first()) gpu::device::GridDependencyWait();
      const TransposedFinish<MixedConfig, Scheduler, Epilogue> finish(scheduler, epilogue, tile);
      float sums[kM / 2] = {};
      const int last_stage = Multiply(scheduler, tile, shared, warp, at, sums);
      finish.Store(shared, last_stage, warp, sums);
      if (kMaySplit) break;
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
