// The GEMM kernel, for BF16 activations by packed weights, dense or grouped.
//
// It computes the transposed product: the weights, widened in registers, are the instruction's 16
// rows, and the activations are its 8 columns. Each team of warps keeps a ring of stages filled
// with cp.async. A row's sums go through K in the same order in every tile, and the splits' sums
// are added in their order, starting from zero.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/output.cuh"
#include "kernels/cuda/sm80/ptx.cuh"
#include "kernels/cuda/sm80/scheduler.h"
#include "kernels/cuda/sm80/widen.cuh"

namespace qmm::cuda::sm80 {

template <Format kFormat, int kTileIndex>
class GemmBlock {
 public:
  static constexpr Tile kTile = kTiles[kTileIndex];
  static constexpr int kRows = kTile.rows;
  static constexpr int kWarps = kTile.warps;
  static constexpr int kTeams = kTile.teams;
  static constexpr int kTeamThreads = kWarps * kLanes;
  static constexpr int kCols = kWarps * kPanelRows;
  static constexpr bool kInTurn = kTile.splits_in_turn;
  static constexpr bool kBlockScaled = kFormat == Format::kFp8_128x128;

  // One step of both operands, in chunks: the activations, each warp's codes, each warp's scales,
  // and the activations' float32 block scales.
  static constexpr int kRowChunks = kStepCols * 2 / kChunkBytes;
  static constexpr int kCodeChunks = StepCodeBytes(kFormat) / kChunkBytes;
  static constexpr int kScaleChunks = StepScaleBytes(kFormat) / kChunkBytes;
  static constexpr int kCodesAt = kRows * kRowChunks;
  static constexpr int kScalesAt = kCodesAt + kWarps * kCodeChunks;
  static constexpr int kBlockScalesAt = kScalesAt + kWarps * kScaleChunks;
  struct alignas(128) Stage {
    Chunk chunks[kBlockScalesAt + (kBlockScaled ? kRows / 4 : 0)];
  };
  static constexpr int kStages =
      std::min<int>(kTile.most_stages, kSharedBytes / kTeams / sizeof(Stage));
  static_assert(kStages >= 3);

  // After the main loop, the sums pass through shared memory, a slab of rows at a time. Rows are
  // padded against bank conflicts.
  static constexpr int kSlabRows = std::min(kRows, 64);
  struct Results {
    float4 sums[kSlabRows][kCols / 4 + 1];
    float row_scales[kRows];
  };

  union TeamMemory {
    Stage stages[kStages];
    Results results;
  };
  static_assert(kTeams * sizeof(TeamMemory) <= kSharedBytes);

  // Whether K's splits are a block's teams.
  static constexpr int TeamsFor(int splits) { return kTeams > 1 ? splits : 1; }

  QMM_DEVICE GemmBlock(const GemmParams& params, const Work& work)
      : params_(params),
        work_(work),
        memory_(static_cast<TeamMemory*>(DynamicSharedMemory())),
        team_(kTeams > 1 ? static_cast<uint32_t>(gpu::device::ThreadIndex()) / kTeamThreads : 0),
        thread_(gpu::device::ThreadIndex() & (kTeamThreads - 1)),
        warp_(thread_ / kLanes),
        lane_(thread_ % kLanes) {}

  QMM_DEVICE void Run() {
    const int first_step = std::min(team_ * params_.split_steps, params_.layout.steps);
    const int end_step = kInTurn ? params_.layout.steps
                                 : std::min(first_step + params_.split_steps, params_.layout.steps);
    Loader loader(*this, first_step, end_step);
    Stage* const stages = memory_[team_].stages;
    QMM_NO_UNROLL
    for (int i = 0; i < kAhead; ++i) loader.LoadNext(stages[i]);
    // Short tiles have the registers to let these loads finish during the main loop.
    constexpr bool kLoadsEarly = kRows <= 16;
    const Outer outer = kLoadsEarly ? LoadOuter() : Outer{};

    Sums sums = {};
    Sums earlier_splits = {};
    int split_end = params_.split_steps;
    int full = 0;
    int empty = kAhead % kStages;
    // Teams that share the block's barrier all go round as often, even if the last has less to do.
    const int loop_end = kWarps > 1 && kTeams > 1 ? first_step + params_.split_steps : end_step;
    QMM_NO_UNROLL
    for (int step = first_step; step < loop_end; ++step) {
      if (kInTurn && step == split_end) {
        AddTo(earlier_splits, sums);
        sums = {};
        split_end += params_.split_steps;
      }
      CpAsyncWaitGroup<kAhead - 1>();
      SyncTeam();
      if (step < end_step) Multiply(stages[full], sums);
      if (kAhead == kStages) SyncTeam();
      loader.LoadNext(stages[empty]);
      empty = kAhead == kStages ? Next(full) : full;
      full = Next(full);
    }
    if (kInTurn) AddTo(sums, earlier_splits);
    CpAsyncWaitGroup<0>();
    Finish(sums, kLoadsEarly ? outer : LoadOuter());
  }

