#include <gtest/gtest.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "kernels/cuda/sm80/scheduler.h"
#include "kernels/cuda/sm80/tiles.h"

namespace qmm::cuda::sm80 {
namespace {

constexpr FormatPair kAnyPair = {Format::kDense, Format::kNvFp4};

TEST(Sm80Tiles, TheChosenTileCanSplitKAsAsked) {
  for (const int multiprocessors : {20, 108, 132}) {
    for (const int n : {1, 2112, 4096, 12287, 12288, 128256}) {
      const int splits = DecodeSplits(n);
      for (int m = 1; m <= 1024; ++m) {
        const Tile& tile = kTiles[ChooseTile({kAnyPair, m, n, 4096}, splits, multiprocessors)];
        ASSERT_TRUE(tile.teams == splits || tile.splits_in_turn) << m << " x " << n;
      }
    }
  }
}

TEST(Sm80Tiles, DecodeFillsALargeGpuAndPrefillTakesTheLargestTile) {
  for (const int n : {4096, 6144, 14336, 28672}) {
    const gpu::GemmShape decode = {kAnyPair, 16, n, 4096};
    const Tile& tile = kTiles[ChooseTile(decode, DecodeSplits(n), 132)];
    EXPECT_EQ(tile.rows, 16);
    EXPECT_GE(ParamsOf(decode, tile, DecodeSplits(n)).blocks(), 108) << n;
    EXPECT_EQ(ChooseTile({kAnyPair, 4096, n, 4096}, 1, 132), kTiles.size() - 1) << n;
  }
}

TEST(Sm80Tiles, AGroupedProductHasATileOfTheChosenHeight) {
  for (const int experts : {1, 8, 128}) {
    for (int rows = 1; rows < 1 << 17; rows += 1 + rows / 8) {
      const int height = ChooseGroupTileRows(rows, experts);
      ASSERT_EQ(kTiles[GroupedTileFor(height)].rows, height) << rows << " " << experts;
    }
  }
}

TEST(Sm80Scheduler, DenseBlocksCoverTheOutputOnce) {
  for (const Tile& tile : kTiles) {
    for (const int m : {1, 16, 17, 130, 1024, 1025, 2500}) {
      const GemmParams params = ParamsOf({kAnyPair, m, 700, 64}, tile, 1);
      ASSERT_GE(params.col_tiles * tile.warps * kPanelRows, 700);
      std::vector<int> visits(static_cast<size_t>(m) * params.col_tiles);
      for (uint32_t block = 0; block < params.blocks(); ++block) {
        const Work work = WorkOf(params, tile.rows, block);
        ASSERT_LE(work.rows, tile.rows);
        ASSERT_LT(work.col_tile, params.col_tiles);
        for (int row = work.first_row; row < work.first_row + work.rows; ++row) {
          ++visits.at(row * params.col_tiles + work.col_tile);
        }
      }
      EXPECT_EQ(std::ranges::count(visits, 1), std::ssize(visits)) << tile.rows << " " << m;
    }
  }
}

TEST(Sm80Scheduler, GroupedBlocksTakeEachMatrixOfEachTileThatRoutingMade) {
  const std::vector<gpu::RowTile> tiles = {{0, 0, 16}, {2, 16, 3}};
  const int32_t count = 2;
  std::vector<gpu::PackedWeights> experts(6);
  for (int i = 0; i < 6; ++i) experts[i].column_scale_stride = i;  // tells them apart
  GemmParams params = ParamsOf({kAnyPair, 19, 129, 64}, kTiles[GroupedTileFor(16)], 1);
  params.row_tiles = 4;
  params.tiles = tiles.data();
  params.tile_count = &count;
  params.experts = experts.data();
  params.matrices = 2;

  using Share = std::tuple<int, int, int, int, int>;
  std::vector<Share> shares;
  for (uint32_t block = 0; block < params.blocks(); ++block) {
    const Work work = WorkOf(params, 16, block);
    if (work.rows == 0) continue;
    shares.emplace_back(work.first_row, work.rows, work.matrix, work.weights.column_scale_stride,
                        work.col_tile);
  }
  const std::vector<Share> wanted = {{0, 16, 0, 0, 0}, {0, 16, 0, 0, 1}, {0, 16, 1, 1, 0},
                                     {0, 16, 1, 1, 1}, {16, 3, 0, 4, 0}, {16, 3, 0, 4, 1},
                                     {16, 3, 1, 5, 0}, {16, 3, 1, 5, 1}};
  EXPECT_EQ(shares, wanted);
}

}  // namespace
}  // namespace qmm::cuda::sm80
