// Division by a scale in two or three multiply-adds.
#pragma once

#include "kernels/formats/codec.h"

namespace qmm::gpu {

// Whether QuickQuotient serves every x up to `amax`: no step overflows, and none underflows while
// the quotient is large enough for a code other than zero.
constexpr bool QuickQuotientServes(float amax, float scale) {
  return scale >= 0x1p-60f && scale <= 0x1p60f && amax <= scale * 0x1p60f;
}

// One Newton step on x * (1 / scale). It may differ from x / scale in the last place, but never
// across a point where E4M3 or E2M1 round apart, as the tests show for every mantissa of `scale`.
// The residual is negated so that a zero keeps its sign.
template <typename Fma>
constexpr float QuickQuotient(float x, float scale, float reciprocal, Fma fma) {
  const float estimate = x * reciprocal;
  return fma(-fma(estimate, scale, -x), reciprocal, estimate);
}

// The same in two steps, for an x of at most eleven significant bits, as BF16 and F16 have.
// `reciprocal` may be one place off. It is lowered, so that the correction is positive and a zero
// keeps its sign. The bias settles the few quotients that lie just above a point of rounding.
template <typename Fma>
constexpr float QuickQuotientOfHalf(float x, float scale, float reciprocal, Fma fma) {
  const float high = FromBits(ToBits(reciprocal) - 2);
  const float low = (fma(-scale, high, 1.0f) + 0x1p-42f) * high;
  return fma(x, high, x * low);
}

}  // namespace qmm::gpu
