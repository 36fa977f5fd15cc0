#include "kernels/cuda/sm90/tiles.h"

#include <algorithm>
#include <cmath>
#include <limits>

// The costs here are nanoseconds, fitted to the times of every tile on an H100 over the layers of
// several models. Only their order matters.
namespace qmm::cuda {
namespace {

constexpr double kUnfit = std::numeric_limits<double>::infinity();

template <typename Tiles, typename Cost>
int Cheapest(const Tiles& tiles, Cost cost) {
  return static_cast<int>(std::ranges::min_element(tiles, {}, cost) - tiles.begin());
}

double Steps(const gpu::GemmShape& shape) { return CeilDiv(shape.k, gpu::kStepK); }

// A K step of the mixed kernel takes as long as the slower of widening and multiplying.
double MixedStepCost(const MixedTile& tile) {
  if (tile.n < kMixedTileN) return 200 + 1.65 * tile.m;
  return std::max(300 + 2.6 * tile.m, 40 + 4.4 * tile.m);
}

// A whole product in the mixed or the folded kernel, from the costs of a step and of an output.
double TransposedCost(const gpu::GemmShape& shape, const MixedTile& tile, double step,
                      double output, int multiprocessors) {
  if (tile.splits) return CeilDiv(shape.m, tile.m) * step;
  const int64_t blocks = CeilDiv(shape.m, tile.m) * CeilDiv(shape.n, tile.n);
  const int64_t waves = CeilDiv(blocks, multiprocessors);
  // Two blocks on one multiprocessor hide some of each other's waits.
  const int64_t pairs = tile.blocks_per_multiprocessor > 1 ? waves / 2 : 0;
  return (waves - 0.3 * pairs) * (Steps(shape) * step + output * tile.m * tile.n);
}

}  // namespace

int ChooseFp8Tile(const gpu::GemmShape& shape, int multiprocessors) {
  return Cheapest(kFp8Tiles, [&](const Fp8Tile& tile) {
    const int64_t down = CeilDiv(shape.m, tile.m);
    const int64_t blocks = down * RoundUp(CeilDiv(shape.n, tile.n), tile.multicast);
    const int64_t waves = CeilDiv(blocks, multiprocessors);
    // Blocks take turns at the lowest tiles.
    const int64_t turns = down > 1 ? waves / down : 0;
    const double tiles = waves - 0.6 * IdleWarpgroups(tile, shape.m) * turns;
    // A step pays for multiplying whole slabs of 64 rows, and for loading the rows that exist.
    const double area = std::max(tile.m, 64) * tile.n;
    const double rows = std::min<int64_t>(tile.m, shape.m) * (tile.multicast > 1 ? 0.9 : 1);
    const double step = 20 + 0.0164 * area + 1.9 * (rows + tile.n);
    const double overlap = tile.blocks_per_multiprocessor > 1 ? 500 * (waves - 1) : 0;
    return tiles * (Steps(shape) * step + 0.063 * area) - overlap + (tile.multicast > 1 ? 5000 : 0);
  });
}

int ChooseMixedTile(const gpu::GemmShape& shape, bool decode, int multiprocessors) {
  return Cheapest(kMixedTiles, [&](const MixedTile& tile) {
    if (tile.splits != decode || !Fits(tile, shape.pair.weights)) return kUnfit;
    return TransposedCost(shape, tile, MixedStepCost(tile), 0.15, multiprocessors);
  });
}

int ChooseFoldedTile(const gpu::GemmShape& shape, bool decode, int multiprocessors) {
  return Cheapest(kFoldedTiles, [&](const MixedTile& tile) {
    if (tile.splits != decode) return kUnfit;
    const double step = tile.n < kMixedTileN ? 185 + 0.86 * tile.m : 210 + 2.1 * tile.m;
    return TransposedCost(shape, tile, step, 0.06, multiprocessors);
  });
}

int ChooseGroupTileRows(FormatPair up, FormatPair down, int64_t rows, int experts) {
  // Tiles are sized for an expert that gets 1.5 standard deviations more rows than the mean.
  const double mean = static_cast<double>(rows) / experts;
  const auto busy = std::min(rows, static_cast<int64_t>(std::ceil(mean + 1.5 * std::sqrt(mean))));
  if (!IsMixed(up) || !IsMixed(down)) {
    for (const Fp8Tile& tile : kGroupedFp8Tiles) {
      if (busy <= tile.m) return tile.m;
    }
    return kGroupedFp8Tiles.back().m;
  }
  const auto cost = [&](const MixedTile& tile) {
    const bool fits = Fits(tile, up.weights) && Fits(tile, down.weights);
    // In a tall tile, gathering the rows takes longer than multiplying them.
    return fits ? CeilDiv(busy, tile.m) * std::max(MixedStepCost(tile), 6.0 * tile.m) : kUnfit;
  };
  return kGroupedMixedTiles[Cheapest(kGroupedMixedTiles, cost)].m;
}

int GroupedTileFor(FormatPair pair, int tile_rows) {
  const auto height = [&](const auto& tile) { return tile.m >= tile_rows ? tile.m : kUnfit; };
  return IsMixed(pair) ? Cheapest(kGroupedMixedTiles, height) : Cheapest(kGroupedFp8Tiles, height);
}

int DecodeSplits(Format weights, int64_t n, int64_t k) {
  // Measured in nanoseconds, with one block on a multiprocessor and with two. One leaves room for
  // the next kernel to fetch its weights early. Clusters leave gaps, so 132 multiprocessors hold
  // fewer than 132 or 264 blocks.
  struct Plan {
    int blocks;
    int step_cost;
    int fixed_cost;
  };
  const int64_t steps = CeilDiv(k, gpu::kStepK);
  const auto splits = [&](Plan plan) {
    return std::clamp<int64_t>(std::min(plan.blocks / CeilDiv(n, kMixedTileN), steps / 4), 1,
                               kMostSplits);
  };
  const auto cost = [&](Plan plan) {
    return CeilDiv(steps, splits(plan)) * plan.step_cost + plan.fixed_cost;
  };
  constexpr Plan kAlone = {112, 390, 2300};
  constexpr Plan kPaired = {224, 700, 4500};
  // FP8 weights wait on memory, not on widening, and need the loads of two blocks in flight.
  const bool alone = IsFp4(weights) && cost(kAlone) < cost(kPaired);
  return static_cast<int>(splits(alone ? kAlone : kPaired));
}

}  // namespace qmm::cuda
