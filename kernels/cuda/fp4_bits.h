// How every architecture stores FP4 codes and NVFP4 scales, so that few instructions make BF16 of
// them.
#pragma once

#include <cstdint>

#include "kernels/formats/codec.h"

namespace qmm::cuda {

// The bits of `ones` where kMask is set, and of `zeros` elsewhere. The assembly keeps the compiler
// from merging later masks into this one, which would take more instructions.
template <uint32_t kMask>
constexpr uint32_t SelectBits(uint32_t ones, uint32_t zeros) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(ones) : "r"(zeros), "n"(kMask));
  return ones;
#else
  return (ones & kMask) | (zeros & ~kMask);
#endif
}

// An FP4 word holds four pairs of codes. Pair i has nibble i of either 16-bit half.
constexpr uint32_t PackFp4Half(uint32_t code, int pair) { return code << 4 * pair; }

// Moves a pair's codes to the signs (bit 15) and bits 8 to 6 of two BF16, which are then worth the
// codes' values times 2^-126, as in Triton's triton_kernels. The pairs of one byte share the work
// of parting signs from magnitudes, so a word takes eleven instructions.
constexpr uint32_t UnpackFp4Pair(uint32_t word, int pair) {
  const uint32_t parted = pair < 2 ? SelectBits<0x01DC01DC>(word << 2, word << 8)
                                   : SelectBits<0x01DC01DC>(word >> 6, word);
  return (pair % 2 == 0 ? parted << 4 : parted) & 0x81C081C0;
}

// An NVFP4 scale is stored as bits 11 to 4 of the BF16 for scale * 2^118, less this. One multiply
// then undoes all but 2^-8 of the codes' 2^-126; a larger power would overflow. Zero has no such
// form, so the codes under a zero scale are stored as zero.
inline constexpr uint32_t kNvFp4ScaleBase = EncodeBF16(0x1p-9f * 0x1p118f);
inline constexpr float kNvFp4SumFactor = 0x1p8f;

constexpr uint8_t PackNvFp4Scale(uint8_t e4m3) {
  return (EncodeBF16(Max(DecodeE4M3(e4m3), 0x1p-9f) * 0x1p118f) - kNvFp4ScaleBase) >> 4;
}

}  // namespace qmm::cuda
