// Scalar conversions between float32 and the narrow types, for host and device alike.
#pragma once

#include <cstdint>

#include "qmm/format.h"

namespace qmm {

inline constexpr float kE4M3Max = 448.0f;
inline constexpr float kE2M1Max = 6.0f;
inline constexpr uint8_t kE4M3Nan = 0x7F;
inline constexpr uint8_t kE8M0Nan = 0xFF;
inline constexpr uint8_t kE8M0One = 127;
inline constexpr uint32_t kF32InfinityBits = 0x7F800000;
inline constexpr uint32_t kF32NanBits = 0x7FC00000;

constexpr uint32_t ToBits(float x) { return __builtin_bit_cast(uint32_t, x); }
constexpr float FromBits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Magnitudes order as these integers do, with infinity and then NaN above all finite ones.
constexpr uint32_t MagnitudeBits(float x) { return ToBits(x) & 0x7FFFFFFF; }
constexpr bool IsFinite(float x) { return MagnitudeBits(x) < kF32InfinityBits; }
constexpr bool IsNan(float x) { return MagnitudeBits(x) > kF32InfinityBits; }
constexpr float Abs(float x) { return FromBits(MagnitudeBits(x)); }
constexpr float Min(float a, float b) { return b < a ? b : a; }
constexpr float Max(float a, float b) { return a < b ? b : a; }
constexpr float Pow2(int exponent) { return FromBits(static_cast<uint32_t>(exponent + 127) << 23); }

// A sign, an exponent and a mantissa, with subnormals. Infinity and NaN are the caller's business.
template <int kExponentBits, int kMantissaBits>
struct Minifloat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kSignShift = kExponentBits + kMantissaBits;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = (127 - kBias) << kMantissaBits;

  static constexpr uint32_t SignOf(float x) { return ToBits(x) >> 31 << kSignShift; }

  static constexpr float Decode(uint32_t code) {
    const uint32_t magnitude = code & ((1u << kSignShift) - 1);
    const float value = magnitude >> kMantissaBits
                            ? FromBits((magnitude + kRebias) << kDropped)
                            : static_cast<float>(magnitude) * Pow2(1 - kBias - kMantissaBits);
    return FromBits(ToBits(value) | (code >> kSignShift & 1) << 31);
  }

  // The code nearest to a magnitude within range, ties to even.
  static constexpr uint32_t Nearest(float magnitude) {
    if (magnitude < Pow2(1 - kBias)) {
      // The sum's last place is worth one subnormal step, so the addition does the rounding.
      const float anchor = Pow2(1 - kBias + kDropped);
      return ToBits(magnitude + anchor) - ToBits(anchor);
    }
    const uint32_t bits = ToBits(magnitude);
    return ((bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped) - kRebias;
  }

  // One of the two codes around a magnitude within range, the upper with a chance equal to the
  // magnitude's position between them.
  static constexpr uint32_t Stochastic(float magnitude, uint32_t random_word) {
    uint32_t below = Nearest(magnitude);
    if (Decode(below) > magnitude) --below;
    const float position = (magnitude - Decode(below)) / (Decode(below + 1) - Decode(below));
    return below + (static_cast<float>(random_word >> 8) * 0x1p-24f < position);
  }
};

using E4M3 = Minifloat<4, 3>;
using E2M1 = Minifloat<2, 1>;
using E5M10 = Minifloat<5, 10>;

// The encoders saturate, keep the sign of zero, and take any input but NaN.
constexpr uint8_t EncodeE4M3(float x) {
  return E4M3::SignOf(x) | E4M3::Nearest(Min(Abs(x), kE4M3Max));
}
constexpr uint8_t EncodeE2M1(float x) {
  return E2M1::SignOf(x) | E2M1::Nearest(Min(Abs(x), kE2M1Max));
}
constexpr uint8_t EncodeE4M3(float x, uint32_t random_word) {
  return E4M3::SignOf(x) | E4M3::Stochastic(Min(Abs(x), kE4M3Max), random_word);
}
constexpr uint8_t EncodeE2M1(float x, uint32_t random_word) {
  return E2M1::SignOf(x) | E2M1::Stochastic(Min(Abs(x), kE2M1Max), random_word);
}

constexpr bool IsE4M3Nan(uint8_t code) { return (code & 0x7F) == kE4M3Nan; }
constexpr float DecodeE4M3(uint8_t code) {
  return IsE4M3Nan(code) ? FromBits(kF32NanBits) : E4M3::Decode(code);
}
constexpr float DecodeE2M1(uint8_t code) { return E2M1::Decode(code); }
constexpr float DecodeE8M0(uint8_t code) {
  if (code == kE8M0Nan) return FromBits(kF32NanBits);
  return code == 0 ? 0x1p-127f : Pow2(code - 127);
}

// The 16-bit types round to nearest even and overflow to infinity, as IEEE 754 has it.
constexpr float DecodeBF16(uint16_t bits) { return FromBits(uint32_t{bits} << 16); }
constexpr uint16_t EncodeBF16(float x) {
  const uint32_t bits = ToBits(x);
  return (IsNan(x) ? kF32NanBits : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

constexpr float DecodeF16(uint16_t bits) {
  if ((bits & 0x7C00) != 0x7C00) return E5M10::Decode(bits);
  return FromBits((bits & 0x8000u) << 16 | kF32InfinityBits | (bits & 0x3FFu) << 13);
}
constexpr uint16_t EncodeF16(float x) {
  return IsNan(x) ? 0x7E00 : E5M10::SignOf(x) | E5M10::Nearest(Min(Abs(x), 65536.0f));
}

constexpr float LargestFinite(DType dtype) {
  if (dtype == DType::kF16) return 65504.0f;
  return FromBits(dtype == DType::kBF16 ? 0x7F7F0000 : 0x7F7FFFFF);
}

// Brings x within the type's finite range, as Dequantize does before it rounds. NaN stays NaN.
constexpr float Saturate(float x, DType dtype) {
  return Max(Min(x, LargestFinite(dtype)), -LargestFinite(dtype));
}

}  // namespace qmm
