// The GEMM kernels' tile shapes, and the pure functions that choose among them.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/gpu/gemm.h"

namespace qmm::cuda {

// Whether the mixed kernel serves a pair. Hopper has no FP4 or block-scaled arithmetic, and a code
// times its one-byte scale is exact in BF16. The FP8 kernel serves the other pairs.
constexpr bool IsMixed(FormatPair pair) {
  return !HasFloatScales(pair.activations) || !HasFloatScales(pair.weights);
}

// Whether the folded kernel takes the mixed kernel's place: see fold.h.
constexpr bool Folds(const gpu::GemmShape& shape) {
  return shape.has_fold_scales && shape.pair.activations == Format::kFp8Row;
}

// A multiprocessor has 228 KiB, of which each block loses 1 KiB to the system.
constexpr int SharedBytesPerBlock(int blocks) { return (228 / blocks - 1) << 10; }

// For FP8 by FP8. Every tile sums in the same order.
struct Fp8Tile {
  int m;  // a warpgroup takes up to 64
  int n;
  int blocks_per_multiprocessor;
  int steps_per_stage;  // narrow tiles multiply several K steps between waits
  int multicast;        // how many blocks, side by side, share their activations' loads
};

inline constexpr std::array<Fp8Tile, 26> kFp8Tiles = {{
    {16, 32, 1, 4, 1},   {16, 48, 1, 4, 1},   {32, 32, 1, 4, 1},   {32, 48, 1, 4, 1},
    {64, 32, 1, 4, 1},   {64, 48, 1, 2, 1},   {64, 64, 1, 2, 1},   {64, 80, 1, 2, 1},
    {64, 96, 1, 2, 1},   {64, 112, 1, 2, 1},  {64, 128, 1, 2, 1},  {64, 112, 2, 1, 1},
    {128, 64, 1, 1, 1},  {128, 80, 1, 1, 1},  {128, 96, 1, 1, 1},  {128, 112, 1, 1, 1},
    {128, 128, 1, 1, 1}, {128, 160, 1, 1, 1}, {128, 192, 1, 1, 1}, {128, 224, 1, 1, 1},
    {128, 256, 1, 1, 1}, {192, 64, 1, 1, 1},  {192, 80, 1, 1, 1},  {192, 96, 1, 1, 1},
    {192, 112, 1, 1, 1}, {192, 128, 1, 1, 2},
}};

// A warpgroup without rows sits a tile out, so the lowest tile of each column may take less time.
// This is the fraction of its warpgroups that do.
constexpr double IdleWarpgroups(const Fp8Tile& tile, int64_t m) {
  const int64_t idle = (RoundUp(m, tile.m) - m) / 64;
  return static_cast<double>(idle) / CeilDiv(tile.m, 64);
}

// For BF16 by anything. Every tile sums in the same order, given the number of splits.
struct MixedTile {
  int m;
  int n;  // 64 for each warpgroup
  int blocks_per_multiprocessor;
  bool splits;  // whether it can split K
};

inline constexpr int kMixedTileN = 128;
inline constexpr std::array<MixedTile, 18> kMixedTiles = {{
    {16, 128, 2, true},
    {32, 128, 2, true},
    {48, 128, 2, true},
    {64, 128, 2, true},
    {64, 64, 2, false},
    {96, 64, 1, false},
    {128, 64, 1, false},
    {160, 64, 1, false},
    {192, 64, 1, false},
    {80, 128, 1, false},
    {96, 128, 1, false},
    {112, 128, 1, false},
    {128, 128, 1, false},
    {144, 128, 1, false},
    {160, 128, 1, false},
    {192, 128, 1, false},
    {224, 128, 1, false},
    {256, 128, 1, false},
}};

// For FP8 by folded MXFP4.
inline constexpr std::array<MixedTile, 13> kFoldedTiles = {{
    {16, 128, 2, true},
    {32, 128, 2, true},
    {48, 128, 2, true},
    {64, 128, 2, true},
    {64, 64, 2, false},
    {96, 64, 2, false},
    {128, 64, 1, false},
    {160, 64, 1, false},
    {128, 128, 1, false},
    {160, 128, 1, false},
    {192, 128, 1, false},
    {224, 128, 1, false},
    {256, 128, 1, false},
}};

// Float32 block scales need partial sums, which leave no registers for the tallest tiles.
constexpr bool Fits(const MixedTile& tile, Format weights) {
  return weights != Format::kFp8_128x128 || tile.m <= 144;
}

// The tiles of grouped products, by height. Their weights are two slices of this many rows.
inline constexpr int kSliceRows = 64;
inline constexpr std::array<Fp8Tile, 3> kGroupedFp8Tiles = {{
    {16, 128, 2, 1, 1},
    {64, 128, 2, 1, 1},
    {128, 128, 1, 2, 1},
}};
inline constexpr std::array<MixedTile, 5> kGroupedMixedTiles = {{
    {16, 128, 2, false},
    {32, 128, 2, false},
    {64, 128, 1, false},
    {96, 128, 1, false},
    {144, 128, 1, false},
}};

// Requests of up to this many rows split K in the mixed kernel.
inline constexpr int kDecodeRows = 64;
inline constexpr int kMostSplits = 8;  // the largest portable cluster

// Indices into the tables.
int ChooseFp8Tile(const gpu::GemmShape& shape, int multiprocessors);
int ChooseMixedTile(const gpu::GemmShape& shape, bool decode, int multiprocessors);
int ChooseFoldedTile(const gpu::GemmShape& shape, bool decode, int multiprocessors);

// The height of a layer's row tiles, and the index of the shortest grouped tile that holds it.
int ChooseGroupTileRows(FormatPair up, FormatPair down, int64_t rows, int experts);
int GroupedTileFor(FormatPair pair, int tile_rows);

// How many blocks share K for a decode request. It fixes the order of sums, so it takes neither M
// nor the device.
int DecodeSplits(Format weights, int64_t n, int64_t k);

}  // namespace qmm::cuda