 private:
  // How many steps are in flight. A team of one warp can afford a second barrier in each step,
  // which frees the stage that it has just read.
  static constexpr int kAhead = kWarps == 1 ? kStages : kStages - 1;

  // A warp's sums for kCount rows of activations: [eight rows][half of the panel][register].
  template <int kCount>
  struct RowSums {
    float value[kCount / 8][2][4];
  };
  using Sums = RowSums<kRows>;

  // A thread's share of the copies of each step. Rows past the tile's last, if they are copied, and
  // panels past the matrix's last repeat it. The sums of both are never stored.
  class Loader {
   public:
    QMM_DEVICE Loader(const GemmBlock& block, int first_step, int end_step)
        : block_(block), step_(first_step), end_step_(end_step) {
      const GemmParams& params = block.params_;
      const WeightsLayout& layout = params.layout;
      const Work& work = block.work_;
      const int64_t row_blocks = (layout.steps + kBlockSteps - 1) / kBlockSteps;
      QMM_UNROLL
      for (int i = 0; i < kRowCopies; ++i) {
        rows_[i] = block.SourceRow(RowOf(i)) * row_blocks * kBlockSteps;
      }
      activations_ = static_cast<const Chunk*>(params.a.values) + first_step * kRowChunks +
                     block.thread_ % kRowChunks;
      const int panel = std::min(work.col_tile * kWarps + block.warp_, layout.panels - 1);
      const int64_t index = layout.StepIndex(panel, first_step);
      const Chunk* weights = static_cast<const Chunk*>(work.weights.data) + block.lane_;
      codes_ = weights + index * kCodeChunks;
      scales_ = weights + layout.scales_offset / kChunkBytes + index * ScaleChunks();

      if (!kBlockScaled || block.thread_ >= kRows) return;
      if (params.a.block_scales != nullptr && block.thread_ < work.rows) {
        block_scales_ = static_cast<const float*>(params.a.block_scales) +
                        block.SourceRow(block.thread_) * row_blocks;
        return;
      }
      QMM_UNROLL
      for (Stage& stage : block.memory_[block.team_].stages)
        BlockScales(stage)[block.thread_] = 1.0f;
    }

    // Commits one group of copies, which is empty after the last step.
    QMM_DEVICE void LoadNext(Stage& stage) {
      const bool more = step_ < end_step_;
      const int lane = block_.lane_;
      QMM_UNROLL
      for (int i = 0; i < kLaneChunks<kFormat>; ++i) {
        CpAsync16(stage.chunks + kCodesAt + block_.warp_ * kCodeChunks + lane + i * kLanes,
                  codes_ + i * kLanes, more);
      }
      codes_ += kCodeChunks;
      if constexpr (kScaleChunks > 0) {
        CpAsync16(stage.chunks + kScalesAt + block_.warp_ * kScaleChunks + lane, scales_,
                  more && lane < ScaleChunks());
        scales_ += ScaleChunks();
      }
      QMM_UNROLL
      for (int i = 0; i < kRowCopies; ++i) {
        CpAsync16(stage.chunks + ActivationChunk(RowOf(i), block_.thread_ % kRowChunks),
                  activations_ + uint64_t{rows_[i]} * kRowChunks,
                  more && (kRows > 64 || RowOf(i) < block_.work_.rows));
      }
      activations_ += kRowChunks;
      if constexpr (kBlockScaled) {
        const bool has_scales = block_scales_ != nullptr;
        CpAsync4(BlockScales(stage) + block_.thread_,
                 block_scales_ + (has_scales ? step_ / kBlockSteps : 0), more && has_scales);
      }
      CpAsyncCommitGroup();
      ++step_;
    }

   private:
    static constexpr int kRowCopies = kRows * kRowChunks / kTeamThreads;
    // Activations are padded to, and have one float32 scale for, this many steps.
    static constexpr int kBlockSteps = gpu::kStepK / kStepCols;

