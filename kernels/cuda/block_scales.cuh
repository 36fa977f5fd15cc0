// The float32 scales of FP8_1X128 activations and FP8_128X128 weights, as one thread of the FP8
// GEMM applies them to its partial sums.
#pragma once

#include <cstdint>
#include <numeric>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/sm90.cuh"

namespace qmm::cuda {

// The four lanes that share rows each fetch and multiply the scales of one K step in four, a round
// ahead, so that a step costs only shuffles. kN is the tile's width.
template <int kSlabs, int kN>
class BlockScales {
 public:
  static constexpr int kBlocks = 128 % kN == 0 ? 1 : 2;  // of weights, that a tile may span
  static_assert(kN <= 128 || kN == 192);

  // For a thread's two rows of one slab.
  struct Products {
    float value[2][kBlocks];
    bool in_range;  // the warp's, for the whole round
  };

  // `row` is the thread's first, and `col` the tile's.
  QMM_DEVICE BlockScales(const gpu::GemmCall& call, const WeightsLayout& layout, int row, int col)
      : call_(call), layout_(layout), row_(row), col_(col) {
    Fetch(0);
  }

  // Of the steps from `step` on, which lie in one round. Calls come in the order of the steps.
  template <int kSteps>
  QMM_DEVICE void Get(int step, Products (&products)[kSlabs][kSteps]) {
    if (step % 4 == 0) BeginRound(step);
    QMM_UNROLL
    for (int i = 0; i < kSlabs * kSteps; ++i) {
      const Products& round = round_[i / kSteps];
      Products& own = products[i / kSteps][i % kSteps];
      own.in_range = round.in_range;
      QMM_UNROLL
      for (int j = 0; j < 2 * kBlocks; ++j) {
        own.value[j % 2][j / 2] = __shfl_sync(~0u, round.value[j % 2][j / 2], step + i % kSteps, 4);
      }
    }
  }

  // sum += partial * (a * b); or (partial * a) * b, where a * b has lost digits or overflowed.
  QMM_DEVICE void Add(int step, int slab, Products products, float (&partial)[kN / 2],
                      float (&sum)[kN / 2]) const {
    if (!products.in_range) [[unlikely]] {
      Products first;
      QMM_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i) {
        float& product = products.value[i % 2][i / 2];
        const bool apart = !IsInRange(product);
        first.value[i % 2][i / 2] = apart ? OfActivations(2 * slab + i % 2, step) : 1.0f;
        if (apart) product = OfWeights(i / 2, step);
      }
      QMM_UNROLL
      for (int i = 0; i < kN / 2; ++i) partial[i] *= For(first, i);
    }
    QMM_UNROLL
    for (int i = 0; i < kN / 2; ++i) sum[i] = fmaf(partial[i], For(products, i), sum[i]);
  }

 private:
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
    in_range = __all_sync(~0u, in_range);
    QMM_UNROLL
    for (Products& products : round_) products.in_range = in_range;
    Fetch(step + 4);
  }

  // The entry for accumulator `i`.
  QMM_DEVICE float For(const Products& products, int i) const {
    constexpr int kGroup = std::gcd(kN, 128);  // columns that cannot span two blocks
    const int group_col = 2 * i / kGroup * kGroup;
    const bool second = group_col > 0 && col_ % 128 + group_col >= 128;
    return second ? products.value[i / 2 % 2][kBlocks - 1] : products.value[i / 2 % 2][0];
  }

  // Past the edges, these read the last row or block.
  QMM_DEVICE float OfActivations(int own_row, int step) const {
    const int row =
        min(row_ + own_row / 2 * 64 + own_row % 2 * 8, static_cast<int>(call_.shape.m) - 1);
    return static_cast<const float*>(call_.a.block_scales)[int64_t{row} * layout_.steps + step];
  }
  QMM_DEVICE float OfWeights(int block, int step) const {
    const int row = min(col_ / 128 + block, static_cast<int>(call_.shape.n - 1) / 128);
    return static_cast<const float*>(call_.weights)[layout_.FloatScaleIndex(row, step)];
  }

  QMM_DEVICE void Fetch(int first_step) {
    const int step = min(first_step + LaneIndex() % 4, layout_.steps - 1);
    QMM_UNROLL
    for (int i = 0; i < 2 * kSlabs; ++i) next_a_[i] = OfActivations(i, step);
    QMM_UNROLL
    for (int i = 0; i < kBlocks; ++i) next_b_[i] = OfWeights(i, step);
  }

  const gpu::GemmCall& call_;
  const WeightsLayout& layout_;
  int row_;
  int col_;
  float next_a_[2 * kSlabs];
  float next_b_[kBlocks];
  Products round_[kSlabs];
};

// The same for row and tensor scales, which wait for the epilogue.
struct NoBlockScales {
  struct Products {};

  QMM_DEVICE NoBlockScales(const gpu::GemmCall&, const WeightsLayout&, int /*row*/, int /*col*/) {}

  template <typename Array>
  QMM_DEVICE void Get(int /*step*/, Array& /*products*/) {}

  template <int kCount>
  QMM_DEVICE void Add(int /*step*/, int /*slab*/, Products, float (&partial)[kCount],
                      float (&sum)[kCount]) const {
    QMM_UNROLL
    for (int i = 0; i < kCount; ++i) sum[i] += partial[i];
  }
};

}  // namespace qmm::cuda
