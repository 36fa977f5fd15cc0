// The float32 scales of FP8_1X128 activations and FP8_128X128 weights, as one thread of the FP8
// GEMM applies them to its partial sums.
#pragma once

#include <cstdint>
#include <numeric>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/sm90.cuh"

namespace qmm::cuda {

// K steps go in rounds of four. The four lanes that share rows each fetch one step's scales, a
// round ahead, so that a step costs only shuffles. kN is the tile's width.
template <int kSlabs, int kN>
class BlockScales {
 public:
  static constexpr int kRound = 4;
  static constexpr int kBlocks = 128 % kN == 0 ? 1 : 2;  // of weights, that a tile may span
  static_assert(kN <= 128 || kN == 192);

  // For a thread's two rows of one slab.
  struct Factors {
    float value[2][kBlocks];
  };

  // `row` is the thread's first, and `col` the tile's. Past the edges, the last scales stand in.
  QMM_DEVICE BlockScales(const gpu::GemmCall& call, const WeightsLayout& layout, int row, int col)
      : call_(call), layout_(layout), col_in_block_(col % 128) {
    QMM_UNROLL
    for (int i = 0; i < 2 * kSlabs; ++i) {
      rows_[i] = min(row + i / 2 * 64 + i % 2 * 8, static_cast<int>(call.shape.m) - 1);
    }
    QMM_UNROLL
    for (int i = 0; i < kBlocks; ++i) {
      const int block = min(col / 128 + i, static_cast<int>(call.shape.n - 1) / 128);
      of_weights_[i] = static_cast<const float*>(call.weights) + layout.FloatScaleIndex(block, 0);
    }
    Fetch(0);
  }

  // Returns whether, in the whole warp, every product of two scales in this round is in range.
  QMM_DEVICE bool BeginRound(int step) {
    bool in_range = true;
    QMM_UNROLL
    for (int i = 0; i < 2 * kSlabs * kBlocks; ++i) {
      const float product = next_a_[i / kBlocks] * next_b_[i % kBlocks];
      round_[i / kBlocks / 2].value[i / kBlocks % 2][i % kBlocks] = product;
      in_range &= IsInRange(product);
    }
    Fetch(step + kRound);
    return __all_sync(~0u, in_range);
  }

  QMM_DEVICE Factors ProductsOf(int step, int slab) const {
    Factors products;
    QMM_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      products.value[i % 2][i / 2] =
          __shfl_sync(~0u, round_[slab].value[i % 2][i / 2], step, kRound);
    }
    return products;
  }

  // sum += partial * (a * b); or (partial * a) * b, where a * b has lost digits or overflowed.
  template <bool kAllInRange>
  QMM_DEVICE void Add(int step, int slab, Factors last, const float (&partial)[kN / 2],
                      float (&sum)[kN / 2]) const {
    Factors first;
    QMM_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const bool apart = !kAllInRange && !IsInRange(last.value[i % 2][i / 2]);
      first.value[i % 2][i / 2] = apart ? OfActivations(2 * slab + i % 2, step) : 1.0f;
      if (apart) last.value[i % 2][i / 2] = of_weights_[i / 2][step];
    }
    QMM_UNROLL
    for (int i = 0; i < kN / 2; ++i) {
      sum[i] = fmaf(kAllInRange ? partial[i] : partial[i] * For(first, i), For(last, i), sum[i]);
    }
  }

 private:
  static QMM_DEVICE bool IsInRange(float product) {
    return ToBits(product) - ToBits(0x1p-126f) < kF32InfinityBits - ToBits(0x1p-126f);
  }

  // The entry for accumulator `i`.
  QMM_DEVICE float For(const Factors& factors, int i) const {
    constexpr int kGroup = std::gcd(kN, 128);  // columns that cannot span two blocks
    const int group_col = 2 * i / kGroup * kGroup;
    const bool second = group_col > 0 && col_in_block_ + group_col >= 128;
    return second ? factors.value[i / 2 % 2][kBlocks - 1] : factors.value[i / 2 % 2][0];
  }

  QMM_DEVICE float OfActivations(int own_row, uint32_t step) const {
    const uint64_t index = uint64_t{rows_[own_row]} * static_cast<uint32_t>(layout_.steps) + step;
    return static_cast<const float*>(call_.a.block_scales)[index];
  }

  QMM_DEVICE void Fetch(int first_step) {
    const uint32_t step = min(first_step + LaneIndex() % kRound, layout_.steps - 1);
    QMM_UNROLL
    for (int i = 0; i < 2 * kSlabs; ++i) next_a_[i] = OfActivations(i, step);
    QMM_UNROLL
    for (int i = 0; i < kBlocks; ++i) next_b_[i] = of_weights_[i][step];
  }

  const gpu::GemmCall& call_;
  const WeightsLayout& layout_;
  int col_in_block_;
  uint32_t rows_[2 * kSlabs];
  const float* of_weights_[kBlocks];
  float next_a_[2 * kSlabs];
  float next_b_[kBlocks];
  Factors round_[kSlabs];
};

// The same for row and tensor scales, which wait for the epilogue.
struct NoBlockScales {
  static constexpr int kRound = 1 << 30;
  struct Factors {};

  QMM_DEVICE NoBlockScales(const gpu::GemmCall&, const WeightsLayout&, int /*row*/, int /*col*/) {}
  QMM_DEVICE bool BeginRound(int /*step*/) { return true; }
  QMM_DEVICE Factors ProductsOf(int /*step*/, int /*slab*/) const { return {}; }

  template <bool kAllInRange, int kCount>
  QMM_DEVICE void Add(int /*step*/, int /*slab*/, Factors, const float (&partial)[kCount],
                      float (&sum)[kCount]) const {
    QMM_UNROLL
    for (int i = 0; i < kCount; ++i) sum[i] += partial[i];
  }
};

}  // namespace qmm::cuda