    QMM_DEVICE int RowOf(int copy) const {
      return block_.thread_ / kRowChunks + copy * (kTeamThreads / kRowChunks);
    }
    // The two NVFP4 formats share a kernel, and differ in this.
    QMM_DEVICE int ScaleChunks() const {
      return IsNvFp4(kFormat) ? block_.params_.layout.step_scale_bytes / kChunkBytes : kScaleChunks;
    }

    const GemmBlock& block_;
    int step_;
    int end_step_;
    uint32_t rows_[kRowCopies];  // where they start, in steps
    const Chunk* activations_;
    const Chunk* codes_;
    const Chunk* scales_;
    const float* block_scales_ = nullptr;
  };

  // What applies outside the sum: the scales and bias of the four columns that a thread finishes,
  // and the scale of row `thread_`.
  struct Outer {
    int first_col;
    float column_scales[4];
    float bias[4];
    float row_scale;
  };

  static QMM_DEVICE int Next(int stage) { return stage + 1 == kStages ? 0 : stage + 1; }

  static QMM_DEVICE float* BlockScales(Stage& stage) {
    return reinterpret_cast<float*>(stage.chunks + kBlockScalesAt);
  }

  static QMM_DEVICE void AddTo(Sums& to, const Sums& more) {
    QMM_UNROLL
    for (int i = 0; i < kRows; ++i)
      to.value[i / 8][i / 4 % 2][i % 4] += more.value[i / 8][i / 4 % 2][i % 4];
  }

  // Which row of the activations a row of the tile is. Past the tile's last row, that row stands
  // in.
  QMM_DEVICE int SourceRow(int row) const {
    row = work_.first_row + std::min(row, work_.rows - 1);
    return params_.source_rows != nullptr ? params_.source_rows[row] : row;
  }

  static QMM_DEVICE void SyncTeam() { kWarps == 1 ? BarWarpSync() : gpu::device::BlockBarrier(); }

  QMM_DEVICE void Multiply(Stage& stage, Sums& sums) const {
    const Chunk* scales = stage.chunks + kScalesAt + warp_ * kScaleChunks;
    const StepWeights<kFormat> weights(stage.chunks + kCodesAt + warp_ * kCodeChunks, scales, lane_,
                                       IsNvFp4(kFormat) ? params_.layout.scale_lane_shift : 2);
    uint32_t fragments[8][4];
    // Adds the products of the rows from `top`. The first call widens the weights as it goes.
    const auto multiply_rows = [&]<int kCount>(int top, RowSums<kCount>& to) {
      QMM_UNROLL
      for (int slice = 0; slice < 4; ++slice) {
        if (top == 0) {
          weights.Widen(2 * slice, fragments[2 * slice]);
          weights.Widen(2 * slice + 1, fragments[2 * slice + 1]);
        }
        QMM_UNROLL
        for (int row = 0; row < kCount; row += 16) {
          uint32_t b[4];
          Ldmatrix(b, stage.chunks + LdmatrixChunk(lane_, slice),
                   (top + row) * kRowChunks * kChunkBytes);
          QMM_UNROLL
          for (int i = 0; i < 4; ++i) {
            MmaBF16(to.value[row / 8 + i / 2][i % 2], fragments[2 * slice + i % 2], b[i / 2 * 2],
                    b[i / 2 * 2 + 1]);
          }
        }
      }
    };
    if constexpr (!kBlockScaled) {
      multiply_rows(0, sums);
    } else {
      constexpr int kCount = std::min(kRows, 32);  // as many as there are spare registers for
      QMM_UNROLL
      for (int top = 0; top < kRows; top += kCount) {
        RowSums<kCount> partial = {};
        multiply_rows(top, partial);
        AddScaled(partial, BlockScales(stage) + top, FromBits(scales->word[0]),
                  sums.value + top / 8);
      }
    }
  }

  // sums += partial * (a * b); or (partial * a) * b, where a * b has lost digits or overflowed.
  // Each row has its own a.
  template <int kCount>
  QMM_DEVICE void AddScaled(RowSums<kCount>& partial, const float* row_scales, float b,
                            float (*sums)[2][4]) const {
    const auto is_normal = [](float x) {
      return ToBits(x) - ToBits(0x1p-126f) < kF32InfinityBits - ToBits(0x1p-126f);
    };
    float2 a[kCount / 8];
    float factors[kCount / 8][2];
    bool usual = true;
    QMM_UNROLL
    for (int i = 0; i < kCount / 8; ++i) {
      a[i] = reinterpret_cast<const float2*>(row_scales)[4 * i + lane_ % 4];
      factors[i][0] = a[i].x * b;
      factors[i][1] = a[i].y * b;
      usual &= is_normal(factors[i][0]) & is_normal(factors[i][1]);
    }
    if (!usual) [[unlikely]] {
      QMM_UNROLL
      for (int i = 0; i < kCount / 4; ++i) {
        if (is_normal(factors[i / 2][i % 2])) continue;
        factors[i / 2][i % 2] = b;
        QMM_UNROLL
        for (int j = 0; j < 4; ++j) {
          partial.value[i / 2][j / 2][j % 2 * 2 + i % 2] *= i % 2 == 0 ? a[i / 2].x : a[i / 2].y;
        }
      }
    }
    QMM_UNROLL
    for (int i = 0; i < kCount; ++i) {
      float& sum = sums[i / 8][i / 4 % 2][i % 4];
      sum = gpu::device::Fma(partial.value[i / 8][i / 4 % 2][i % 4], factors[i / 8][i % 2], sum);
    }
  }

