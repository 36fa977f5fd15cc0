#include "kernels/cpu/tiling.h"

#include "gtest/gtest.h"
#include "kernels/plugin/backend.h"

namespace qmm::cpu {
namespace {

constexpr KernelShape kAvx512 = {.strip_cols = 64, .tile_rows = 6, .packed_rows = 4};
constexpr KernelShape kAvx2 = {.strip_cols = 32, .tile_rows = 3, .packed_rows = 2};

void ExpectCovers(int64_t m, int64_t n, int64_t k, const KernelShape& shape, int threads) {
  const Tiling tiling = ChooseTiling(m, n, k, shape, threads);
  ASSERT_TRUE(tiling.rows >= 1 && tiling.rows <= kMaxTaskRows && tiling.strips >= 1 &&
              tiling.row_groups == CeilDiv(m, tiling.rows) &&
              tiling.strip_groups == CeilDiv(n, tiling.strips * shape.strip_cols))
      << m << "x" << n << "x" << k << " on " << threads << " threads";
}

TEST(Tiling, CoversTheOutputWithTasksThatFitTheWorkspace) {
  for (const KernelShape& shape : {kAvx512, kAvx2, kAmxShape}) {
    for (const int threads : {1, 2, 16, 1024}) {
      for (const int64_t extent : {int64_t{1}, int64_t{65}, int64_t{4096}, kMaxExtent}) {
        for (int64_t m = 1; m < 5 * kMaxTaskRows; ++m) {
          ExpectCovers(m, extent, 4096, shape, threads);
          ExpectCovers(m, 4096, extent, shape, threads);
        }
      }
    }
  }
}

TEST(Tiling, ABatchReadsTheWeightsOnce) {
  for (const int64_t m : {1, 32, 256}) {
    EXPECT_EQ(ChooseTiling(m, 4096, 4096, kAvx512, 16).row_groups, 1) << m;
    EXPECT_GE(RowsPerWave(14336), m);
  }
}

TEST(Tiling, NarrowWeightsShareTheirRowsAmongThreads) {
  EXPECT_GE(ChooseTiling(1024, 64, 4096, kAvx512, 16).tasks(), 16);
  EXPECT_EQ(ChooseTiling(256, 64, 4096, kAvx512, 1).tasks(), 1);
}

TEST(Tiling, ASmallProductWakesNoThread) {
  EXPECT_EQ(ChooseTiling(1, 256, 256, kAvx2, 16).tasks(), 1);
  EXPECT_GE(ChooseTiling(1, 4096, 4096, kAvx2, 16).tasks(), 64);
}

TEST(Tiling, ShortStripsAreSeparateTasksOnlyIfAllThreadsHaveWork) {
  EXPECT_EQ(ChooseTiling(1, 2048, 768, kAmxShape, 16, /*share=*/0.125).strips, 1);
  EXPECT_EQ(ChooseTiling(1, 2048, 768, kAmxShape, 16).strips, 3);
}

TEST(Tiling, OnlyAFewRowsSkipThePanel) {
  EXPECT_TRUE(MultipliesPacked(8, kAvx512));
  EXPECT_FALSE(MultipliesPacked(9, kAvx512));
  EXPECT_TRUE(MultipliesPacked(4, kAvx2));
  EXPECT_FALSE(MultipliesPacked(5, kAvx2));
}

TEST(Tiling, AWaveIsBoundedButNeverEmpty) {
  for (int64_t k = 1; k <= kMaxExtent; k *= 2) {
    const int64_t rows = RowsPerWave(k);
    EXPECT_GE(rows, 1);
    EXPECT_TRUE(rows == 1 || rows * RoundUp(k, kChunk) * sizeof(float) <= 128 << 20) << k;
  }
}

}  // namespace
}  // namespace qmm::cpu
