// How a largest magnitude becomes a scale. Float32 throughout, in the order written.
#pragma once

#include <cstdint>

#include "kernels/formats/codec.h"
#include "qmm/format.h"

namespace qmm {

inline constexpr float kSmallestFp8Scale = 1.0f / (kE4M3Max * 512.0f);
// The floor of NVFP4's global scale, and of the static scale and amax limit that a caller gives.
inline constexpr float kSmallestGivenScale = 1e-30f;
inline constexpr float kNoAmaxLimit = FromBits(kF32InfinityBits);

constexpr float Fp8Scale(float amax, float amax_limit) {
  return Max(Min(amax, amax_limit) / kE4M3Max, kSmallestFp8Scale);
}

constexpr float NvFp4GlobalScale(float amax, float amax_limit) {
  return Max(Min(amax, amax_limit) / (kE4M3Max * kE2M1Max), kSmallestGivenScale);
}

// The dynamic scale of a format that HasTensorScale.
constexpr float TensorScale(Format format, float amax, float amax_limit) {
  return IsNvFp4(format) ? NvFp4GlobalScale(amax, amax_limit) : Fp8Scale(amax, amax_limit);
}

// An E4M3 code.
constexpr uint8_t NvFp4BlockScale(float amax, float global_scale) {
  return EncodeE4M3(Max(amax / global_scale / kE2M1Max, 0x1p-6f));
}

// What a rule adds to amax's bits, so that a mantissa at its threshold carries into the exponent.
constexpr uint32_t MxCarry(Format format, MxScaleRule rule) {
  if (rule == MxScaleRule::kFloor) return 0;
  const bool fp4 = IsFp4(format);
  const uint32_t threshold =
      rule == MxScaleRule::kRceil ? ToBits(fp4 ? 1.5f : 1.75f) + 1 : ToBits(fp4 ? 1.75f : 1.9375f);
  return ToBits(2.0f) - threshold;
}

// The exponent of the element type's largest value.
constexpr int MxElementExponent(Format format) { return IsFp4(format) ? 2 : 8; }

// An E8M0 code. A finite amax cannot reach the upper end.
constexpr uint8_t MxBlockScale(Format format, float amax, MxScaleRule rule) {
  const int exponent = static_cast<int>((ToBits(amax) + MxCarry(format, rule)) >> 23);
  return exponent > MxElementExponent(format) ? exponent - MxElementExponent(format) : 0;
}

// The one-byte scale of a block that held a NaN or an infinity.
constexpr uint8_t NanScale(Format format) { return IsMx(format) ? kE8M0Nan : kE4M3Nan; }

// A one-byte scale's value, before any global scale.
constexpr float DecodeScale(Format format, uint8_t code) {
  return IsMx(format) ? DecodeE8M0(code) : DecodeE4M3(code);
}

}  // namespace qmm
