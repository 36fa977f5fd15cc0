// Division by a scale in three multiply-adds.
#pragma once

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

}  // namespace qmm::gpu
