#include "kernels/cuda/sm90/fold.h"

#include <gtest/gtest.h>

#include "kernels/reference/host_matrix.h"

namespace qmm::cuda {
namespace {

using reference::HostMatrix;

// One row of blocks whose first code is `codes[i]`, under `scales[i]`.
std::vector<float> FoldScalesOf(const std::vector<uint8_t>& scales,
                                const std::vector<uint8_t>& codes) {
  auto row = HostMatrix::Quantized(Format::kMxFp4, 1, 32 * std::ssize(scales));
  row.scales = scales;
  for (size_t block = 0; block < codes.size(); ++block) row.values[16 * block] = codes[block];
  return FoldScales(row.view());
}

TEST(Fold, EveryCodeUnderEveryScaleThatFitsIsExact) {
  for (int greatest = 0; greatest < 255; ++greatest) {
    for (int scale = std::max(greatest - 11, 0); scale <= greatest; ++scale) {
      const auto fold_scales =
          FoldScalesOf({static_cast<uint8_t>(scale), static_cast<uint8_t>(greatest)}, {1, 7});
      ASSERT_EQ(fold_scales.size(), 1) << scale << " " << greatest;
      const FoldTable table = FoldTables(fold_scales[0]).For(scale);
      for (int code = 0; code < 8; ++code) {
        const uint8_t folded = (code < 4 ? table.low : table.high) >> code % 4 * 8;
        ASSERT_EQ(double{DecodeE4M3(folded)} * fold_scales[0],
                  double{DecodeE2M1(code)} * DecodeE8M0(scale))
            << code << " " << scale << " " << greatest;
      }
    }
  }
}

TEST(Fold, ScalesTooFarApartDoNotFold) {
  EXPECT_TRUE(FoldScalesOf({120, 132}, {1, 1}).empty());
  EXPECT_TRUE(FoldScalesOf({126, 132, 120}, {1, 1, 0x90}).empty());
}

TEST(Fold, ABlockOfZerosMayHaveAnyScale) {
  EXPECT_EQ(FoldScalesOf({0, 127, 254}, {0x00, 1, 0x88}), std::vector{0x1p-6f});
  for (uint32_t scale = 0; scale < 255; ++scale) {
    ASSERT_EQ(FoldTables(0x1p-6f).For(scale).low & 0xFF, 0) << scale;
  }
}

TEST(Fold, TheNibbleAfterAnOddRowIsNoCode) {
  auto row = HostMatrix::Quantized(Format::kMxFp4, 1, 33);
  row.scales = {127, 0};
  row.values.front() = 1;
  row.values.back() = 0x70;
  EXPECT_EQ(FoldScales(row.view()).size(), 1);
}

TEST(Fold, OnlyMxFp4Folds) {
  EXPECT_TRUE(FoldScales(HostMatrix::Quantized(Format::kNvFp4, 1, 32).view()).empty());
}

}  // namespace
}  // namespace qmm::cuda
