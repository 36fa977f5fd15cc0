// Widens packed weights to BF16 in registers. A code's bits are moved to the bottom of a BF16's
// exponent, and multiplies then give it its true size and its block scale. Each step is exact while
// the value is a normal BF16.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm80/layout.h"
#include "kernels/cuda/sm80/ptx.cuh"
#include "kernels/gpu/run.cuh"

namespace qmm::cuda::sm80 {

using Chunk = gpu::Words<kChunkBytes / 4>;

template <Format kFormat>
inline constexpr int kLaneChunks = StepCodeBytes(kFormat) / kChunkBytes / kLanes;

// A lane's share of one step of a panel. Float32 scales are not applied, and sums of NVFP4 weights
// come out short by kNvFp4SumFactor.
template <Format kFormat>
class StepWeights {
 public:
  // `codes` and `scales` are the step's, as layout.h has them.
  QMM_DEVICE StepWeights(const Chunk* codes, const Chunk* scales, int lane, int scale_lane_shift) {
    QMM_UNROLL
    for (int i = 0; i < kLaneChunks<kFormat>; ++i) codes_[i] = codes[i * kLanes + lane];
    if constexpr (!HasFloatScales(kFormat)) {
      scales_ = reinterpret_cast<const Scales*>(scales)[lane >> scale_lane_shift];
    }
  }

  QMM_DEVICE void Widen(int fragment, uint32_t (&registers)[4]) const {
    QMM_UNROLL
    for (int reg = 0; reg < 4; ++reg) {
      const int index = (4 * fragment + reg) / RegistersPerWord(kFormat);
      const uint32_t word = codes_[index / 4].word[index % 4];
      uint32_t pair = IsFp4(kFormat) ? UnpackFp4Pair(word, reg) : UnpackFp8Pair(word, reg);
      if (!IsNvFp4(kFormat)) pair = MulBF16x2(pair, kCodeFactor * kEachHalf);
      if (!HasFloatScales(kFormat)) pair = MulBF16x2(pair, BothHalves(ScalesOf(fragment), reg % 2));
      registers[reg] = pair;
    }
  }

 private:
  using Scales = gpu::Words<IsMx(kFormat) ? 2 : 4>;

  static constexpr uint32_t kEachHalf = 0x00010001;
  // What gives a code its true size. NVFP4's stored scales include it.
  static constexpr uint32_t kCodeFactor = EncodeBF16(IsFp4(kFormat) ? 0x1p126f : 0x1p120f);

  // The scales of the lane's two rows of a fragment, as a pair of BF16.
  QMM_DEVICE uint32_t ScalesOf(int fragment) const {
    const uint32_t four = scales_.word[fragment / (IsMx(kFormat) ? 4 : 2)];
    const uint32_t two = Prmt(four, fragment % 2 == 0 ? 0x4140 : 0x4342);
    if (IsNvFp4(kFormat)) return two * 16 + kNvFp4ScaleBase * kEachHalf;
    return MaxBF16x2(two << 7, 0x0040 * kEachHalf);  // byte 0 is the subnormal 2^-127
  }

  Chunk codes_[kLaneChunks<kFormat>];
  Scales scales_ = {};
};

}  // namespace qmm::cuda::sm80
