// How every architecture stores FP4 codes and NVFP4 scales, so that few instructions make BF16 of
// them.
#pragma once

#include <cstdint>

#include "kernels/formats/codec.h"

namespace qmm::cuda {

// An FP4 word holds the codes of a fragment's four registers: two codes for each register, one in
// either 16-bit half. The codes' bits are interleaved so that a shift and a mask bring a code to a
// BF16's sign (bit 15) and bits 8 to 6, which makes a BF16 worth the code's value times 2^-126.
// The interleave follows the Hopper MXFP4 layout of Triton's triton_kernels.
constexpr uint32_t PackFp4Half(uint32_t code, int fragment_register) {
  const uint32_t sign = code >> 3;
  if (fragment_register < 3) return (sign << 15 | (code & 7) << 6) >> 3 * fragment_register;
  return sign << 14 | (code & 4) << 11 | (code & 3) << 10;
}

constexpr uint32_t UnpackFp4Pair(uint32_t word, int fragment_register) {
  if (fragment_register < 3) return word << 3 * fragment_register & 0x81C081C0;
  return (word << 1 & 0x80008000) | (word >> 5 & 0x01000100) | (word >> 4 & 0x00C000C0);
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
