#include "qmm/format.h"

#include <gtest/gtest.h>

namespace qmm {
namespace {

TEST(Format, NamesParseInAnyCase) {
  for (const Format format : kFormats) EXPECT_EQ(ParseFormat(Name(format)), format);
  for (const DType dtype : kDTypes) EXPECT_EQ(ParseDType(Name(dtype)), dtype);
  EXPECT_EQ(ParseFormat("FP8-1X128"), Format::kFp8_1x128);
  EXPECT_EQ(ParseFormat("BF16"), Format::kDense);
  EXPECT_EQ(ParseFormat("nvfp"), std::nullopt);
  EXPECT_EQ(ParseFormat(""), std::nullopt);
}

TEST(Format, BlocksAtTheEdgeAreShort) {
  EXPECT_EQ(CodeBytes(Format::kNvFp4, 3, 17), 27);
  EXPECT_EQ(ScaleBytes(Format::kNvFp4, 3, 17), 6);
  EXPECT_EQ(ScaleBytes(Format::kNvFp4_16x16, 17, 17), 4);
  EXPECT_EQ(ScaleBytes(Format::kFp8_128x128, 129, 128), 8);
  EXPECT_EQ(ScaleBytes(Format::kFp8Row, 3, 1000), 12);
}

TEST(Format, AnEmptyTensorKeepsOnlyATensorScale) {
  for (const Format format : kFormats) {
    const int64_t expected = format == Format::kFp8Tensor ? 4 : 0;
    EXPECT_EQ(ScaleBytes(format, 0, 5), expected) << Name(format);
    EXPECT_EQ(ScaleBytes(format, 5, 0), expected) << Name(format);
  }
}

}  // namespace
}  // namespace qmm
