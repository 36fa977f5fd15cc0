// Widens packed weights to BF16 in registers, as wgmma's fragments. A code's bits are moved to the
// bottom of a BF16's exponent, subnormals included, and multiplies then give it its true size and
// its block scale. Each step is exact while the value is a normal BF16.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/sm90.cuh"

namespace qmm::cuda {

inline constexpr int kFragmentsPerStep = kStepK / 16;

QMM_DEVICE __nv_bfloat162 AsPair(uint32_t bits) { return reinterpret_cast<__nv_bfloat162&>(bits); }

QMM_DEVICE uint32_t Times(uint32_t pair, __nv_bfloat162 factor) {
  const __nv_bfloat162 product = __hmul2_rn(AsPair(pair), factor);
  return reinterpret_cast<const uint32_t&>(product);
}

QMM_DEVICE __nv_bfloat162 PairOfPow2(int exponent) {
  return AsPair((exponent + 127) * 0x00800080u);
}

// Scale `block` of a row's scales for one step, in both halves. Two are converted at once.
template <Format kFormat>
QMM_DEVICE __nv_bfloat162 WidenScale(uint2 scales, int block) {
  const uint32_t two = __byte_perm(block < 4 ? scales.x : scales.y, 0, block & 2 ? 0x4342 : 0x4140);
  const uint32_t bits = IsMx(kFormat) ? __vmaxu2(two << 7, 0x00400040)  // byte 0 is subnormal
                                      : two * 16 + kNvFp4ScaleBase * 0x00010001;
  return block & 1 ? __high2bfloat162(AsPair(bits)) : __low2bfloat162(AsPair(bits));
}

// One warp's 16 rows of one K step. `row` is the first of them within the tile whose codes and
// scales are given. Sums of NVFP4 weights come out short by kNvFp4SumFactor.
template <Format kFormat>
QMM_DEVICE void WidenStep(const uint8_t* codes, const uint8_t* scales, int scale_row_shift, int row,
                          uint32_t (&fragments)[kFragmentsPerStep][4]) {
  const int lane = LaneIndex();
  uint2 row_scales[2] = {};
  QMM_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int own_row = row + lane / 4 + 8 * i;
    if constexpr (IsMx(kFormat)) {
      row_scales[i].x = reinterpret_cast<const uint32_t*>(scales)[own_row];
    } else if constexpr (IsNvFp4(kFormat)) {
      row_scales[i] = reinterpret_cast<const uint2*>(scales)[own_row >> scale_row_shift];
    }
  }

  codes += row * StepCodeBytes(kFormat);
  uint4 words[2];
  if constexpr (IsFp4(kFormat)) {
    words[0] = reinterpret_cast<const uint4*>(codes)[lane];
    words[1] = reinterpret_cast<const uint4*>(codes)[32 + lane];
  }
  QMM_UNROLL
  for (int fragment = 0; fragment < kFragmentsPerStep; ++fragment) {
    QMM_UNROLL
    for (int i = 0; i < 4; ++i) {
      uint32_t pair;
      if constexpr (IsFp4(kFormat)) {
        pair = UnpackFp4Pair(reinterpret_cast<const uint32_t*>(words)[fragment], i);
        if (IsMx(kFormat)) pair = Times(pair, PairOfPow2(126));
      } else {
        const uint8_t* chunk = codes + (lane / 4 + i % 2 * 8) * kStepK + (fragment ^ lane / 4) * 16;
        const uint32_t two = reinterpret_cast<const uint16_t*>(chunk)[i / 2 * 4 + lane % 4];
        // Extends each byte's sign over its half.
        asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(pair) : "r"(two));
        pair = Times(pair << 4 & 0x87F087F0, PairOfPow2(120));
      }
      if constexpr (!HasFloatScales(kFormat)) {
        const int block = fragment * 16 / BlockCols(kFormat);
        pair = Times(pair, WidenScale<kFormat>(row_scales[i % 2], block));
      }
      fragments[fragment][i] = pair;
    }
  }
}

}  // namespace qmm::cuda
