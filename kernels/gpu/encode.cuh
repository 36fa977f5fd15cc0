// From a run's values to its codes.
#pragma once

#include <cstdint>

#include "kernels/formats/philox.h"
#include "kernels/formats/scale.h"
#include "kernels/gpu/quotient.h"
#include "kernels/gpu/run.cuh"

namespace qmm::gpu {

template <Format kFormat>
inline constexpr int kCodeBits = IsFp4(kFormat) ? 4 : 8;

template <Format kFormat>
using RunCodes = Run<kCodeBits<kFormat>>;

struct FusedMultiplyAdd {
  QMM_DEVICE float operator()(float a, float b, float c) const { return device::Fma(a, b, c); }
};

// Rounds x / scale to nearest. Needs finite values, and unless `scale` is MX's power of two,
// QuickQuotientServes. kBits is 16 if the values were BF16 or F16.
template <Format kFormat, int kBits = 32>
QMM_DEVICE RunCodes<kFormat> EncodeQuickly(RunValues x, float scale) {
  // A power of two is inverted by negating its exponent, which also serves the subnormal 2^-127.
  const float reciprocal = IsMx(kFormat)
                               ? FromBits(ToBits(0x1p127f) - (ToBits(scale) & kF32InfinityBits))
                               : 1.0f / scale;
  const auto divide = [&](float value, float k) {
    if (IsMx(kFormat)) return value * (reciprocal / k);
    if (kBits == 32) return QuickQuotient(value, scale * k, reciprocal / k, FusedMultiplyAdd());
    return QuickQuotientOfHalf(value, scale * k, device::FastDivide(1.0f, scale * k),
                               FusedMultiplyAdd());
  };
  RunCodes<kFormat> codes;
  if constexpr (IsFp4(kFormat)) {
    QMM_UNROLL
    for (int i = 0; i < 2; ++i) codes.word[i] = device::PackE2M1(&x.value[8 * i], divide);
  } else {
    QMM_UNROLL
    for (float& value : x.value) value = divide(value, 1.0f);
    QMM_UNROLL
    for (int i = 0; i < 4; ++i) codes.word[i] = device::PackE4M3(&x.value[4 * i]);
  }
  return codes;
}

// Returns the first element and moves the rest down. A loop that stays rolled walks an array this
// way, as an index would send the array from registers to memory.
template <typename T, int kCount>
QMM_DEVICE T ShiftOut(T (&array)[kCount]) {
  const T first = array[0];
  QMM_UNROLL
  for (int i = 0; i + 1 < kCount; ++i) array[i] = array[i + 1];
  return first;
}

// Takes any values and scale, one element at a time. `seed` counts only if `stochastic`, and
// `first_index` is the run's place in its request.
template <Format kFormat>
QMM_DEVICE RunCodes<kFormat> EncodeGenerally(RunValues x, float scale, bool stochastic,
                                             uint64_t seed, uint64_t first_index) {
  constexpr int kBits = kCodeBits<kFormat>;
  constexpr int kWords = kBits / 2;
  RunCodes<kFormat> codes = {};
  PhiloxWords random = {};
  QMM_NO_UNROLL
  for (uint64_t index = first_index; index < first_index + kRunLength; ++index) {
    const float value = ShiftOut(x.value);
    const float scaled = value / scale;
    uint32_t code;
    if (!stochastic) {
      code = kBits == 4 ? EncodeE2M1(scaled) : EncodeE4M3(scaled);
    } else {
      if (index == first_index || index % 4 == 0) random = Philox(seed, index / 4);
      const uint32_t even = index & 2 ? random.word[2] : random.word[0];
      const uint32_t odd = index & 2 ? random.word[3] : random.word[1];
      const uint32_t word = index & 1 ? odd : even;
      code = kBits == 4 ? EncodeE2M1(scaled, word) : EncodeE4M3(scaled, word);
    }
    if (kBits == 8 && !IsFinite(value)) code = kE4M3Nan;
    QMM_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const uint32_t above = i + 1 < kWords ? codes.word[(i + 1) % kWords] : code;
      codes.word[i] = codes.word[i] >> kBits | above << (32 - kBits);
    }
  }
  return codes;
}

}  // namespace qmm::gpu
