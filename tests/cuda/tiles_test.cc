#include "kernels/cuda/sm90/tiles.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "kernels/tools/conformance/tile_shapes.h"

namespace qmm::cuda {
namespace {

constexpr int kH100 = 132;
constexpr FormatPair kRows = {Format::kFp8Row, Format::kFp8Row};
constexpr FormatPair kBlocks = {Format::kFp8_1x128, Format::kFp8_128x128};
constexpr FormatPair kNvFp4 = {Format::kDense, Format::kNvFp4};
constexpr FormatPair kFolded = {Format::kFp8Row, Format::kMxFp4};

std::pair<int, int> Fp8Shape(FormatPair pair, int64_t m, int64_t n) {
  const Fp8Tile& tile = kFp8Tiles.at(ChooseFp8Tile({pair, m, n, 4096}, kH100));
  return {tile.m, tile.n};
}

int MixedRows(FormatPair pair, int64_t m, int64_t n, bool decode) {
  return kMixedTiles.at(ChooseMixedTile({pair, m, n, 4096}, decode, kH100)).m;
}

TEST(Fp8Tiles, FewRowsSpreadTheWeightsOverTheDevice) {
  EXPECT_EQ(Fp8Shape(kRows, 1, 4096), std::pair(16, 32));
  EXPECT_EQ(Fp8Shape(kRows, 16, 6144), std::pair(16, 48));
  EXPECT_EQ(Fp8Shape(kRows, 17, 6144), std::pair(32, 48));
  EXPECT_EQ(Fp8Shape(kRows, 33, 6144), std::pair(64, 48));
  EXPECT_EQ(Fp8Shape(kRows, 64, 28672), std::pair(64, 112));
}

TEST(Fp8Tiles, ManyRowsFillWholeWaves) {
  EXPECT_EQ(Fp8Shape(kRows, 128, 4096), std::pair(64, 64));
  EXPECT_EQ(Fp8Shape(kRows, 128, 6144), std::pair(64, 96));
  EXPECT_EQ(Fp8Shape(kRows, 256, 6144), std::pair(128, 96));
  EXPECT_EQ(Fp8Shape(kRows, 1024, 6144), std::pair(128, 192));
  EXPECT_EQ(Fp8Shape(kRows, 1024, 4096), std::pair(128, 256));
  EXPECT_EQ(Fp8Shape(kBlocks, 4096, 4096), std::pair(128, 256));
}

TEST(Tiles, GrowALittleForOneMoreRow) {
  EXPECT_EQ(Fp8Shape(kRows, 129, 8192), std::pair(192, 64));
  EXPECT_EQ(Fp8Shape(kBlocks, 129, 57344), std::pair(192, 112));
  EXPECT_EQ(MixedRows(kNvFp4, 129, 57344, false), 144);
  EXPECT_EQ(MixedRows(kNvFp4, 257, 8192, false), 144);
}

TEST(Tiles, TheConformanceSuiteReachesEveryOne) {
  std::set<int> fp8;
  std::set<int> mixed;
  std::set<int> folded;
  constexpr int64_t kDepth = conformance::kTileShapesK;
  for (auto [n, heights] : conformance::TileShapes()) {
    std::ranges::copy(conformance::kDecodeHeights, std::back_inserter(heights));
    for (const int64_t m : heights) {
      fp8.insert(ChooseFp8Tile({kRows, m, n, kDepth}, kH100));
      mixed.insert(ChooseMixedTile({kNvFp4, m, n, kDepth}, m <= kDecodeRows, kH100));
      folded.insert(ChooseFoldedTile({kFolded, m, n, kDepth}, m <= kDecodeRows, kH100));
    }
  }
  EXPECT_EQ(fp8.size(), kFp8Tiles.size());
  EXPECT_EQ(mixed.size(), kMixedTiles.size());
  EXPECT_EQ(folded.size(), kFoldedTiles.size());
}

TEST(MixedTiles, OnlyTilesThatCanSplitServeDecode) {
  for (const int64_t m : {1, 16, 17, 64, 65, 5000}) {
    EXPECT_TRUE(kMixedTiles.at(ChooseMixedTile({kNvFp4, m, 28672, 4096}, true, kH100)).splits) << m;
  }
}

TEST(MixedTiles, GrowWithTheWork) {
  EXPECT_EQ(MixedRows(kNvFp4, 128, 4096, false), 64);
  EXPECT_EQ(MixedRows(kNvFp4, 256, 6144, false), 128);
  EXPECT_EQ(MixedRows(kNvFp4, 4096, 4096, false), 256);
  EXPECT_EQ(MixedRows({Format::kDense, Format::kFp8_128x128}, 4096, 4096, false), 128);
}

TEST(GroupedTiles, BothProductsHaveATileThatHoldsTheChosenRows) {
  for (const FormatPair up : kFormatPairs) {
    for (const FormatPair down : kFormatPairs) {
      for (int64_t rows = 1; rows <= 1 << 17; rows += rows / 4 + 1) {
        const int tile_rows = ChooseGroupTileRows(up, down, rows, 32);
        for (const FormatPair pair : {up, down}) {
          const int tile = GroupedTileFor(pair, tile_rows);
          ASSERT_GE(IsMixed(pair) ? kGroupedMixedTiles.at(tile).m : kGroupedFp8Tiles.at(tile).m,
                    tile_rows);
          ASSERT_TRUE(!IsMixed(pair) || Fits(kGroupedMixedTiles.at(tile), pair.weights));
        }
      }
    }
  }
}

TEST(GroupedTiles, GrowWithEachExpertsRows) {
  EXPECT_EQ(ChooseGroupTileRows(kBlocks, kBlocks, 128 * 8, 128), 16);
  EXPECT_EQ(ChooseGroupTileRows(kBlocks, kBlocks, 4096 * 8, 128), 128);
  EXPECT_EQ(ChooseGroupTileRows(kNvFp4, kNvFp4, 128 * 8, 128), 16);
  EXPECT_EQ(ChooseGroupTileRows(kNvFp4, kNvFp4, 4096 * 8, 128), 96);
}

TEST(DecodeSplits, GiveEveryBlockAStep) {
  for (const int64_t n : {1, 4096, 128256}) {
    for (int64_t k = 1; k < 20000; k += 127) {
      ASSERT_GE(DecodeSplits(Format::kNvFp4, n, k), 1);
      ASSERT_LE(DecodeSplits(Format::kNvFp4, n, k),
                std::min<int64_t>(kMostSplits, CeilDiv(k, gpu::kStepK)));
    }
  }
  EXPECT_EQ(DecodeSplits(Format::kNvFp4, 6144, 4096), 2);
  EXPECT_EQ(DecodeSplits(Format::kFp8Row, 6144, 4096), 4);
  EXPECT_EQ(DecodeSplits(Format::kNvFp4, 4096, 14336), 7);
  EXPECT_EQ(DecodeSplits(Format::kNvFp4, 28672, 4096), 1);
}

}  // namespace
}  // namespace qmm::cuda