  QMM_DEVICE Outer LoadOuter() const {
    const gpu::PackedWeights& weights = work_.weights;
    Outer outer = {.first_col = work_.col_tile * kCols + thread_ % (kCols / 4) * 4};
    QMM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int col = std::min(outer.first_col + i, params_.n - 1);
      outer.column_scales[i] = weights.column_scales != nullptr
                                   ? weights.column_scales[col * weights.column_scale_stride]
                                   : 1.0f;
      outer.bias[i] = weights.bias != nullptr ? weights.bias[col] : kNoBias;
    }
    outer.row_scale = RowScale(params_.a, SourceRow(thread_));
    return outer;
  }

  // Adds up the teams' sums, and stores them.
  QMM_DEVICE void Finish(const Sums& sums, const Outer& outer) const {
    constexpr int kQuads = kCols / 4;
    constexpr int kTeamRows = kTeamThreads / kQuads;  // that a team stores at once
    const int teams = TeamsFor(params_.splits);
    Results& own = memory_[team_].results;
    QMM_UNROLL
    for (int top = 0; top < kRows; top += kSlabRows) {
      SyncTeam();  // the ring, or the previous slab, has been read
      static_assert(kTeams == 1 || kSlabRows == kRows);
      if (top == 0 && thread_ < kRows) own.row_scales[thread_] = outer.row_scale;
      QMM_UNROLL
      for (int i = 0; i < kSlabRows / 4; ++i) {
        const auto& halves = sums.value[top / 8 + i / 2];
        own.sums[i / 2 * 8 + lane_ % 4 * 2 + i % 2][thread_ / 4] = {
            halves[0][i % 2], halves[0][2 + i % 2], halves[1][i % 2], halves[1][2 + i % 2]};
      }
      gpu::device::BlockBarrier();

      const int rows = std::min(work_.rows - top, int{kSlabRows});
      QMM_NO_UNROLL
      for (int row = team_ * kTeamRows + thread_ / kQuads; row < rows; row += teams * kTeamRows) {
        float y[4] = {};
        QMM_UNROLL
        for (int team = 0; team < kTeams; ++team) {
          if (team >= teams) break;
          const float4 part = memory_[team].results.sums[row][thread_ % kQuads];
          y[0] += part.x;
          y[1] += part.y;
          y[2] += part.z;
          y[3] += part.w;
        }
        QMM_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (IsNvFp4(kFormat)) y[i] *= kNvFp4SumFactor;
          y[i] =
              ScaleAndBias(y[i], own.row_scales[top + row], outer.column_scales[i], outer.bias[i]);
        }
        StoreQuad(OutputOf(work_.first_row + top + row), params_.n, outer.first_col,
                  {y[0], y[1], y[2], y[3]});
      }
    }
  }

  QMM_DEVICE gpu::RowOutput OutputOf(int row) const {
    if (params_.row_outputs != nullptr) return params_.row_outputs[row];
    const int64_t index = (int64_t{work_.matrix} * params_.m + row) * params_.n;
    return {static_cast<char*>(params_.output) + index * SizeOf(params_.output_dtype), nullptr,
            params_.output_dtype};
  }

  const GemmParams& params_;
  const Work& work_;
  TeamMemory* memory_;  // one for each team
  int team_;
  int thread_;  // these three within the team
  int warp_;
  int lane_;
};

template <typename Block>
QMM_KERNEL(Block::kTeams* Block::kTeamThreads, Block::kTile.blocks_per_multiprocessor)
void GemmKernel(QMM_PARAMS(GemmParams) params) {
  const Work work = WorkOf(params, Block::kRows, gpu::device::BlockIndex());
  if (work.rows > 0) Block(params, work).Run();
}

}  // namespace qmm::cuda::sm80
