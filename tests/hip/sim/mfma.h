// The matrix instructions, on a wave's registers.
//
// Products are exact, each 32 of them are summed in float32, and those sums are scaled and added to
// the accumulator in float64. How the hardware rounds inside the instruction is not published.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "kernels/hip/types.h"

namespace qmm::sim {

// Every byte's value.
template <float (*kDecode)(uint8_t)>
inline constexpr std::array<float, 256> kDecoded = [] {
  std::array<float, 256> table = {};
  for (int code = 0; code < 256; ++code) table[code] = kDecode(code);
  return table;
}();

// One lane's registers. `c` is replaced by the result.
struct MfmaLane {
  const void* a;
  const void* b;
  gpu::device::F32x4 c;
  uint8_t scale_a;
  uint8_t scale_b;
};

using MfmaLanes = std::span<MfmaLane* const, gpu::device::kWaveSize>;

// v_mfma_scale_f32_16x16x128_f8f6f4
void MfmaScaled(gpu::device::Element a, gpu::device::Element b, MfmaLanes lanes);
// v_mfma_f32_16x16x32_bf16
void MfmaBF16(MfmaLanes lanes);

}  // namespace qmm::sim
