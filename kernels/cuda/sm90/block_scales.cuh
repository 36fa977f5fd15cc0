// The float32 scales of FP8_1X128 activations and FP8_128X128 weights, as one thread of the FP8
// kernel applies them to its partial sums.
#pragma once

#include <cstdint>
#include <numeric>

#include "kernels/cuda/sm90/scheduler.cuh"

namespace qmm::cuda {

// K steps go in rounds of four. The four lanes that share rows each fetch one step's scales, a
// round ahead, so that a step costs only shuffles. The kernel calls FactorsOf while
// the tensor cores are at work. kN is the tile's width, and kSlices its number of slices of
// weights.
template <int kSlabs, int kN, int kSlices>
class BlockScales {
  static constexpr int kRound = 4;
  // A group of this many columns never spans two blocks of weights. A tile may span kBlocks.
  static constexpr int kGroup = std::gcd(kN / kSlices, 128);
  static constexpr int kBlocks = kGroup == kN ? 1 : 2;
  static_assert(kN - kGroup <= 128);

 public:
  // The products of the two scales, for a thread's two rows of one slab.
  struct Factors {
    float value[2][kBlocks];
  };

  // `row` is the thread's first within the tile. Past the edges, the last scales stand in.
  template <typename Scheduler>
  QMM_DEVICE BlockScales(const Scheduler& scheduler, const Tile<kSlices>& tile, int row)
      : operands_(scheduler), second_block_(kSlices > 1 ? kGroup : 128 - tile.col % 128) {
    QMM_UNROLL
    for (int i = 0; i < 2 * kSlabs; ++i) {
      rows_[i] = scheduler.SourceRow(tile, row + i / 2 * 64 + i % 2 * 8);
      rows_[i] *= scheduler.layout.steps;
    }
    QMM_UNROLL
    for (int i = 0; i < kBlocks; ++i) {
      const WeightsSlice& slice = tile.slices[i % kSlices];
      const int block = min(slice.row / 128 + i / kSlices, (scheduler.n - 1) / 128);
      of_weights_[i] = static_cast<const float*>(slice.matrix->data) +
                       scheduler.layout.FloatScaleIndex(block, 0);
    }
    FetchWeights(0);
  }

  // Reads the first of the activations' scales, which the previous kernel may have written.
  QMM_DEVICE void Start() { FetchActivations(0); }

  // Whether every product of two scales in the next stage is known to be in range, in the whole
  // warp.
  QMM_DEVICE bool in_range() const { return in_range_; }

  // The factors of kSteps steps from `step`, for one slab. The slabs of a step come in order.
  template <bool kUsual, int kSteps>
  QMM_DEVICE void FactorsOf(int step, int slab, Factors (&factors)[kSteps]) {
    if (!kUsual && slab == 0 && step == 0) BeginRound(0);
    QMM_UNROLL
    for (int s = 0; s < kSteps; ++s) {
      QMM_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i) {
        factors[s].value[i % 2][i / 2] =
            __shfl_sync(~0u, round_[slab].value[i % 2][i / 2], step + s, kRound);
      }
    }
    if (slab == kSlabs - 1 && (step + kSteps) % kRound == 0) BeginRound(step + kSteps);
  }

  // sum += partial * (a * b); or (partial * a) * b, where a * b has lost digits or overflowed.
  template <bool kUsual>
  QMM_DEVICE void Add(int step, int slab, Factors last, const float (&partial)[kN / 2],
                      float (&sum)[kN / 2]) const {
    Factors first;
    QMM_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const bool apart = !kUsual && !IsInRange(last.value[i % 2][i / 2]);
      first.value[i % 2][i / 2] = apart ? OfActivations(2 * slab + i % 2, step) : 1.0f;
      if (apart) last.value[i % 2][i / 2] = of_weights_[i / 2][step];
    }
    QMM_UNROLL
    for (int i = 0; i < kN / 2; ++i)
      sum[i] = fmaf(kUsual ? partial[i] : partial[i] * For(first, i), For(last, i), sum[i]);
  }

 private:
  // Whether the product is a normal number.
  static QMM_DEVICE bool IsInRange(float product) {
    return ToBits(product) - ToBits(0x1p-126f) < kF32InfinityBits - ToBits(0x1p-126f);
  }

  QMM_DEVICE void BeginRound(int step) {
    bool in_range = true;
    QMM_UNROLL
    for (int i = 0; i < 2 * kSlabs * kBlocks; ++i) {
      const float product = next_a_[i / kBlocks] * next_b_[i % kBlocks];
      round_[i / kBlocks / 2].value[i / kBlocks % 2][i % kBlocks] = product;
      in_range &= IsInRange(product);
    }
    FetchActivations(step + kRound);
    FetchWeights(step + kRound);
    in_range_ = __all_sync(~0u, in_range);
  }

  // The factor for accumulator `i`.
  QMM_DEVICE float For(const Factors& factors, int i) const {
    const int group_col = 2 * i / kGroup * kGroup;
    const bool second = group_col > 0 && group_col >= second_block_;
    return second ? factors.value[i / 2 % 2][kBlocks - 1] : factors.value[i / 2 % 2][0];
  }

  QMM_DEVICE float OfActivations(int own_row, uint32_t step) const {
    return static_cast<const float*>(operands_.a.block_scales)[rows_[own_row] + step];
  }

  // The step of a round that this lane fetches.
  QMM_DEVICE uint32_t OwnStep(int first_step) const {
    return min(first_step + LaneIndex() % kRound, operands_.layout.steps - 1);
  }
  QMM_DEVICE void FetchActivations(int first_step) {
    QMM_UNROLL
    for (int i = 0; i < 2 * kSlabs; ++i) next_a_[i] = OfActivations(i, OwnStep(first_step));
  }
  QMM_DEVICE void FetchWeights(int first_step) {
    QMM_UNROLL
    for (int i = 0; i < kBlocks; ++i) next_b_[i] = __ldg(of_weights_[i] + OwnStep(first_step));
  }

  const Operands& operands_;
  int second_block_;           // the column of the tile at which it starts
  uint32_t rows_[2 * kSlabs];  // where their scales start
  const float* of_weights_[kBlocks];
  float next_a_[2 * kSlabs];
  float next_b_[kBlocks];
  Factors round_[kSlabs] = {};
  bool in_range_ = false;  // whether all the warp's products in `round_` are in range
};

// The same interface for row and tensor scales, which are applied after the last step.
struct NoBlockScales {
  struct Factors {};

  template <typename Scheduler, typename Tile>
  QMM_DEVICE NoBlockScales(const Scheduler&, const Tile&, int /*row*/) {}
  QMM_DEVICE void Start() {}
  QMM_DEVICE bool in_range() const { return true; }
  template <bool kUsual, int kSteps>
  QMM_DEVICE void FactorsOf(int /*step*/, int /*slab*/, Factors (&)[kSteps]) {}

  template <bool kUsual, int kCount>
  QMM_DEVICE void Add(int /*step*/, int /*slab*/, Factors, const float (&partial)[kCount],
                      float (&sum)[kCount]) const {
    QMM_UNROLL
    for (int i = 0; i < kCount; ++i) sum[i] += partial[i];
  }
};

}  // namespace qmm::cuda
