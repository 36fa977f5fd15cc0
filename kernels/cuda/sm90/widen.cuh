// Widens packed weights to BF16 in registers, as wgmma's fragments. A code's bits are moved to the
// bottom of a BF16's exponent, subnormals included, and multiplies then give it its true size and
// its block scale. Each step is exact while the value is a normal BF16.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "kernels/cuda/sm90/layout.h"
#include "kernels/cuda/sm90/ptx.cuh"

namespace qmm::cuda {

QMM_DEVICE __nv_bfloat162 AsPair(uint32_t bits) { return reinterpret_cast<__nv_bfloat162&>(bits); }

QMM_DEVICE uint32_t Times(uint32_t pair, __nv_bfloat162 factor) {
  const __nv_bfloat162 product = __hmul2_rn(AsPair(pair), factor);
  return reinterpret_cast<const uint32_t&>(product);
}

QMM_DEVICE __nv_bfloat162 PairOfPow2(int exponent) {
  return AsPair((exponent + 127) * 0x00800080u);
}

// Scale `block` of a row's scales for one step, in both halves. Two are converted at once. An MX
// scale comes out times 2^kShift, which must not overflow.
template <Format kFormat, int kShift>
QMM_DEVICE __nv_bfloat162 WidenScale(uint2 scales, int block) {
  const uint32_t two = __byte_perm(block < 4 ? scales.x : scales.y, 0, block & 2 ? 0x4342 : 0x4140);
  uint32_t bits = two * 16 + kNvFp4ScaleBase * 0x00010001;
  if (IsMx(kFormat)) {
    bits = (two << 7) + kShift * 0x00800080;
    if (kShift == 0) bits = __vmaxu2(bits, 0x00400040);  // byte 0 is subnormal
  }
  return block & 1 ? __high2bfloat162(AsPair(bits)) : __low2bfloat162(AsPair(bits));
}

// One warp's 16 rows of one K step. Sums of NVFP4 weights come out short by kNvFp4SumFactor.
template <Format kFormat>
class StepWeights {
 public:
  StepWeights() = default;

  // `row` is the warp's first within the tile whose codes and scales are given.
  QMM_DEVICE StepWeights(const uint8_t* codes, const uint8_t* scales, int scale_row_shift, int row)
      : codes_(codes + row * StepCodeBytes(kFormat)) {
    QMM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int own_row = row + LaneIndex() / 4 + 8 * i;
      if constexpr (IsMx(kFormat)) {
        scales_[i].x = reinterpret_cast<const uint32_t*>(scales)[own_row];
      } else if constexpr (IsNvFp4(kFormat)) {
        scales_[i] = reinterpret_cast<const uint2*>(scales)[own_row >> scale_row_shift];
      }
      if constexpr (IsFp4(kFormat)) {
        const int chunk = Fp4Chunk(LaneIndex() / 4, LaneIndex() % 4 + 4 * i);
        words_[i] = reinterpret_cast<const uint4*>(codes_)[chunk];
      }
    }
    if (IsMx(kFormat))
      others_ = reinterpret_cast<const uint2*>(scales)[row / 64 * 32 + LaneIndex()];
  }

  // Whether one multiply does, because the scales can carry 2^kCodeShift. NVFP4's always do, and
  // MX's while they are below 2. The answer is the whole warpgroup's, since its warps must all
  // run the very same wgmma instructions.
  QMM_DEVICE bool usual() const {
    return !IsMx(kFormat) || !__any_sync(~0u, (others_.x | others_.y) & 0x80808080);
  }

  // Makes the fragments of one half of the step, each of 16 columns.
  template <bool kUsual>
  QMM_DEVICE void Widen(int half, uint32_t (&fragments)[4][4]) const {
    constexpr int kScaleShift = IsMx(kFormat) && kUsual ? kCodeShift : 0;
    QMM_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int index = 4 * half + i / 4;
      uint32_t pair = IsFp4(kFormat) ? Fp4Pair(index, i % 4) : Fp8Pair(index, i % 4);
      if (!IsNvFp4(kFormat) && kScaleShift == 0) pair = Times(pair, PairOfPow2(kCodeShift));
      if constexpr (!HasFloatScales(kFormat)) {
        const int block = index * 16 / BlockCols(kFormat);
        pair = Times(pair, WidenScale<kFormat, kScaleShift>(scales_[i % 2], block));
      }
      fragments[i / 4][i % 4] = pair;
    }
  }

 private:
  // A code's bits in a BF16 are worth its value over 2^kCodeShift.
  static constexpr int kCodeShift = IsFp4(kFormat) ? 126 : 120;

  // These two give the bits of register `i` of fragment `index`.
  QMM_DEVICE uint32_t Fp4Pair(int index, int i) const {
    const uint32_t word = reinterpret_cast<const uint32_t*>(words_)[i / 2 * 4 + index / 2];
    return UnpackFp4Pair(word, Fp4PairInWord(i % 2 * 8, index * 16));
  }
  QMM_DEVICE uint32_t Fp8Pair(int index, int i) const {
    const int lane = LaneIndex();
    const uint8_t* chunk = codes_ + (lane / 4 + i % 2 * 8) * kStepK + (index ^ lane / 4) * 16;
    const uint32_t two = reinterpret_cast<const uint16_t*>(chunk)[i / 2 * 4 + lane % 4];
    return Prmt(two, 0, 0x9180) << 4 & 0x87F087F0;  // the selector extends each byte's sign
  }

  const uint8_t* codes_;
  uint4 words_[2];
  uint2 scales_[2] = {};
  uint2 others_ = {};  // MX scales: the warp's lanes have those of all the warpgroup's rows
};

}  // namespace qmm::cuda
