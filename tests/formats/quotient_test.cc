#include "kernels/gpu/quotient.h"

#include <gtest/gtest.h>

#include <cmath>

#include "kernels/formats/codec.h"

namespace qmm::gpu {
namespace {

float Quick(float x, float scale) {
  return QuickQuotient(x, scale, 1.0f / scale,
                       [](float a, float b, float c) { return std::fma(a, b, c); });
}

// `error` is that of the reciprocal, in its last place.
float QuickOfHalf(float x, float scale, int error) {
  return QuickQuotientOfHalf(x, scale, FromBits(ToBits(1.0f / scale) + error),
                             [](float a, float b, float c) { return std::fma(a, b, c); });
}

int SideOf(float value, float tie) { return (value > tie) - (value < tie); }

// E4M3 and E2M1 round apart only at numbers of at most five significant bits, and powers of two
// change nothing. So it is enough that, for every mantissa of the scale and every such tie, the
// numerators next to the tie fall on the same side of it as with a true division.
TEST(QuickQuotient, AgreesWithDivisionAtEveryTie) {
  int64_t disagreements = 0;
  for (uint32_t bits = ToBits(1.0f); bits < ToBits(2.0f); ++bits) {
    const float scale = FromBits(bits);
    for (int sixteenths = 16; sixteenths < 32; ++sixteenths) {
      const float tie = static_cast<float>(sixteenths) / 16;
      for (const int offset : {-1, 0, 1}) {
        const float x = FromBits(ToBits(tie * scale) + offset);
        disagreements += SideOf(Quick(x, scale), tie) != SideOf(x / scale, tie);
      }
    }
  }
  EXPECT_EQ(disagreements, 0);
}

// Likewise. Only the numerator of eleven bits that is nearest to the tie can be near it at all.
TEST(QuickQuotientOfHalf, AgreesWithDivisionAtEveryTie) {
  constexpr uint32_t kLastPlace = 1 << 13;
  int64_t disagreements = 0;
  for (uint32_t bits = ToBits(1.0f); bits < ToBits(2.0f); ++bits) {
    const float scale = FromBits(bits);
    for (int sixteenths = 16; sixteenths < 32; ++sixteenths) {
      const float tie = static_cast<float>(sixteenths) / 16;
      const float x = FromBits((ToBits(tie * scale) + kLastPlace / 2) / kLastPlace * kLastPlace);
      for (const int error : {-1, 0, 1}) {
        disagreements += SideOf(QuickOfHalf(x, scale, error), tie) != SideOf(x / scale, tie);
      }
    }
  }
  EXPECT_EQ(disagreements, 0);
}

TEST(QuickQuotient, KeepsTheSignOfZeroAndOfWhatUnderflows) {
  for (const float scale : {0x1p-60f, 3.0f, 0x1p60f}) {
    for (const float x : {0.0f, 0x1p-149f}) {
      EXPECT_FALSE(std::signbit(Quick(x, scale)));
      EXPECT_TRUE(std::signbit(Quick(-x, scale)));
      for (const int error : {-1, 0, 1}) {
        EXPECT_FALSE(std::signbit(QuickOfHalf(x, scale, error)));
        EXPECT_TRUE(std::signbit(QuickOfHalf(-x, scale, error)));
      }
    }
  }
}

TEST(QuickQuotient, DeclinesExtremes) {
  EXPECT_TRUE(QuickQuotientServes(448.0f, 1.0f));
  EXPECT_FALSE(QuickQuotientServes(1e30f, 1.0f));
  EXPECT_FALSE(QuickQuotientServes(0.0f, 1e-30f));
  EXPECT_FALSE(QuickQuotientServes(1.0f, FromBits(kF32NanBits)));
}

}  // namespace
}  // namespace qmm::gpu
