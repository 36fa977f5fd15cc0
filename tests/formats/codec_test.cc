#include "kernels/formats/codec.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "kernels/formats/philox.h"
#include "kernels/formats/scale.h"

namespace qmm {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Checks the codes 0 to `top`: each comes back, with either sign, and the point halfway to the next
// goes to the even one while its neighbours go to the nearer.
template <typename Encode, typename Decode>
void ExpectNearestEven(Encode encode, Decode decode, int top, int sign) {
  for (int code = 0; code <= top; ++code) {
    const float value = decode(code);
    ASSERT_EQ(encode(value), code);
    ASSERT_EQ(encode(-value), code | sign);
    ASSERT_EQ(ToBits(decode(code | sign)), ToBits(-value));
    if (code == top) break;
    const float halfway = value + (decode(code + 1) - value) / 2;
    ASSERT_EQ(encode(halfway), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(halfway, 0.0f)), code);
    ASSERT_EQ(encode(std::nextafter(halfway, kInfinity)), code + 1);
  }
}

TEST(Codec, E2M1) {
  const float values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (int code = 0; code < 8; ++code) EXPECT_EQ(DecodeE2M1(code), values[code]);
  ExpectNearestEven([](float x) { return EncodeE2M1(x); }, DecodeE2M1, 7, 8);
  EXPECT_EQ(EncodeE2M1(-kInfinity), 0xF);
}

TEST(Codec, E4M3) {
  for (int code = 0; code < 0x7F; ++code) {
    EXPECT_EQ(DecodeE4M3(code),
              code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10));
  }
  ExpectNearestEven([](float x) { return EncodeE4M3(x); }, DecodeE4M3, 0x7E, 0x80);
  EXPECT_EQ(EncodeE4M3(465), 0x7E);
  EXPECT_TRUE(std::isnan(DecodeE4M3(0x7F)));
  EXPECT_TRUE(std::isnan(DecodeE4M3(0xFF)));
}

TEST(Codec, E8M0) {
  for (int code = 0; code < 255; ++code) EXPECT_EQ(DecodeE8M0(code), std::ldexp(1.0, code - 127));
  EXPECT_TRUE(std::isnan(DecodeE8M0(255)));
}

TEST(Codec, F16) {
  EXPECT_EQ(DecodeF16(0x0001), 0x1p-24f);
  EXPECT_EQ(DecodeF16(0x7BFF), 65504.0f);
  EXPECT_EQ(DecodeF16(0xFC00), -kInfinity);
  ExpectNearestEven(EncodeF16, DecodeF16, 0x7BFF, 0x8000);
  EXPECT_EQ(EncodeF16(65519.0f), 0x7BFF);
  EXPECT_EQ(EncodeF16(65520.0f), 0x7C00);
  EXPECT_TRUE(std::isnan(DecodeF16(EncodeF16(FromBits(0x7F800001)))));
}

TEST(Codec, BF16) {
  ExpectNearestEven(EncodeBF16, DecodeBF16, 0x7F7F, 0x8000);
  EXPECT_EQ(EncodeBF16(std::numeric_limits<float>::max()), 0x7F80);
  EXPECT_TRUE(std::isnan(DecodeBF16(EncodeBF16(FromBits(0xFFFFFFFF)))));
}

TEST(Codec, StochasticRoundingGoesUpBelowThePosition) {
  // 2.25 is a quarter of the way from 2 to 3.
  EXPECT_EQ(EncodeE2M1(2.25f, 0x3FFFFFFF), 5);
  EXPECT_EQ(EncodeE2M1(2.25f, 0x40000000), 4);
  EXPECT_EQ(EncodeE2M1(-2.0f, 0), 0xC);
  EXPECT_EQ(EncodeE2M1(7.0f, 0), 7);
  EXPECT_EQ(EncodeE4M3(1000.0f, 0), 0x7E);
}

TEST(Codec, SaturateKeepsNan) {
  EXPECT_EQ(Saturate(-kInfinity, DType::kF16), -65504.0f);
  EXPECT_TRUE(std::isnan(Saturate(FromBits(kF32NanBits), DType::kBF16)));
}

TEST(Scale, MxRulesCarryAtTheirThresholds) {
  const auto fp4 = [](float amax, MxScaleRule rule) {
    return MxBlockScale(Format::kMxFp4, amax, rule);
  };
  EXPECT_EQ(fp4(7.99f, MxScaleRule::kFloor), 127);
  EXPECT_EQ(fp4(6.0f, MxScaleRule::kRceil), 127);
  EXPECT_EQ(fp4(std::nextafter(6.0f, 7.0f), MxScaleRule::kRceil), 128);
  EXPECT_EQ(fp4(std::nextafter(7.0f, 6.0f), MxScaleRule::kEven), 127);
  EXPECT_EQ(fp4(7.0f, MxScaleRule::kEven), 128);
  EXPECT_EQ(fp4(0.0f, MxScaleRule::kRceil), 0);
  EXPECT_EQ(MxBlockScale(Format::kMxFp8, 448.0f, MxScaleRule::kRceil), 127);
  EXPECT_EQ(MxBlockScale(Format::kMxFp8, 496.0f, MxScaleRule::kEven), 128);
}

// The known answer that Random123 publishes for a zero key and counter.
TEST(Philox, KnownAnswer) {
  const PhiloxWords words = Philox(0, 0);
  EXPECT_EQ(words.word[0], 0x6627E8D5u);
  EXPECT_EQ(words.word[1], 0xE169C58Du);
  EXPECT_EQ(words.word[2], 0xBC57AC4Cu);
  EXPECT_EQ(words.word[3], 0x9B00DBD8u);
}

}  // namespace
}  // namespace qmm
