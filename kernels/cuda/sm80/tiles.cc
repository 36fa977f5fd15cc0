#include "kernels/cuda/sm80/tiles.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cuda/sm80/layout.h"

namespace qmm::cuda::sm80 {
namespace {

constexpr int64_t kUnfit = std::numeric_limits<int64_t>::max();

// A block of a single warp would leave most of a multiprocessor idle.
bool Serves(const Tile& tile, int splits) {
  return splits == 1 ? tile.warps > 1 : tile.teams == splits || tile.splits_in_turn;
}

template <typename Cost>
int CheapestTile(int splits, Cost cost) {
  const auto cost_if_fit = [&](const Tile& tile) {
    return Serves(tile, splits) ? cost(tile) : kUnfit;
  };
  return static_cast<int>(std::ranges::min_element(kTiles, {}, cost_if_fit) - kTiles.begin());
}

}  // namespace

// Narrow tiles read the activations more often, so they serve only where wide ones would be too few
// to fill a large GPU.
int DecodeSplits(int64_t n) { return n < 12288 ? kTiles[0].teams : kTiles[1].teams; }

int ChooseTile(const gpu::GemmShape& shape, int splits, int multiprocessors) {
  return CheapestTile(splits, [&](const Tile& tile) {
    const int64_t blocks =
        CeilDiv(shape.m, tile.rows) * CeilDiv(shape.n, int64_t{tile.warps} * kPanelRows);
    return CeilDiv(blocks, multiprocessors) * tile.step_cost;
  });
}

int ChooseGroupTileRows(int64_t rows, int experts) {
  // Tiles are sized for an expert that gets 1.5 standard deviations more rows than the mean.
  const double mean = static_cast<double>(rows) / experts;
  const auto busy = std::min(rows, static_cast<int64_t>(std::ceil(mean + 1.5 * std::sqrt(mean))));
  const auto cost = [&](const Tile& tile) {
    return CeilDiv(busy, tile.rows) * tile.step_cost / tile.warps;
  };
  return kTiles[CheapestTile(1, cost)].rows;
}

int GroupedTileFor(int tile_rows) {
  return CheapestTile(
      1, [&](const Tile& tile) { return tile.rows >= tile_rows ? tile.rows : kUnfit; });
}

}  // namespace qmm::cuda::sm80
